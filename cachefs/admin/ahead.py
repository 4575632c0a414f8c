"""cachefs warm --ahead: fetch a list in its order, a bounded distance before the job.

As in NoPFS (Dryden et al., SC 2021), knowing the order turns each miss into a fetch that the job
does not wait for. While the cache has room, what is fetched stays like any other file. After that
it is *passing*: the first to be displaced once the job has opened it. So a window's worth of the
cache turns over, and the rest stays as it is.

The job's opens reach Python late or never. So its progress is read off the times of use that
eviction keeps anyway.
"""

import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from cachefs.admin.order import Item, Order, sample
from cachefs.admin.renewals import Renewals
from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.awaited import Uses, rank_announced
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.errors import SOURCE_FAULTS, UserError, cause, tolerate
from cachefs.inodes.node import Node
from cachefs.inodes.states import State
from cachefs.model import CHUNK, NEVER, Caller, Who, chunk_count
from cachefs.units import Size
from cachefs.vfs.vfs import Vfs

_MAX_QUEUED = 1 << 17
_LOOKUPS = 32
_FETCHES = 16
_FILES_A_BATCH = 16
_CHUNKS_IN_FLIGHT = 8
_ITEMS_A_LOOK = 64
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.02, 0.1
_NO_ROOM_SECONDS = 1.0
_MEASURE_SECONDS = 2.0


class Part(NamedTuple):
    """What a client says at a time."""

    paths: list[tuple[int, bytes]]  # each after its position in the list
    taken: float  # the job has been given the positions before this
    forgotten: int  # and has long left these behind
    is_last: bool


NextPart = Callable[[], Awaitable[Part]]


class Orders:
    """Owns the division of the cache between the orders' windows and the files that stay."""

    def __init__(self, vfs: Vfs) -> None:
        self._vfs, self._quota = vfs, vfs.cache.space.quota
        self._awaited = vfs.cache.space.evictor.awaited
        self._sizes: list[Size] = []
        self._pinned = self._spare = 0
        self._measured_at = NEVER

    async def follow(self, size: Size, next_part: NextPart, who: Who, progress: Report) -> Report:
        self._sizes.append(size)
        try:
            with self._awaited.following():
                await self.measure(at_once=True)
                return await _Follower(self._vfs, self, size, who).run(next_part, progress)
        finally:
            self._sizes.remove(size)

    def budget(self, size: Size) -> int:
        """Together the windows hold half the cache at most."""
        limit = self._quota.limit
        return max(CHUNK, min(size.of(limit), (limit - self._pinned) // (2 * len(self._sizes))))

    def lets_stay(self, size: int) -> bool:
        """Whether a newcomer leaves the windows their room. If so, it has taken its own."""
        if stays := self._spare - size >= sum(map(self.budget, self._sizes)):
            self._spare -= size
        return stays

    async def measure(self, at_once: bool = False) -> None:
        if at_once or trio.current_time() - self._measured_at > _MEASURE_SECONDS:
            self._measured_at = trio.current_time()
            self._pinned, expendable = await self._awaited.room()
            self._spare = self._quota.free + expendable


class _Follower:
    """Owns one `Order`, and a hold on the node and the room of each item in its window."""

    def __init__(self, vfs: Vfs, orders: Orders, size: Size, who: Who) -> None:
        self._vfs, self._orders, self._who = vfs, orders, who
        self._budget = functools.partial(orders.budget, size)
        self._table, self._paths, self._files = vfs.inodes.table, vfs.inodes.paths, vfs.files
        self._awaited, self._clock = vfs.cache.space.evictor.awaited, vfs.cache.catalog.clock
        self._order, self._nodes = Order(self._clock()), dict[Item, Node]()
        self._forgotten, self._refused_at = 0, NEVER
        self._changed = trio.Event()
        self._fetches = trio.Semaphore(_FETCHES)
        self._chunks = trio.CapacityLimiter(_CHUNKS_IN_FLIGHT)
        self._report: Report = {"files": 0, "total_bytes": 0, "errors": []}

    async def run(self, next_part: NextPart, progress: Report) -> Report:
        refusal = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._fill_window, nursery)
                nursery.start_soon(Renewals(self._vfs, self._order, self._nodes, self._who).run)
                nursery.start_soon(self._watch, progress, nursery.cancel_scope)
                try:
                    while True:
                        self._take(await next_part())
                except UserError as error:
                    refusal = error
                    nursery.cancel_scope.cancel()
        finally:
            self._leave(list(self._order.window.values()))
            for node in self._nodes.values():
                self._table.forget_later(node, 1)
        if refusal:
            raise refusal
        return self._report

    def _take(self, part: Part) -> None:
        if len(self._order.queue) > _MAX_QUEUED:
            raise UserError(f"too many paths: at most {_MAX_QUEUED:,} beyond the job")
        items = [Item(position, path, self._paths.key_of(path)) for position, path in part.paths]
        self._order.announce(items, part.taken, part.is_last)
        self._forgotten = max(self._forgotten, part.forgotten)
        self._changed.set()

    async def _until_changed(self) -> None:
        self._changed = trio.Event()
        await self._changed.wait()

    # Following the job

    async def _watch(self, progress: Report, scope: trio.CancelScope) -> None:
        order = self._order
        while not order.is_over(self._clock()):
            is_lost = order.is_lost(self._clock())
            await trio.sleep(_IDLE_POLL_SECONDS if is_lost else _POLL_SECONDS)
            with contextlib.suppress(DiskHung):
                await self._orders.measure()
                await self._sweep_window()
                if order.is_lost(self._clock()):
                    await self._search_queue()
            self._leave(order.skipped(self._budget(), self._forgotten))
            progress.update(oldest=order.oldest, files=self._report["files"])
        scope.cancel()

    async def _sweep_window(self) -> None:
        """From its start to where the job is. Of the rest, a sample."""
        order = self._order
        items = list(order.window.values())
        for end in range(_ITEMS_A_LOOK, len(items) + _ITEMS_A_LOOK, _ITEMS_A_LOOK):
            some = items[end - _ITEMS_A_LOOK : end]
            if not await self._observe(some) and order.is_beyond_front(some[0]):
                await self._observe(sample(items[end:], _ITEMS_A_LOOK // 4))
                return

    async def _search_queue(self) -> None:
        order = self._order
        if some := sample(order.queue, _ITEMS_A_LOOK):
            uses = await self._awaited.uses([item.key for item in some])
            if found := order.found_in_queue(zip(some, uses, strict=True)):
                with tolerate(SOURCE_FAULTS | {errno.EXDEV}):  # its use may be none of the caller's
                    await self._vfs.namespace.links.resolve(found.path, self._who)
                    self._forgotten = max(self._forgotten, found.position)

    async def _observe(self, items: list[Item]) -> bool:
        """Let go of those that the job has opened. Returns whether there were any."""
        order, opened = self._order, []
        uses = await self._awaited.uses([item.key for item in items]) if items else []
        for item, seen in zip(items, uses, strict=True):
            if order.has(item) and order.observe(
                item, self._with_handles(item, seen), self._clock()
            ):
                opened.append(item)
        self._leave(opened)
        return bool(opened)

    def _with_handles(self, item: Item, seen: Uses) -> Uses:
        """The ledger is behind for a file that is in use."""
        if not (file := self._files.get(self._nodes[item])):
            return seen
        last_use = max(seen.last_use, file.copy.entry.last_use if file.copy.entry else 0)
        return seen._replace(last_use=last_use, is_open=seen.is_open or file.handles.count > 0)

    def _leave(self, items: list[Item]) -> None:
        for item in items:
            self._order.leave(item, self._clock())
            self._awaited.remove(item.key, item.seen.file)
            self._table.forget_later(self._nodes.pop(item), 1)
        self._changed.set()

    # Fetching

    async def _fill_window(self, nursery: trio.Nursery) -> None:
        order = self._order
        while True:
            while not order.queue:
                await self._until_changed()
            items = list(itertools.islice(order.queue, _LOOKUPS))
            async with trio.open_nursery() as lookups:
                for item in items:
                    lookups.start_soon(self._look_up, item)
            await self._admit(items, nursery)
            for item in items:
                if item in self._nodes and not order.has(item):
                    self._table.forget_later(self._nodes.pop(item), 1)

    async def _look_up(self, item: Item) -> None:
        try:
            node = await self._vfs.namespace.links.resolve(item.path, self._who)
        except OSError as error:
            return self._note_error(item, cause(error))
        if not stat.S_ISREG(node.attrs.mode):
            return self._note_error(item, "an order lists files, and this is none")
        # Nothing would tell of an empty file's open.
        if node.state is State.STABLE and node.attrs.size and (key := self._paths.key(node)):
            self._table.hold(node)
            self._nodes[item], item.key = node, key

    def _note_error(self, item: Item, reason: str) -> None:
        if len(errors := self._report["errors"]) < MAX_LISTED:
            errors.append({"path": os.fsdecode(item.path), "error": reason})

    async def _admit(self, items: list[Item], nursery: trio.Nursery) -> None:
        """Take items into the window as it has room, and start their fetches in that order."""
        order, batch = self._order, list[Item]()

        async def start(fetch: Callable[[], Awaitable[None]]) -> None:
            await self._fetches.acquire()
            nursery.start_soon(self._fetch, fetch)

        async def start_batch() -> None:
            nonlocal batch
            if batch:
                full, batch = batch, []
                await start(functools.partial(self._fetch_small, full))

        async def until_room(size: int, is_wanted: Callable[[], bool]) -> bool:
            if order.size + size > self._budget():
                await start_batch()
            while is_wanted() and order.size + size > self._budget():
                await self._until_changed()
            return is_wanted()

        def is_next(item: Item) -> bool:
            return bool(order.queue) and order.queue[0] is item

        for item in items:
            node = self._nodes.get(item)
            size = node.attrs.size if node else 0
            if not await until_room(min(size, CHUNK), functools.partial(is_next, item)):
                continue
            if not node:
                order.queue.popleft()
            if not node or not order.enter(item, self._clock()):
                continue
            self._awaited.add(item.key)
            self._report["files"] += 1
            self._report["total_bytes"] += size
            if self._vfs.prefetcher.fits_a_batch(node):
                order.grow(item, size)
                batch.append(item)
                # A batch's last file waits for the others, which a job close behind would feel.
                if len(batch) >= min(_FILES_A_BATCH, len(order.window) // _FETCHES):
                    await start_batch()
                continue
            is_awaited = functools.partial(order.has, item)
            while await until_room(min(size - item.size, CHUNK), is_awaited):
                first, room = item.size // CHUNK, self._budget() - order.size
                rest = size - item.size
                order.grow(item, rest if rest <= room else room // CHUNK * CHUNK)
                chunks = range(first, chunk_count(item.size))
                await start(functools.partial(self._fetch_chunks, item, chunks))
                if item.size == size:
                    break
        await start_batch()

    async def _fetch(self, fetch: Callable[[], Awaitable[None]]) -> None:
        try:
            with tolerate(SOURCE_FAULTS):  # the job meets it by itself, if it lasts
                await fetch()
        finally:
            self._fetches.release()

    async def _observe_before_fetch(self, items: list[Item]) -> None:
        """A job that has overtaken us needs no fetch."""
        for item in items:
            item.asked = self._clock()
        await self._observe(items)

    def _may_store(self) -> bool:
        return trio.current_time() - self._refused_at > _NO_ROOM_SECONDS

    async def _fetch_small(self, items: list[Item]) -> None:
        await self._observe_before_fetch(items)
        by_key, entries = {item.key: item for item in items}, list[Entry]()
        delegation = self._vfs.cache.index.delegation

        def prepare(entry: Entry) -> None:
            entries.append(entry)
            if item := by_key.get(entry.path):
                self._prepare(item, entry)

        nodes = [self._nodes[item] for item in items if item in self._nodes]
        if nodes := [node for node in nodes if not delegation(node.id).file]:
            claim, is_shared = Claim.OPEN if self._may_store() else None, self._who is not None
            await self._vfs.prefetcher.load_batch(nodes, self._who, claim, prepare, is_shared)
        if any(entry.was_refused for entry in entries):
            self._refused_at = trio.current_time()

    async def _fetch_chunks(self, item: Item, chunks: range) -> None:
        await self._observe_before_fetch([item])
        if not self._order.has(item) or not self._may_store():
            return
        with self._files.holding(self._nodes[item]) as file:
            await file.copy.load()
            if self._who:
                permissions = self._vfs.access.permissions
                await permissions.check_open(file.node, os.O_RDONLY, Caller(self._who))
            if file.handles.count or file.is_whole:
                return
            file.source.act_as(self._who)
            is_new = not file.copy.live
            if not (entry := file.copy.current()):
                return
            if is_new:
                self._prepare(item, entry)
            if not entry.is_complete or not entry.exists:
                await file.fetcher.connect(Claim.OPEN)
            left = iter(chunks)

            async def work() -> None:
                with tolerate(SOURCE_FAULTS):
                    for index in left:
                        async with self._chunks:
                            # Once the job has opened it, its own read-ahead takes over.
                            if not self._order.has(item):
                                return
                            if not await file.fetcher.load(index, Claim.OPEN):
                                return

            async with trio.open_nursery() as nursery:
                for _ in chunks[:_CHUNKS_IN_FLIGHT]:
                    nursery.start_soon(work)

    def _prepare(self, item: Item, entry: Entry) -> None:
        """A new entry is about to ask for room."""
        item.since = item.asked
        # The rule for replicas ranks what a peer owns.
        owned = self._vfs.cache.replicas.owned_bytes(entry.path, entry.attrs.size)
        rank_announced(entry, item.seen, item.asked, is_passing=not self._orders.lets_stay(owned))
