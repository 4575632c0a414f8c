"""Sizes and names of the files in the `library` fixture."""

from rig.mounts import MIB

EDGE_SIZES = (0, 1, 4096, MIB // 2 - 1, MIB // 2, MIB - 1, MIB, MIB + 1, 2 * MIB + 1)
ODD_NAMES = (
    b"\xff\xfe not utf-8",
    b"two\nlines",
    b"n" * 255,
    b"case",
    b"CASE",
    "caf\u00e9".encode(),
    "cafe\u0301".encode(),
    b"-rf * %_\\ '\"",
)
# More than a small file, whose siblings would be prefetched.
SHARD = MIB + MIB // 4
TERABYTE = 1 << 40
ISLANDS = (0, (1 << 32) - 4096, (5 << 30) + 1, TERABYTE - 8192)
