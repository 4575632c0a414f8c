"""The files in use. Each ties its nodes, its content and the fast path's leases together."""

import contextlib
import os
from collections.abc import Iterator

import trio
from cachetools import LRUCache

from cachefs.cache.content import Content
from cachefs.cache.context import Context
from cachefs.cache.leases import HELD, MAY_OPEN, MAY_PASS, UNSTAMPED
from cachefs.cache.reading import Reading
from cachefs.cache.writing import Writing
from cachefs.errors import SourceChanged
from cachefs.fs.kernel import Kernel
from cachefs.fs.nodes import LIVE, NO_PASSTHROUGH, OUTDATED, RETIRED, TAINTED, VIRTUAL, Node, Tree
from cachefs.model import CHUNK, PASSTHROUGH_MIN_SIZE, USE_GAP_SECONDS, Attrs, Who
from cachefs.storage.source_file import SourceFile

_SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_LINGERING = 128
_STAMP_AFTER_SECONDS = 0.25
_RAMP_AFTER_SECONDS = 1.0


class OpenFile:
    def __init__(self, files: "OpenFiles", node: Node) -> None:
        self._files, self._leases = files, files.context.catalog.leases
        self.node = node
        # Earlier nodes of this file that are still passed through. They share its cache file.
        self.twins: list[Node] = []
        live = bool(node.flags & LIVE)
        self.content = Content(files.context, node.attrs, self._locate, self.publish, live)
        self.reading = Reading(self.content, self.owe)
        self.writing = Writing(self.content, self._is_passed_through)
        self.users = 0  # handles and calls under way
        self.handles = 0  # those that Python answers for
        self.readers = 0  # those among them that may read
        self.writers = 0
        self.descriptors: list[SourceFile] = []  # the writers'
        self.unflushed: list[SourceFile] = []
        self.local: bytearray | None = None  # an LMDB lock file's bytes, which stay here
        self.followed = False  # it is live, and changed while open
        self.opens = 0
        self.opened_at = self.left_at = trio.current_time()
        self.stamping = False

    @property
    def attrs(self) -> Attrs:
        attrs = self.content.attrs
        return attrs if self.local is None else attrs._replace(size=len(self.local))

    @property
    def any_descriptor(self) -> SourceFile | None:
        return next(iter(self.descriptors), self.content.reader)

    def owe(self, size: int) -> int:
        return self._leases.owe(self.node.id, size)

    def native_opens(self) -> int:
        return sum(self._leases.state(node.id).opens for node in (self.node, *self.twins))

    def publish(self) -> None:
        """Bring the nodes and their leases in line with the content."""
        content, node, files = self.content, self.node, self._files
        if files.by_node.get(node.id) is not self:
            return
        if content.stale and not node.flags & RETIRED:
            files.tree.retire(node)
        entry = content.entry
        file = entry.id if entry and entry.exists and not entry.gone else 0
        whole = content.is_whole and self.local is None
        chunks = None if whole else entry.states if entry and file else bytearray()
        packed = content.attrs.pack()
        unsure = UNSTAMPED if content.unstamped or content.live or self.local is not None else 0
        if self.local is not None:
            file = 0

        for twin in list(self.twins):
            state = self._leases.state(twin.id)
            if not state.opens or state.file != file:
                self.twins.remove(twin)
                files.let_go(twin)
                continue
            self._leases.grant(twin.id, file, packed, unsure, chunks)
            if twin.packed != packed:
                twin.packed = packed
                files.kernel.expire_attrs(twin.id)

        state = self._leases.state(node.id)
        if state.passthrough and state.file != file:
            # Its readers are tied to a cache file that no longer follows the source.
            files.tree.retire(node)
            self._leases.forget(node.id)
            return
        node.packed = packed
        if whole or state.opens or (self.handles and not content.live):
            self._leases.grant(node.id, file, packed, unsure | self._lease_flags(whole), chunks)
        else:
            self._leases.forget(node.id)

    def _lease_flags(self, whole: bool) -> int:
        content, flags = self.content, HELD if self.handles else 0
        busy = self.writers or content.unstamped or content.gate.changing
        if whole and not busy and not self.node.flags & (RETIRED | TAINTED | OUTDATED):
            flags |= MAY_OPEN if self._files.native_opens else 0
            flags |= MAY_PASS if not self.handles and self._may_pass() else 0
        return flags

    def _may_pass(self) -> bool:
        entry = self.content.entry
        if not self._leases.passthrough or self.node.flags & NO_PASSTHROUGH or not entry:
            return False
        if entry.attrs.size < PASSTHROUGH_MIN_SIZE:
            return False
        # SQLite locks only now and then, and locks do not span twins.
        try:
            head = self._files.context.catalog.store.read(entry.id, 0, len(_SQLITE_MAGIC))
        except OSError:
            return False
        return head != _SQLITE_MAGIC

    def _locate(self) -> bytes:
        return self._files.tree.path(self.node)

    def _is_passed_through(self) -> bool:
        return any(self._leases.state(node.id).passthrough for node in (self.node, *self.twins))


class OpenFiles:
    def __init__(self, context: Context, tree: Tree, kernel: Kernel, native_opens: bool) -> None:
        """Without `native_opens` the fast path answers no open, so that each is checked."""
        self.context, self.tree, self.kernel = context, tree, kernel
        self.native_opens = native_opens
        self.by_node: dict[int, OpenFile] = {}
        # Whose rights to use if a native handle turns out to need the source.
        self.last_opener: LRUCache[int, Who] = LRUCache(16384)
        self._lingering: dict[OpenFile, None] = {}

    def all(self) -> list[OpenFile]:
        return list(dict.fromkeys(self.by_node.values()))

    def attrs(self, node: Node) -> Attrs:
        file = self.by_node.get(node.id)
        return file.attrs if file and file.local is not None else node.attrs

    def acquire(self, node: Node) -> OpenFile:
        if (file := self.by_node.get(node.id)) is None:
            self.by_node[node.id] = file = OpenFile(self, node)
            node.lookups += 1
            file.content.who = self.last_opener.get(node.id)
            if not node.flags & VIRTUAL:
                file.content.load(self._cache_file_of(node))
        self._lingering.pop(file, None)
        self._set_users(file, file.users + 1)
        return file

    def release(self, file: OpenFile) -> None:
        self._set_users(file, file.users - 1)
        if file.users:
            return
        content, file.left_at = file.content, trio.current_time()
        if file.opens < 2:
            file.reading.pause()
        if content.entry:
            self.context.catalog.save(content.entry)
        # The next open may be of the same run, as when a reader reopens a file for each record.
        in_run = file.opens and content.reader and content.attrs.size > CHUNK
        if in_run and not (content.is_whole or content.live or content.changes or content.stale):
            self._lingering[file] = None
            if len(self._lingering) > _MAX_LINGERING:
                self._dispose(next(iter(self._lingering)))
            file.publish()
        else:
            self._dispose(file)

    @contextlib.contextmanager
    def using(self, node: Node) -> Iterator[OpenFile]:
        file = self.acquire(node)
        try:
            yield file
        finally:
            self.release(file)

    def make_twin(self, file: OpenFile) -> None:
        """Move a file's names to a new node, because the old one must stay passed through."""
        old, tree = file.node, self.tree
        names = tree.names(old)
        with contextlib.ExitStack() as stack:
            for folder, _ in names:
                stack.enter_context(tree.holding(folder))
            tree.retire(old)
            twin = tree.create(file.content.attrs)
            twin.flags, twin.checked, twin.lookups = NO_PASSTHROUGH, old.checked, 1
            for folder, name in names:
                tree.add_name(folder, name, twin)
        file.twins.append(old)
        file.node, self.by_node[twin.id] = twin, file
        file.publish()

    def let_go(self, node: Node) -> None:
        del self.by_node[node.id]
        if node.flags & RETIRED:
            self.context.catalog.leases.forget(node.id)
        self.tree.forget_later(node, 1)

    def end_run(self, file: OpenFile) -> None:
        """Close an idle file now, rather than wait for another open."""
        if not file.users:
            self._dispose(file)

    def tick(self) -> None:
        now = trio.current_time()
        for file in self.all():
            content = file.content
            if content.unstamped and now - content.changed_at > _STAMP_AFTER_SECONDS:
                self.settle_soon(file)
            elif not file.users and (
                file not in self._lingering or now - file.left_at > USE_GAP_SECONDS
            ):
                self._dispose(file)
            elif file.readers and now - file.opened_at > _RAMP_AFTER_SECONDS:
                if content.is_whole and not file.writers and file.node.parent:
                    content.close_reader()
                file.reading.encourage()

    def settle_soon(self, file: OpenFile) -> None:
        if not file.stamping:
            file.stamping = True
            self.acquire(file.node)
            self.context.nursery.start_soon(self._settle_and_release, file)

    async def settle(self, file: OpenFile) -> None:
        """After writes: learn their stamps and, once no writer is left, their hashes."""
        await file.writing.stamp()
        if not file.writers:
            await file.writing.finish()

    async def _settle_and_release(self, file: OpenFile) -> None:
        try:
            await self.settle(file)
        finally:
            file.stamping = False
            self.release(file)

    def _cache_file_of(self, node: Node) -> int:
        """The file that it is leased, or that is cached under another of its names; else 0."""
        catalog = self.context.catalog
        if leased := catalog.leases.state(node.id).file:
            return leased
        for at in self.tree.names(node)[1:]:
            with contextlib.suppress(SourceChanged):
                row = catalog.ledger.by_path(self.context.key(self.tree.path(*at)))
                if row and not catalog.why_kept(row.id, 0):
                    return row.id
        return 0

    def _set_users(self, file: OpenFile, count: int) -> None:
        file.users, content = count, file.content
        content.in_use = count > 0
        if content.entry:
            content.entry.is_open = content.in_use

    def _dispose(self, file: OpenFile) -> None:
        """Forget a file that has no users. If it is too early for that, `tick` tries again."""
        self._lingering.pop(file, None)
        content, entry = file.content, file.content.entry
        file.reading.cancel()
        if entry and entry.being_written and not (entry.gone or entry.condemned):
            self.settle_soon(file)
        if file.users or file.reading.is_busy or content.unstamped:
            return
        file.publish()
        findable = content.is_whole and entry and not entry.condemned and not file.twins
        if file.native_opens() and not findable:
            if content.is_whole:
                content.close_reader()
            return
        content.close_reader()
        if content.changed_at > float("-inf"):
            self.tree.touch(content.attrs.identity)
        if entry:
            self.context.catalog.close(entry)
        for node in (*file.twins, file.node):
            self.let_go(node)


def may_write(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY
