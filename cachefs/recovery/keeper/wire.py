"""The messages between a daemon and its keepers: a JSON list in a packet, with descriptors."""

import array
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

# From the daemon.
HOLD = "hold"  # names, and a descriptor for each
DROP = "drop"  # names, and perhaps a pipe to close once theirs are closed
ONLY = "only"  # drop all that no HOLD on this connection has named
BEAT = "beat"  # from an idle daemon, with the seconds until the next
# From a keeper.
SIGNAL = "signal"  # its number, and who sent it

# The names of the descriptors that keepers use themselves, beside `journal.DEVICE`.
STATE_FILE, DOOR = "seat", "door"
REPLY = "reply"  # a pipe to `cachefs mount`, for the first daemon alone
MOST_DESCRIPTORS = 200


def new_door() -> socket.socket:
    """Where keepers reach the daemon. They all hold it, so a connection waits for the next one."""
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(f"\0cachefs-keepers/{os.urandom(8).hex()}")
    door.listen(1024)
    return door


def name_of(door: int) -> str:
    borrowed = socket.socket(fileno=door)
    try:
        return str(borrowed.getsockname()[1:].decode())
    finally:
        borrowed.detach()


def arguments(held: dict[str, int]) -> list[str]:
    """What a new keeper is told of the descriptors that it inherits."""
    return [f"{name}={fd}" for name, fd in held.items()]


def descriptors(arguments: Sequence[str]) -> dict[str, int]:
    """The reverse of `arguments`."""
    return {name: int(fd) for name, fd in (each.split("=") for each in arguments)}


def peer_of(link: socket.socket) -> int | None:
    """Its pid. None if it is another user's, since anybody can reach an abstract socket."""
    pid, uid, _ = struct.unpack("=iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid if uid == os.geteuid() else None


def send(link: socket.socket, message: Sequence[object], fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    link.sendmsg([json.dumps(message).encode()], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def receive(link: socket.socket) -> tuple[list[Any], list[int]]:
    """An empty message is the end of the connection. Raises BlockingIOError."""
    fds, flags = array.array("i"), socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    room = socket.CMSG_SPACE(MOST_DESCRIPTORS * fds.itemsize)
    try:
        data, rights, _, _ = link.recvmsg(1 << 16, room, flags)
    except ConnectionResetError:
        # It died with a message of ours unread. What it had sent is still there.
        return receive(link)
    for _, _, packed in rights:
        fds.frombytes(packed)
    return json.loads(data or b"[]"), list(fds)
