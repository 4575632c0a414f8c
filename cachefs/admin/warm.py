"""cachefs warm: find the files under some paths, and fetch them without holding up jobs."""

import contextlib
import errno
import functools
import math
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

import trio

from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.entry import BLOCK, Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import SOURCE_FAULTS, SourceChanged, cause, tolerate
from cachefs.file.open_file import OpenFile
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import FOLLOWS_SOURCE, IN_MEMORY, RETIRED, State
from cachefs.model import SETTLE_SECONDS, Caller, Who, join
from cachefs.namespace.scanner import Scan
from cachefs.transfer.prefetch import batches
from cachefs.vfs.vfs import Vfs

T = TypeVar("T")

_WORKERS = 32
_SCANS = 12  # each holds a page of a listing, and their peak fragments the heap for good
_CHUNKS_IN_FLIGHT = 8
# For this long after a job had to wait for the source, one fetch runs at a time, with pauses.
_YIELD_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
# Many new files can stall a healthy cache disk for a while.
_STALL_SECONDS = 60.0


async def _in_parallel(
    work: Callable[[T], Awaitable[None]], items: Iterable[T], workers: int = _WORKERS
) -> None:
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        for _ in range(workers):
            nursery.start_soon(worker)


class Plan:
    """One run of `warm` or `pin`. It holds the nodes that it has found."""

    def __init__(self, who: Who, progress: Report, started: float, only_owned: bool) -> None:
        self.who, self.progress, self.started = who, progress, started
        self.only_owned = only_owned  # by this node, in its group
        progress.update(done=0, total=0, files=0, planning=True)
        self.files: dict[Node, bool] = {}  # and whether a batch has dealt with it
        self.folders: dict[Directory, None] = {}
        self.unscanned: list[Directory] = []
        # The paths without symlinks, and where links in them lead; and whether each is a folder.
        self.tops: dict[bytes, bool] = {}
        self.errors: list[tuple[bytes, str]] = []
        self.failed_bytes = 0
        self.is_out_of_room = False
        self.in_flight = trio.CapacityLimiter(_CHUNKS_IN_FLIGHT)
        self.yielding = trio.Lock()


class Warmer:
    """Makes a `Plan` and carries it out. It alone writes one."""

    def __init__(self, vfs: Vfs) -> None:
        self._table, self._paths, self._files = vfs.inodes.table, vfs.inodes.paths, vfs.files
        self._namespace, self._permissions = vfs.namespace, vfs.access.permissions
        self._prefetcher, self._traffic = vfs.prefetcher, vfs.transfers.traffic
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog
        self._space, self._replicas = vfs.cache.space, vfs.cache.replicas

    async def warm(
        self,
        paths: list[bytes],
        who: Who,
        progress: Report,
        only_owned: bool = False,
        after: tuple[float, int] = (math.inf, 0),
    ) -> Report:
        """A long list comes in parts, each `after` what the last one's report gave.

        That is when the first part started, so that none evicts another, and the room so far.
        """
        started, room = after
        async with self.planned(paths, who, progress, only_owned, started) as plan:
            room += progress["total"] + len(plan.files) * BLOCK
            async with self._space.sharing.asking(room, plan.started):
                return await self.fetch(plan, Claim.MODEST) | {"after": [plan.started, room]}

    @contextlib.asynccontextmanager
    async def planned(
        self,
        paths: list[bytes],
        who: Who,
        progress: Report,
        only_owned: bool = False,
        started: float = math.inf,
    ) -> AsyncIterator[Plan]:
        plan = Plan(who, progress, min(started, self._catalog.clock()), only_owned)
        try:
            await _in_parallel(functools.partial(self._add_path, plan), paths)
            while plan.unscanned:
                folders, plan.unscanned = plan.unscanned, []
                await _in_parallel(functools.partial(self._add_children, plan), folders, _SCANS)
            await self._touch_what_is_cached(plan)
            progress["planning"] = False
            yield plan
        finally:
            for node in (*plan.files, *plan.folders):
                self._table.forget_later(node, 1)

    async def fetch(self, plan: Plan, claim: Claim) -> Report:
        settling = (node for node in plan.files if node.state is State.SETTLING)
        await _in_parallel(functools.partial(self._let_rest, plan), settling)
        small = filter(self._prefetcher.fits_a_batch, plan.files)
        await _in_parallel(functools.partial(self._fetch_batch, plan, claim), batches(small))
        rest = (node for node, is_done in plan.files.items() if not is_done)
        await _in_parallel(functools.partial(self._fetch_file, plan, claim), rest)
        await self._outwait_stall(plan)
        self._catalog.save_active()
        await self._records.call(self._records.ledger.commit)
        total, done = plan.progress["total"], plan.progress["done"]
        shortfall = max(0, total - done - plan.failed_bytes)
        return {
            "files": len(plan.files),
            "total_bytes": total,
            "cached_bytes": done,
            "shortfall_bytes": shortfall,
            "over_share_bytes": shortfall if shortfall and await self._is_at_share(plan) else 0,
            "errors": [
                {"path": os.fsdecode(path), "error": error}
                for path, error in plan.errors[:MAX_LISTED]
            ],
        }

    async def _is_at_share(self, plan: Plan) -> bool:
        if not (shares := self._space.evictor.shares) or not (who := plan.who):
            return False
        return await self._records.call(lambda: shares.is_used_up(who.uid))

    async def _touch_what_is_cached(self, plan: Plan) -> None:
        """It must not make room for the rest."""
        records, clock = self._records, self._catalog.clock
        keys = {self._paths.key_of(top): is_folder for top, is_folder in plan.tops.items()}
        for top in (key for key, is_folder in keys.items() if is_folder):
            async for page in records.pages_under(top):
                uses = {row.id: clock() for row in page}
                records.post(functools.partial(records.note_uses, uses))
        named = [key for key, is_folder in keys.items() if not is_folder]
        for start in range(0, len(named), 256):
            find = functools.partial(records.ledger.by_paths, named[start : start + 256])
            uses = {row.id: clock() for row in (await records.call(find)).values()}
            records.post(functools.partial(records.note_uses, uses))

    async def _add_path(self, plan: Plan, path: bytes, inside_a_tree: bool = False) -> None:
        try:
            node = await self._namespace.links.resolve(path, plan.who)
        except OSError as error:
            if not inside_a_tree or error.errno not in (errno.EXDEV, errno.ENOENT, errno.ELOOP):
                plan.errors.append((path, cause(error)))
            return
        if not (inside_a_tree and isinstance(node, Directory)):
            plan.tops[self._table.path(node)] = isinstance(node, Directory)
            self._add(plan, node)

    def _add(self, plan: Plan, node: Node) -> None:
        is_never_cached = node.state is State.BYPASSED or node.state in IN_MEMORY
        if node in plan.files or node in plan.folders or is_never_cached:
            return
        if isinstance(node, Directory):
            plan.folders[node] = None
            plan.unscanned.append(node)
        elif stat.S_ISREG(node.attrs.mode):
            if not (size := self._wanted_bytes(plan, node)) and plan.only_owned:
                return
            plan.files[node] = False
            plan.progress["total"] += size
            plan.progress["files"] += 1
        else:
            return
        self._table.hold(node)

    def _wanted_bytes(self, plan: Plan, node: Node) -> int:
        if plan.only_owned:
            return self._replicas.owned_bytes(self._paths.key(node), node.attrs.size)
        return node.attrs.size

    async def _add_children(self, plan: Plan, folder: Directory) -> None:
        scan, path, done = Scan(folder, plan.who), self._table.path(folder), 0
        try:
            while not scan.done:
                await self._namespace.scanner.advance(scan)
                for name in scan.names[done:]:
                    node = None if name in scan.bare else folder.children.get(name)
                    if node and not stat.S_ISLNK(node.attrs.mode):
                        self._add(plan, node)
                    else:
                        await self._add_path(plan, join(path, name), inside_a_tree=True)
                done = len(scan.names)
        except OSError as error:
            plan.errors.append((path, cause(error)))

    async def _let_rest(self, plan: Plan, node: Node) -> None:
        await trio.sleep(min(self._files.revalidator.seconds_to_rest(node), SETTLE_SECONDS))
        with tolerate(SOURCE_FAULTS):  # its fetch reports it
            await self._namespace.refresher.refresh(node, plan.who)

    async def _fetch_batch(self, plan: Plan, claim: Claim, nodes: list[Node]) -> None:
        await self._outwait_stall(plan)
        entries: list[Entry] = []

        def prepare(entry: Entry) -> None:
            entries.append(entry)
            self._catalog.note_wanted(entry, plan.started, whole=not plan.only_owned)

        def load() -> Awaitable[set[Node]]:
            # Only a fetch shows that a caller may read a file.
            allowed, only_fetch = None if plan.is_out_of_room else claim, plan.who is not None
            return self._prefetcher.load_batch(nodes, plan.who, allowed, prepare, only_fetch)

        with tolerate(SOURCE_FAULTS):  # each file is tried again by itself
            for node in await self._politely(plan, load):
                plan.files[node] = True
                plan.progress["done"] += node.attrs.size
        plan.is_out_of_room |= any(map(self._found_no_room, entries))

    async def _fetch_file(self, plan: Plan, claim: Claim, node: Node) -> None:
        await self._outwait_stall(plan)
        path, size = self._table.path(node), self._wanted_bytes(plan, node)
        try:
            with self._files.holding(node) as file:
                _check_cacheable(file)
                await self._fill(plan, file, claim)
                _check_cacheable(file)
        except OSError as error:
            plan.errors.append((path, cause(error)))
            plan.failed_bytes += size

    async def _fill(self, plan: Plan, file: OpenFile, claim: Claim) -> None:
        await file.copy.load()
        if plan.who and (file.copy.entry or file.source.reader):
            await self._permissions.check_open(file.node, os.O_RDONLY, Caller(plan.who))
        if not file.handles.count:
            file.source.act_as(plan.who)
        counted = foreign = 0

        def count(recount: bool = False) -> None:
            nonlocal counted, foreign
            if recount and plan.only_owned:
                foreign = self._replicas.foreign_bytes(file.cached) if file.cached else 0
            available = file.cached.available() - foreign if file.cached else 0
            plan.progress["done"] += available - counted
            counted = available

        async def turn(load: Callable[[], Awaitable[bool]]) -> bool:
            async with plan.in_flight:
                loaded = await self._politely(plan, load)
            count()
            return loaded

        count(recount=True)
        entry = None if plan.is_out_of_room or file.is_whole else file.copy.current()
        if not entry:
            return
        self._catalog.note_wanted(entry, plan.started, whole=not plan.only_owned)
        if not entry.is_complete or not entry.exists:
            await self._politely(plan, functools.partial(file.fetcher.connect, claim))
        await file.fetcher.load_all(claim, turn, plan.only_owned)
        count(recount=True)
        is_short = counted < self._wanted_bytes(plan, file.node)
        plan.is_out_of_room |= is_short and self._found_no_room(entry)

    def _found_no_room(self, entry: Entry) -> bool:
        return entry.was_refused and not self._records.disk.hangs

    async def _outwait_stall(self, plan: Plan) -> None:
        """After one that lasts, nothing more is fetched."""
        deadline = trio.current_time() + _STALL_SECONDS
        while self._records.disk.hangs and not plan.is_out_of_room:
            await trio.sleep(_PAUSE_SECONDS)
            plan.is_out_of_room |= trio.current_time() > deadline

    async def _politely(self, plan: Plan, fetch: Callable[[], Awaitable[T]]) -> T:
        if self._jobs_are_waiting():
            async with plan.yielding:
                if self._jobs_are_waiting():
                    await trio.sleep(_PAUSE_SECONDS)
                    return await fetch()
        return await fetch()

    def _jobs_are_waiting(self) -> bool:
        return trio.current_time() - self._traffic.last_wait < _YIELD_SECONDS


def _check_cacheable(file: OpenFile) -> None:
    if file.state in FOLLOWS_SOURCE:
        raise OSError(errno.EAGAIN, "it is still changing")
    if file.state in RETIRED:
        raise SourceChanged
