"""One request to the daemon: who sent it, and what it asks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachefs.control.protocol import Message
from cachefs.errors import UserError, cause
from cachefs.model import Who


class PathError(UserError):
    """A failure that concerns one path, which the client spells as its user knows it."""

    def __init__(self, path: bytes, reason: str) -> None:
        super().__init__(reason)
        self.path = os.fsdecode(path)


@contextlib.contextmanager
def about(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PathError(path, cause(error)) from None


@dataclass
class Request:
    options: Message
    paths: list[bytes]  # relative to the source
    who: Who
    is_admin: bool  # the mount's owner, or root
    # What a long command has done so far. The server sends it on now and then.
    progress: Message = field(default_factory=dict)

    @property
    def path(self) -> bytes:
        if len(self.paths) != 1:
            raise UserError("this request takes one path")
        return self.paths[0]
