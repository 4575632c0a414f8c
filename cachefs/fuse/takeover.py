"""Taking a mount over from an earlier daemon: its handles, locks and unanswered requests."""

import os
import struct
import time
from typing import NamedTuple

import trio

from cachefs.config import Config
from cachefs.file.locks import Locks
from cachefs.file.node import Directory, Node
from cachefs.file.resuming import Left
from cachefs.fs.listing import Listing
from cachefs.fs.vfs import Vfs
from cachefs.fuse.open_folders import OpenFolders
from cachefs.fuse.sent_back import SentBacks
from cachefs.fuse.session import Session
from cachefs.journal import OPENED, Kind, Note
from cachefs.model import Who
from cachefs.native import wire
from cachefs.native.index import Index, native_part
from cachefs.native.journal import NativeJournal
from cachefs.source.source import Source
from cachefs.system import processes

_PAIR = struct.Struct("=QQ")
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


class Takeover:
    def __init__(
        self,
        config: Config,
        journal: NativeJournal,
        session: Session,
        vfs: Vfs,
        source: Source,
        index: Index,
    ) -> None:
        self._config, self._journal, self._session = config, journal, session
        self._vfs, self._source, self._index = vfs, source, index
        self._requests: list[_Request] = []
        self._alone = trio.Event()

    def restore(self, locks: Locks, folders: OpenFolders, sent_back: SentBacks) -> None:
        """Before the front starts. It blocks on the cache disk, and asks the source nothing."""
        vfs, tree = self._vfs, self._vfs.tree
        self._find_requests()
        vfs.node_records.begin_recalling()
        handles = self._find_handles(Kind.OPEN_FILE)
        self._adopt_native(handles)
        changing = {request.changes_bytes_of for request in self._requests}
        opening = {request.node for request in self._requests if request.opcode == wire.OPEN}
        held = self._source.inherit()
        files = vfs.file.resuming.resume(
            Left(handles, changing, opening, self._alone.wait), tree.known, held
        )
        for owner in self._journal.keys(Kind.SHARED_FLOCK):
            number, fh = _PAIR.unpack(self._journal.get(Kind.SHARED_FLOCK, owner) or b"")
            if fh not in handles or not self._journal.share_lock(number, owner, fh):
                self._journal.drop(Kind.SHARED_FLOCK, owner)
        locks.resume(handles, held)
        for file in files:
            vfs.file.files.release(file)
        for inherited in held.values():
            inherited.file.close()
        opened = self._find_handles(Kind.OPEN_FOLDER).items()
        folders.resume({fh: Listing(tree.directory(node), who) for fh, (node, who) in opened})
        for thread in sent_back:
            self._index.relay_lookups(thread)

    async def finish(self, died_at: float) -> None:
        """`died_at` is on the monotonic clock."""
        changes = [r for r in self._requests if r.changes_bytes_of or r.opcode in wire.NAME_CHANGES]
        for request in self._requests:
            if request.opcode in (wire.RELEASE, wire.RELEASEDIR):
                self._session.reply(request.unique)
            elif request not in changes:
                self._journal.replay(request.unique)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._recall_rest)
            while not self._source.link.changers.are_earlier_ones_gone():
                await trio.sleep(_POLL_SECONDS)
                died_at = time.monotonic()
            self._vfs.repeats.predecessor_ended = time.time() - (time.monotonic() - died_at)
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
            if self._session.is_awaited(unique):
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
            if unique in awaited or not self._vfs.tree.known(node):
                self._journal.drop(kind, fh)
            else:
                who = processes.identity(pid, uid, gid) if self._config.shared else None
                handles[fh] = node, who
        return handles

    def _adopt_native(self, handles: dict[int, tuple[int, Who]]) -> None:
        journal, nodes, backings = self._journal, set(), set()
        for fh, (node, _) in handles.items():
            if native := native_part(fh):
                file, backing = _PAIR.unpack(journal.get(Kind.NATIVE, node) or b"")
                journal.adopt_handle(node, file, self._vfs.tree.get(node).packed, native, backing)
                nodes.add(node)
                backings.add(backing)
        for node in set(journal.keys(Kind.NATIVE)) - nodes:
            journal.drop(Kind.NATIVE, node)
        last = journal.last_backing
        unnoted = range(max(1, last - _UNNOTED_BACKINGS), last + _UNNOTED_BACKINGS) if last else ()
        for backing in {*journal.keys(Kind.BACKING), *unnoted} - backings:
            journal.close_backing(backing)

    async def _recall_rest(self) -> None:
        old_ttl = self._journal.load(Kind.NOTE, Note.TTL)
        is_stricter, lent = self._config.ttl < old_ttl, trio.current_time() + old_ttl

        async def expire(nodes: list[Node]) -> None:
            """The kernel keeps what it was told for as long as the old TTL allowed."""
            names = []
            for node in nodes:
                if node.lookups and not self._config.shared:
                    node.lent = max(node.lent, lent)
            for node in nodes if is_stricter else ():
                self._session.expire_attrs(node.id)
                if node.parent and not isinstance(node, Directory):
                    names.append((node.parent.id, node.name))
            if names:
                await self._session.expire_names(names)

        await expire([self._vfs.tree.root])
        await self._vfs.node_records.recall_rest(expire)
        self._journal.save(Kind.NOTE, Note.TTL, self._config.ttl)
