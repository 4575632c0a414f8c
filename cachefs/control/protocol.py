"""What the command line and the daemon agree on. docs/formats.md describes it."""

import json
import re
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple, Protocol

MAX_LINE_BYTES = 1 << 20
MAX_PATHS = 2_000_000
MAX_PATH_BYTES = 256 << 20  # of all paths in one request

Message = dict[str, Any]


class _Connection(Protocol):
    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def address_prefix(device: str) -> str:
    """The socket is abstract, so no cleaner can delete it. A random tail keeps squatters off."""
    return f"cachefs/{device}/"


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def peer_of(connection: _Connection) -> Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Peer(*struct.unpack("=iII", credentials))


def abstract_sockets(pattern: str) -> set[str]:
    """The names that match. Anybody can listen under any of them, so check `peer_of`."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return set(re.findall(f" @({pattern})$", table, re.MULTILINE))
