"""What the command line and the daemon agree on. docs/formats.md describes it."""

import json
import socket
import struct
from typing import Any, NamedTuple

MAX_LINE_BYTES = 1 << 20
MAX_PATHS = 2_000_000
MAX_PATH_BYTES = 256 << 20  # of all paths in one request

Message = dict[str, Any]


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def address_prefix(device: str) -> str:
    """The socket is abstract, so no cleaner can delete it. A random tail keeps squatters off."""
    return f"cachefs/{device}/"


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def parse_peer(credentials: bytes) -> Peer:
    return Peer(*struct.unpack("=iII", credentials))


PEER_OPTION = (socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
