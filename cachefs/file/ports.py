"""What a file in use needs from the packages above: moving bytes, locks, and the checkpoint."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Protocol

from cachefs.cache.eviction import Claim
from cachefs.inodes.node import Node
from cachefs.model import Bytes
from cachefs.native.writes import Report, WriteDelegation
from cachefs.source.source_file import Outcome, SourceFile, Watch

if TYPE_CHECKING:
    from cachefs.file.handles import Handle
    from cachefs.file.open_file import OpenFile

Span = tuple[int, int]
# Wraps the load of one chunk, so that its caller can pace it.
Turn = Callable[[Callable[[], Awaitable[bool]]], Awaitable[bool]]
Change = Callable[[SourceFile, Watch], Awaitable[Outcome]]


class Fetcher(Protocol):
    """Gets one file's bytes from the source or a peer, and keeps them as far as there is room."""

    @property
    def loading(self) -> Collection[int]:
        """The chunks that are on their way. The file is not closed meanwhile."""

    @property
    def was_read_through(self) -> bool:
        """Whether its readers have been to every chunk."""

    async def connect(self, claim: Claim | None = None, insist: bool = True) -> None:
        """Open it on the source. With a `claim`, a file of one chunk is stored in the same trip."""

    async def read(self, offset: int, size: int) -> bytes:
        """For a read that the fast path could not answer."""

    async def load(self, index: int, claim: Claim, count: int = 1) -> bool:
        """Returns whether these chunks are ready now."""

    async def load_all(
        self, claim: Claim, turn: Turn | None = None, only_owned: bool = False
    ) -> None: ...

    def read_ahead(self) -> None:
        """Widen the window of chunks that are fetched though nobody has asked for them."""

    def note_change(self) -> None:
        """Of anything that decides whether bytes in memory may still be served."""

    def pause(self, keep_buffers: bool = False) -> None:
        """Start no more such fetches."""

    def cancel(self) -> None: ...

    async def until_loaded(self, chunks: Iterable[int]) -> None:
        """Wait for those of them that are on their way now."""


class Writer(Protocol):
    """Takes each change of one file to the source, and then to its cache file."""

    async def write(
        self,
        writer: SourceFile,
        offset: int,
        data: Bytes,
        sync: bool,
        before: Callable[[int], None] | None = None,
    ) -> Span:
        """Returns where it landed. `before` is told where it should, just before the source is."""

    async def truncate(self, writer: SourceFile, size: int) -> None: ...

    async def alter(self, writer: SourceFile, span: Span, size: int, change: Change) -> Outcome:
        """A change that the source makes by itself, so that we do not see its bytes.

        It rewrites `span` at most, and makes the file `size` long at most, unless it is longer.
        """


class WriteDelegator(Protocol):
    """Lets the engine serve a handle's next writes by itself, where that is safe and pays."""

    def adopt(
        self, handle: "Handle", writer: SourceFile, delegation: WriteDelegation
    ) -> Callable[[Report], None]:
        """Take on one that stores nothing. Returns what to call at its end."""

    async def expect_more(
        self, handle: "Handle", writer: SourceFile, span: Span, pause: float
    ) -> None:
        """Before the reply to a write of this span, which came after such a `pause`."""


class CopyUpdater(Protocol):
    """Makes one cache file follow what the source has already."""

    async def resize(self, size: int) -> None:
        """New chunks are holes."""

    async def extend_unfetched(self, size: int) -> None:
        """New chunks are absent."""

    async def refetch(self, start: int, end: int) -> None:
        """Give it what the file's `reader` finds in this range now."""


class Engine(Protocol):
    """transfer/ implements it."""

    def attach(
        self, file: "OpenFile"
    ) -> tuple[Fetcher, Writer, WriteDelegator | None, CopyUpdater]: ...


class LockHolders(Protocol):
    def is_locked(self, node: Node) -> bool:
        """Whether a process here holds or awaits a lock that other machines know of."""


class FileLog(Protocol):
    """Keeps files and handles for the next daemon."""

    def note_file(self, file: "OpenFile") -> None: ...

    def note_memory(self, node: Node, data: bytearray) -> None: ...

    def forget_file(self, node: int) -> None: ...

    def note_handle(self, handle: "Handle") -> None: ...

    def note_deferred_handle(self, number: int, flags: int, writer: SourceFile) -> None: ...

    def forget_handle(self, number: int) -> None: ...

    def unkept_bytes(self, node: Node) -> int | None: ...

    def note_unkept_bytes(self, node: Node, count: int | None) -> None: ...
