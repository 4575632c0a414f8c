"""Caching what a job has opened without waiting for the cache.

A small file needs no node: its hint has its attributes, and mostly its bytes. It gets room first,
so a full cache costs the source nothing. Any other file is fetched as by `cachefs warm`.
"""

import functools
import itertools
from typing import NamedTuple

import trio

from cachefs.admin.warm import Warmer
from cachefs.cache.entry import stored_attrs
from cachefs.cache.eviction import Claim
from cachefs.cache.intake import Newcomer
from cachefs.cache.reopens import Reopens
from cachefs.logs import chore
from cachefs.model import CHUNK, Attrs
from cachefs.native import small_files
from cachefs.system import mounts
from cachefs.vfs.vfs import Vfs

# The others come again with the next epoch.
_MOST_WAITING = 100_000
_MOST_BYTES = 128 << 20
_FILES_A_BATCH = 64
_BATCHES_AT_ONCE = 8
_GATHER_SECONDS = 0.1  # a batch costs as much as a dozen of its files, on the job's cores


class Miss(NamedTuple):
    path: bytes  # in the source
    attrs: Attrs  # as the job saw them, with the kernel's device number
    data: bytes | None
    needs_fetch: bool  # or else the mount has the job's handle, and fetches for it
    is_repeat: bool = False  # its latest open was
    is_same_use: bool = False  # its first open was, too
    may_be_stale: bool = False  # what the job has read: see `Devices.keeps_old_pages`


class Misses:
    """Owns the files that wait for a fetch or a hash check."""

    def __init__(self, vfs: Vfs) -> None:
        cache, self._source, self._intake = vfs.cache, vfs.source, vfs.small.intake
        self._records, self._catalog, self._space = cache.records, cache.catalog, cache.space
        self._key_of, self._bypass = vfs.inodes.paths.key_of, vfs.inodes.bypass
        self._revalidator, self._traffic = vfs.files.revalidator, vfs.transfers.traffic
        self._nodes, self._warmer = vfs.inodes.table, Warmer(vfs)
        self._waiting: dict[bytes, Miss] = {}
        self._under_way: set[bytes] = set()
        self._to_warm: dict[bytes, None] = {}  # the first are being fetched
        self._reopens = Reopens()
        self._bytes, self._were_admitted = 0, False
        self._arrived, self._warm_arrived = trio.Event(), trio.Event()

    @property
    def is_idle(self) -> bool:
        """A large file takes too long to be waited for."""
        return not (self._waiting or self._under_way)

    @property
    def expects_room(self) -> bool:
        """Whether the next small file is likely to be stored."""
        has_room = self._were_admitted or self._space.quota.fits(CHUNK)
        return has_room and self._bytes < _MOST_BYTES and not self._space.problem

    def add(self, miss: Miss) -> None:
        is_repeat = self._reopens.is_repeat(path := miss.path, trio.current_time())
        if path in self._under_way or self._bypass.match(path):
            return
        if known := self._waiting.get(path):
            self._bytes -= len(known.data or b"")
        elif len(self._waiting) >= _MOST_WAITING:
            return
        is_same_use = known.is_same_use if known else is_repeat
        self._waiting[path] = miss._replace(is_repeat=is_repeat, is_same_use=is_same_use)
        self._bytes += len(miss.data or b"")
        self._arrived.set()

    async def run(self) -> None:
        turns = trio.Semaphore(_BATCHES_AT_ONCE)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._warm)
            while True:
                await turns.acquire()
                await self._until_waiting(1)
                with trio.move_on_after(_GATHER_SECONDS):
                    await self._until_waiting(_FILES_A_BATCH)
                paths = list(itertools.islice(self._waiting, _FILES_A_BATCH))
                self._under_way.update(paths)
                nursery.start_soon(self._work, list(map(self._waiting.pop, paths)), turns)

    async def _until_waiting(self, count: int) -> None:
        while len(self._waiting) < count:
            self._arrived = trio.Event()
            await self._arrived.wait()

    async def _work(self, batch: list[Miss], turns: trio.Semaphore) -> None:
        with chore("a fetch behind a job"):
            await self._load(batch)
        self._under_way.difference_update(miss.path for miss in batch)
        self._bytes -= sum(len(miss.data or b"") for miss in batch)
        turns.release()

    async def _load(self, batch: list[Miss]) -> None:
        small, devices, sole = [], self._source.devices, functools.cache(mounts.sole_nfs4_devices)
        for miss in await self._records.call(functools.partial(self._offer_stored, batch)):
            if self._key_of(miss.path) in self._space.evictor.awaited:  # its order is fetching it
                continue
            attrs = miss.attrs._replace(dev=devices.number(miss.attrs.dev))
            if attrs.size <= CHUNK and miss.needs_fetch and not self._revalidator.is_recent(attrs):
                may_miss_writes = (
                    devices.keeps_old_pages(attrs.dev) and miss.attrs.dev not in sole()
                )
                if may_miss_writes and self._source.clocks.may_postdate_boot(attrs):
                    miss = miss._replace(data=None, may_be_stale=True)
                small.append(miss._replace(attrs=attrs))
            elif len(self._to_warm) < _MOST_WAITING:
                self._to_warm[miss.path] = None
                self._warm_arrived.set()
        if small:
            await self._take_in(small)
            await self._records.call(lambda: None)  # which saves their rows, and so offers them

    def _offer_stored(self, batch: list[Miss]) -> list[Miss]:
        """Blocks. Returns those that need a fetch, or hashes that no reader can wait for."""
        records, unready = self._records, []
        rows = records.ledger.by_paths([self._key_of(miss.path) for miss in batch])
        for miss in batch:
            row = rows.get(self._key_of(miss.path))
            if row and (attrs := stored_attrs(row)) and attrs.version == miss.attrs.version:
                is_offered = records.loans.offer_anew(row)
                if not is_offered and (miss.needs_fetch or row.held == row.size):
                    unready.append(miss)
            elif miss.needs_fetch:
                unready.append(miss)
        return unready

    async def _take_in(self, misses: list[Miss]) -> None:
        catalog, newcomers = self._catalog, list(map(self._introduce, misses))
        of_file = {each.entry.id: miss for each, miss in zip(newcomers, misses, strict=True)}
        admitted = await self._intake.admit(newcomers)
        self._were_admitted = 2 * len(admitted) > len(newcomers)
        self._traffic.count_roomless_reads(sum(each.entry.was_refused for each in newcomers))
        with chore("a fetch behind a job"):
            await self._fill([(each, of_file[each.entry.id]) for each in admitted])
        arrived = []
        for each in admitted:
            if small_files.state_of(each.body) == small_files.ARRIVED:
                arrived.append(each)
            else:
                catalog.remove(each.entry)
        await self._intake.store(arrived)
        for each in arrived:
            if node := self._nodes.find(of_file[each.entry.id].path):
                self._records.index.end_fetch_permit(node.id)
        catalog.close(*(each.entry for each in arrived))

    def _introduce(self, miss: Miss) -> Newcomer:
        attrs = miss.attrs
        file = self._catalog.ids.take(1, attrs.size)[0]
        entry = self._catalog.draft(file, self._key_of(miss.path), attrs)
        body = self._source.small.body(
            miss.path, attrs, attrs.size, file=file, trusts_pages=not miss.may_be_stale
        )
        claim = Claim.OPEN if miss.is_repeat else Claim.MODEST
        return Newcomer(entry, claim, body, was_opened=True, is_same_use=miss.is_same_use)

    async def _fill(self, admitted: list[tuple[Newcomer, Miss]]) -> None:
        """Stamps that come after the job's read show any change that it may have met."""
        source, devices = self._source, self._source.devices
        if brought := [(each, miss) for each, miss in admitted if miss.data]:
            sync = not all(devices.reads_bring_stamps(miss.attrs.dev) for _, miss in brought)
            found = await source.stat_paths(None, [miss.path for _, miss in brought], sync)
            for (each, miss), now in zip(brought, found, strict=True):
                is_same = now is not None and now.version == miss.attrs.version
                small_files.fill(each.body, miss.data if is_same else None)
        if rest := [each for each, miss in admitted if not miss.data]:
            size = sum(each.entry.attrs.size for each in rest)
            await source.small.read(None, [each.body for each in rest], size)

    async def _warm(self) -> None:
        while True:
            await self._warm_arrived.wait()
            self._warm_arrived = trio.Event()
            while paths := list(itertools.islice(self._to_warm, _FILES_A_BATCH)):
                with chore("a fetch behind a job"):
                    await self._warmer.warm(paths, None, {})
                for path in paths:
                    del self._to_warm[path]
