"""The files of a run. A name and a version decide every byte, so any process can check a read."""

import random
import zlib
from pathlib import Path

from rig.mounts import MIB

_SIZES = {
    **{f"fixed/shard{number}": 2 * MIB + number * 250_007 for number in range(14)},
    **{f"fixed/edge{size}": size for size in (0, 1, MIB - 1, MIB, MIB + 1)},
    **{f"fixed/clips/{number}": 300 + number * 997 for number in range(120)},
    **{f"changing/{number}": 5000 + number * 400_009 for number in range(8)},
}
LARGE = [name for name in _SIZES if name.startswith("fixed/") and "clips" not in name]
CLIPS = [name for name in _SIZES if "clips" in name]
CHANGING = [name for name in _SIZES if name.startswith("changing/")]
_NOISE = random.Random(0).randbytes(16 * MIB)


def content(name: str, version: int = 0) -> bytes:
    start = zlib.crc32(f"{name} {version}".encode()) % (8 * MIB)
    return (version.to_bytes(8, "big") + _NOISE[start : start + _SIZES[name]])[: _SIZES[name]]


def version_of(data: bytes) -> int:
    return int.from_bytes(data[:8], "big")


def populate(folder: Path) -> None:
    for name in _SIZES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content(name))
    (folder / "output").mkdir()
