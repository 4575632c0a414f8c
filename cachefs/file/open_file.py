"""What is known about a file while it is in use, and the table of such files."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import trio
from cachetools import LRUCache

from cachefs.cache.catalog import NO_HISTORY
from cachefs.cache.entry import Entry
from cachefs.file.backlog import Backlog
from cachefs.file.gate import Gate
from cachefs.file.node import Node
from cachefs.file.state import State
from cachefs.model import NEVER, Who
from cachefs.native.index import Index
from cachefs.native.streaks import Streak
from cachefs.source.source_file import SourceFile

MAX_WINDOW = 32
_PARTY_SECONDS = 0.05


class Party:
    """Loads that set out together once each has its room, so that one question asks for all."""

    def __init__(self) -> None:
        self.awaited: set[int] = set()
        self._is_complete = trio.Event()

    def go_without(self, index: int) -> None:
        self.awaited.discard(index)
        if not self.awaited:
            self._is_complete.set()

    async def join(self, index: int) -> None:
        self.go_without(index)
        # One of the others may be held up by a change, which waits for us.
        with trio.move_on_after(_PARTY_SECONDS):
            await self._is_complete.wait()


class Load:
    """One chunk on its way. All who want it share it."""

    def __init__(self) -> None:
        self.arrived = trio.Event()
        self.finished = trio.Event()
        self.data: bytes | None = None
        self.error: OSError | None = None
        self.had_no_room = False
        self.scope = trio.CancelScope()
        self.patience = MAX_WINDOW  # how many chunks may share its check
        self.party: Party | None = None


class Window:
    """Chunks that are stored, and wait for one check of the file's stamps."""

    def __init__(self) -> None:
        self.loads: list[Load] = []
        self.due, self.done = trio.Event(), trio.Event()
        self.was_checked = False


@dataclass
class Fill:
    """How far the fetching of a file has come, and how it is being read."""

    loads: dict[int, Load] = field(default_factory=dict)
    # Chunks with no room on the disk, held in memory for a reader that goes in order.
    spilled: dict[int, Load] = field(default_factory=dict)
    spilled_epoch: int = 0
    read_ends: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=8))
    fetching: int = 0  # those of the loads that are in no window yet
    window: Window | None = None
    last_miss: int = 0
    patience: int = 1
    checks_each_chunk: bool = False  # a window was lost to a change
    peers_are_quick: bool = False
    cursor: int = 0
    highest: int = 0
    visits: int = 0  # of chunks that were not ready
    rereads: int = 0
    zero_run: int = 0
    ramp: int = 0
    credit: int = 0  # chunks that may be fetched though nobody has asked for them


class Witness(NamedTuple):
    """Bytes that were read from the source and may not be in the cache."""

    offset: int
    size: int
    digest: int


class OpenFile:
    def __init__(self, node: Node, who: Who, on_change: Callable[["OpenFile"], None]) -> None:
        self.node, self.attrs = node, node.attrs
        # Earlier nodes of this file that are still passed through. They share its cache file.
        self.twins: list[Node] = []
        self._on_change = on_change
        self.users = 0  # handles and calls under way
        self.opens = 0
        self.opened_at = self.left_at = trio.current_time()

        # The handles that Python answers for. The kernel does not have those still `opening`.
        self.handles = self.opening = self.readers = self.writers = 0
        self.no_passthrough_until = NEVER
        self.awaited_opens = 0  # second tries that have looked it up
        self.awaited_until = NEVER

        self.is_loaded = False  # the ledger has been asked for its entry
        self.loading: trio.Event | None = None
        self.entry: Entry | None = None
        self.history = NO_HISTORY
        self.local = bytearray()  # its bytes, in the states that keep them in memory

        self.who = who  # whose rights its fetches have
        self.reader: SourceFile | None = None
        self.keeps_reader = False  # its handles might not get another
        # A copy proves the mounter's right to read it, unless that may have ended since the fetch.
        self.right_is_in_doubt = False
        # Where locks are mandatory, only the descriptor that holds them may read and write.
        self.lock_holder: SourceFile | None = None
        self.connecting: trio.Event | None = None
        self.gate = Gate()
        self.fill = Fill()
        self.epoch = 0  # rises whenever bytes that were read before may be out of date
        self.witnesses: list[Witness] = []
        self.was_read = False
        self.check: trio.Event | None = None  # while it is CHECKING
        self.confirming = trio.Lock()  # so that the reads of one doubted chunk compare it once
        self.has_unknown_size = False  # until that check: the last daemon was writing it
        self.stamped_at = NEVER  # when the source was asked for `attrs`

        self.written_at = NEVER
        self.expires: float | None = None  # when what we hold stops being trusted: provisional.py
        self.last_writer: SourceFile | None = None  # while it is WRITING
        self.stat_allowance = 0.0
        self.streak: Streak | None = None  # while `attrs` and `entry` lack its writes
        self.backlog: Backlog | None = None
        self.may_be_mapped = True  # its cache file, by a passed-through handle that has closed
        self.is_finishing = False

        self.drops: set[trio.Event] = set()  # of its pages, under way
        self.watch_reads_until = NEVER
        self.watched_reads: tuple[int, int] | None = None  # their span, since the last write

    @property
    def state(self) -> State:
        return self.node.state

    @property
    def cached(self) -> Entry | None:
        """Its entry, if that has a cache file."""
        entry = self.entry
        return entry if entry and entry.exists and not entry.gone else None

    @property
    def is_whole(self) -> bool:
        return (entry := self.cached) is not None and entry.is_whole

    @property
    def was_written(self) -> bool:
        return self.written_at > NEVER

    def changed(self) -> None:
        """One of the facts that its grant depends on has changed."""
        self._on_change(self)

    async def await_check(self) -> None:
        while self.check is not None:
            await self.check.wait()

    async def await_backlog(self) -> None:
        """Until its cache file has all that was written. The source is not needed for that."""
        while backlog := self.backlog:
            backlog.hurry()
            await backlog.done.wait()

    def count_handle(self, step: int, reads: bool, writes: bool) -> None:
        self.handles += step
        self.readers += step * reads
        self.writers += step * writes
        self.changed()

    def close_reader(self) -> None:
        if self.reader:
            self.reader.close()
            self.reader = None


def _nothing(file: OpenFile) -> None:
    pass


class OpenFiles:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.by_node: dict[int, OpenFile] = {}
        # Nodes that are passed through to a lost cache file, and those that have missed a write.
        self.left_behind, self.stranded = set[int](), set[int]()
        self.due: dict[OpenFile, None] = {}  # those that the next tick must see
        # Whose rights to use if a native handle turns out to need the source.
        self.last_opener: LRUCache[int, Who] = LRUCache(16384)
        self.on_change = self.on_idle = _nothing
        self.move_handles: Callable[[int, int], None] = lambda old, new: None

    def get(self, node: Node) -> OpenFile | None:
        return self.by_node.get(node.id)

    def opener_of(self, node: Node) -> Who:
        """The last whom Python saw open it, or else any file in its folder."""
        return self.last_opener.get(node.id) or self.last_opener.get((node.parent or node).id)

    def all(self) -> list[OpenFile]:
        return list(dict.fromkeys(self.by_node.values()))

    def acquire(self, node: Node) -> OpenFile:
        if (file := self.by_node.get(node.id)) is None:
            who = self.opener_of(node)
            self.by_node[node.id] = file = OpenFile(node, who, self.on_change)
            node.lookups += 1
        file.users += 1
        return file

    def release(self, file: OpenFile) -> None:
        file.users -= 1
        if not file.users:
            self.on_idle(file)

    @contextlib.contextmanager
    def holding(self, node: Node) -> Iterator[OpenFile]:
        file = self.acquire(node)
        try:
            yield file
        finally:
            self.release(file)

    def native_opens(self, file: OpenFile) -> int:
        return sum([self._index.delegation(node.id).opens for node in (file.node, *file.twins)])

    def has_handles(self, file: OpenFile) -> bool:
        """Whether the kernel has any."""
        return file.handles > file.opening or self.native_opens(file) > 0

    def has_read_only_handles(self, file: OpenFile) -> bool:
        return file.handles > file.writers or self.native_opens(file) > 0

    @property
    def may_pass_through(self) -> bool:
        return self._index.passthrough

    def is_passed_through(self, file: OpenFile) -> bool:
        return any(self._index.delegation(node.id).passthrough for node in (file.node, *file.twins))
