"""Taking a mount over from an earlier daemon: its handles, locks and unanswered requests."""

import os
import time
from typing import NamedTuple, Protocol

import trio

from cachefs.config import Config
from cachefs.journal import OPENED, Kind
from cachefs.model import Who
from cachefs.namespace.listings import Listing
from cachefs.native import wire
from cachefs.native.index import native_part
from cachefs.native.journal import NativeJournal
from cachefs.recovery.open_folders import OpenFolders
from cachefs.recovery.replay import Replay
from cachefs.recovery.restore_files import PAIR, FileRestorer, Left
from cachefs.recovery.restore_nodes import NodeRestorer
from cachefs.system import processes
from cachefs.vfs.vfs import Vfs

# The kernel numbers backing files in order. Each thread may have got one that it never noted.
_UNNOTED_BACKINGS = 64
_POLL_SECONDS = 0.02


class _Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    body: bytes

    @property
    def changes_bytes_of(self) -> int:
        """A node, or 0."""
        if self.opcode == wire.COPY_FILE_RANGE:
            return int(wire.COPY_TARGET.unpack_from(self.body)[0])
        is_emptying = (
            self.opcode == wire.OPEN and wire.OPEN_IN.unpack_from(self.body)[0] & os.O_TRUNC
        )
        is_change = self.opcode in (wire.WRITE, wire.SETATTR, wire.FALLOCATE)
        return self.node if is_change or is_emptying else 0


class Connection(Protocol):
    """To the kernel. fuse/session.py implements it."""

    def is_awaited(self, unique: int) -> bool: ...

    def reply(self, unique: int) -> None: ...


class Takeover:
    """Owns the requests that the last daemon left unanswered, until each is replayed."""

    def __init__(
        self,
        config: Config,
        journal: NativeJournal,
        connection: Connection,
        vfs: Vfs,
        replay: Replay,
        folders: OpenFolders,
    ) -> None:
        self._config, self._journal, self._connection = config, journal, connection
        self._vfs, self._table, self._replay, self._folders = vfs, vfs.inodes.table, replay, folders
        self._nodes = NodeRestorer(config, journal, vfs.files)
        self._requests: list[_Request] = []
        self._alone = trio.Event()

    def restore(self) -> None:
        """Before the fast path starts. It blocks on the cache disk, and asks the source nothing."""
        self._find_requests()
        self._nodes.begin()
        handles = self._find_handles(Kind.OPEN_FILE)
        self._adopt_native(handles)
        changing = {request.changes_bytes_of for request in self._requests}
        opening = {request.node for request in self._requests if request.opcode == wire.OPEN}
        left = Left(handles, changing, opening, self._alone.wait)
        FileRestorer(self._journal, self._vfs, left).restore()
        opened, folder = self._find_handles(Kind.OPEN_FOLDER).items(), self._table.directory
        self._folders.restore({fh: Listing(folder(node), who) for fh, (node, who) in opened})

    async def finish(self, died_at: float) -> None:
        """`died_at` is on the monotonic clock."""
        changes = [r for r in self._requests if r.changes_bytes_of or r.opcode in wire.NAME_CHANGES]
        for request in self._requests:
            if request.opcode in (wire.RELEASE, wire.RELEASEDIR):
                self._connection.reply(request.unique)
            elif request not in changes:
                self._journal.replay(request.unique)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._nodes.finish)
            while not self._vfs.source.link.in_flight.are_earlier_ones_gone():
                await trio.sleep(_POLL_SECONDS)
                died_at = time.monotonic()
            self._replay.note_predecessor_ended(time.time() - (time.monotonic() - died_at))
            self._alone.set()
            for request in changes:
                self._journal.replay(request.unique)
            self._requests = []

    def _find_requests(self) -> None:
        journal = self._journal
        for key in journal.keys(Kind.TICKET):
            journal.drop(Kind.TICKET, key)
        for unique in sorted(journal.keys(Kind.REQUEST)):
            data = journal.get(Kind.REQUEST, unique) or b""
            _, opcode, _, node, *_ = wire.IN_HEADER.unpack_from(data)
            request = _Request(opcode, unique, node, data[wire.IN_HEADER.size :][:64])
            if opcode in (wire.RELEASE, wire.RELEASEDIR):
                kind = Kind.OPEN_FILE if opcode == wire.RELEASE else Kind.OPEN_FOLDER
                journal.drop(kind, wire.CLOSE_IN.unpack_from(request.body)[0])
            if self._connection.is_awaited(unique):
                self._requests.append(request)
            else:
                journal.drop(Kind.REQUEST, unique)
        for unique in set(journal.keys(Kind.INTENT)).difference(journal.keys(Kind.REQUEST)):
            journal.drop(Kind.INTENT, unique)

    def _find_handles(self, kind: Kind) -> dict[int, tuple[int, Who]]:
        """One whose reply never reached the kernel is opened anew."""
        awaited, handles = {request.unique for request in self._requests}, {}
        for fh in self._journal.keys(kind):
            unique, node, uid, gid, pid = OPENED.unpack(self._journal.get(kind, fh) or b"")
            if unique in awaited or not self._table.known(node):
                self._journal.drop(kind, fh)
            else:
                who = processes.identity(pid, uid, gid) if self._config.shared else None
                handles[fh] = node, who
        return handles

    def _adopt_native(self, handles: dict[int, tuple[int, Who]]) -> None:
        journal, nodes, backings = self._journal, set(), set()
        for fh, (node, _) in handles.items():
            if native := native_part(fh):
                file, backing = PAIR.unpack(journal.get(Kind.NATIVE, node) or b"")
                journal.adopt_handle(node, file, self._table.get(node).packed, native, backing)
                self._vfs.cache.catalog.ids.skip(file)
                nodes.add(node)
                backings.add(backing)
        for node in set(journal.keys(Kind.NATIVE)) - nodes:
            journal.drop(Kind.NATIVE, node)
        last = journal.last_backing
        unnoted = range(max(1, last - _UNNOTED_BACKINGS), last + _UNNOTED_BACKINGS) if last else ()
        for backing in {*journal.keys(Kind.BACKING), *unnoted} - backings:
            journal.close_backing(backing)
