"""One request to the daemon: who sent it, and what it asks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.model import Who


@dataclass
class Request:
    options: Message
    paths: list[bytes]  # relative to the source
    who: Who
    is_admin: bool  # the mount's owner, or root
    # For a client that goes on talking: its next line, and the paths in that.
    next_line: Callable[[], Awaitable[tuple[Message, list[bytes]]]]
    # For a result that is too long to hold: the parts of it that go ahead.
    send_page: Callable[[list[Message]], Awaitable[None]]
    # What a long command has done so far. The server sends it on now and then.
    progress: Message = field(default_factory=dict)

    @property
    def path(self) -> bytes:
        if len(self.paths) != 1:
            raise UserError("this request takes one path")
        return self.paths[0]
