"""cachefs warm, pin and unpin."""

import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

from cachefs.cache import eviction
from cachefs.cache.entry import BLOCK, Entry
from cachefs.cache.eviction import Claim
from cachefs.control.protocol import Message
from cachefs.control.request import PathError, Request
from cachefs.errors import SourceChanged, UserError, cause
from cachefs.fs.listing import Scan
from cachefs.fs.nodes import BYPASS, LIVE, RETIRED, VIRTUAL, Directory, Node
from cachefs.fs.open_files import OpenFile
from cachefs.fs.prefetch import batches
from cachefs.fs.vfs import Vfs
from cachefs.model import CHUNK, join, relative_to
from cachefs.units import show_size

T = TypeVar("T")

_WORKERS = 32
_SCANS = 12  # each holds a page of a listing, and their peak fragments the heap for good
_CHUNKS_IN_FLIGHT = 8
# For this long after a job had to wait for the source, one fetch runs at a time, with pauses.
_YIELD_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
_MAX_LISTED = 1000


async def warm(vfs: Vfs, request: Request) -> Message:
    with contextlib.closing(_Warming(vfs, request)) as warming:
        await warming.plan()
        return await warming.fetch(Claim.MODEST)


async def pin(vfs: Vfs, request: Request) -> Message:
    catalog, space = vfs.context.catalog, vfs.context.space
    with contextlib.closing(_Warming(vfs, request)) as warming:
        await warming.plan()
        if warming.errors:
            raise PathError(*warming.errors[0])
        needed = warming.room_for_unpinned()
        room = space.limit - (space.used - catalog.charged) - catalog.ledger.totals().pinned
        if needed > room:
            raise UserError(
                f"cannot pin: it does not fit. It needs {show_size(needed)}, and the cache has "
                f"{show_size(max(0, room))} beside its other pins: {show_size(needed - room)} short"
            )
        added = {vfs.context.key(path) for path in warming.tops} - catalog.pins.paths
        _set_pins(vfs, catalog.pins.paths | added)
        report = await warming.fetch(Claim.OPEN)
        if report["shortfall_bytes"]:
            _set_pins(vfs, catalog.pins.paths - added)
        return report


async def unpin(vfs: Vfs, request: Request) -> Message:
    pins, root = vfs.context.catalog.pins, vfs.context.key(b"")
    removed: set[bytes] = set()
    for path in request.paths:
        key = vfs.context.key(path)
        if not (under := _pins_under(pins.paths, key)):
            with contextlib.suppress(OSError):
                key = vfs.context.key(vfs.tree.path(await vfs.links.resolve(path, request.who)))
        if not (under := under or _pins_under(pins.paths, key)):
            above = pins.covering(key)
            reason = (
                f"it is kept by the pin on {os.fsdecode(above)}" if above else "it is not pinned"
            )
            raise PathError(path, reason)
        removed |= under
    _set_pins(vfs, pins.paths - removed)
    return {"unpinned": [os.fsdecode(relative_to(key, root) or b"") for key in sorted(removed)]}


def _pins_under(pins: frozenset[bytes], key: bytes) -> set[bytes]:
    return {pin for pin in pins if relative_to(pin, key) is not None}


def _set_pins(vfs: Vfs, paths: frozenset[bytes]) -> None:
    catalog = vfs.context.catalog
    catalog.pins.replace(paths)
    catalog.apply_pins(vfs.context.key(b""))
    catalog.ledger.commit()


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


class _Warming:
    def __init__(self, vfs: Vfs, request: Request) -> None:
        self._vfs, self._who, self._paths = vfs, request.who, request.paths
        self._context, self._progress = vfs.context, request.progress
        self._progress.update(done=0, total=0, files=0, planning=True)
        self._started = vfs.context.catalog.clock()
        self._files: dict[Node, bool] = {}  # and whether a batch has dealt with it
        self._folders: dict[Directory, None] = {}
        self._unscanned: list[Directory] = []
        self.tops: set[bytes] = set()  # the paths without symlinks, and where links in them lead
        self.errors: list[tuple[bytes, str]] = []
        self._failed_bytes = 0
        self._out_of_room = False
        self._in_flight = trio.CapacityLimiter(_CHUNKS_IN_FLIGHT)
        self._yielding = trio.Lock()

    def close(self) -> None:
        for node in (*self._files, *self._folders):
            self._vfs.tree.forget_later(node, 1)

    async def plan(self) -> None:
        await _in_parallel(self._add_path, self._paths)
        while self._unscanned:
            folders, self._unscanned = self._unscanned, []
            await _in_parallel(self._add_children, folders, _SCANS)
        await self._touch_what_is_cached()
        self._progress["planning"] = False

    async def _touch_what_is_cached(self) -> None:
        """It must not make room for the rest."""
        catalog = self._context.catalog
        for top in self.tops:
            files = (row.id for row in catalog.ledger.under(self._context.key(top)))
            while some := list(itertools.islice(files, 256)):
                catalog.note_past_uses(dict.fromkeys(some, catalog.clock()))
                await trio.lowlevel.checkpoint()

    def room_for_unpinned(self) -> int:
        pins, total = self._context.catalog.pins, 0
        for node in self._files:
            attrs = node.attrs
            if node.parent and not pins.covering(self._context.key(self._vfs.tree.path(node))):
                # A sparse file needs no more than a chunk around each of its blocks.
                size = min(attrs.size, attrs.blocks * 512 + CHUNK) if attrs.blocks else attrs.size
                total += -(-size // BLOCK) * BLOCK
        return total

    async def fetch(self, claim: Claim) -> Message:
        await _in_parallel(self._settle, (node for node in self._files if node.flags & LIVE))
        small = filter(self._vfs.prefetcher.fits_a_batch, self._files)
        await _in_parallel(functools.partial(self._fetch_batch, claim), batches(small))
        rest = (node for node, is_done in self._files.items() if not is_done)
        await _in_parallel(functools.partial(self._fetch, claim), rest)
        self._context.catalog.ledger.commit()
        total, done = self._progress["total"], self._progress["done"]
        return {
            "files": len(self._files),
            "total_bytes": total,
            "cached_bytes": done,
            "shortfall_bytes": max(0, total - done - self._failed_bytes),
            "errors": [
                {"path": os.fsdecode(path), "error": error}
                for path, error in self.errors[:_MAX_LISTED]
            ],
        }

    async def _add_path(self, path: bytes, inside_a_tree: bool = False) -> None:
        try:
            node = await self._vfs.links.resolve(path, self._who)
        except OSError as error:
            if not inside_a_tree or error.errno not in (errno.EXDEV, errno.ENOENT, errno.ELOOP):
                self.errors.append((path, cause(error)))
            return
        if not (inside_a_tree and isinstance(node, Directory)):
            self.tops.add(self._vfs.tree.path(node))
            self._add(node)

    def _add(self, node: Node) -> None:
        if node in self._files or node in self._folders or node.flags & (BYPASS | VIRTUAL):
            return
        if isinstance(node, Directory):
            self._folders[node] = None
            self._unscanned.append(node)
        elif stat.S_ISREG((attrs := node.attrs).mode):
            self._files[node] = False
            self._progress["total"] += attrs.size
            self._progress["files"] += 1
        else:
            return
        node.lookups += 1

    async def _add_children(self, folder: Directory) -> None:
        tree, path, done = self._vfs.tree, b"", 0
        scan = Scan(self._vfs.metadata, folder, self._who)
        try:
            path = tree.path(folder)
            while not scan.done:
                await scan.advance()
                for name in scan.names[done:]:
                    node = None if name in scan.closed else folder.children.get(name)
                    if node and not stat.S_ISLNK(node.attrs.mode):
                        self._add(node)
                    else:
                        await self._add_path(join(path, name), inside_a_tree=True)
                done = len(scan.names)
        except OSError as error:
            self.errors.append((path, cause(error)))

    async def _settle(self, node: Node) -> None:
        await trio.sleep(self._vfs.metadata.live.seconds_left(node))
        with contextlib.suppress(OSError):  # its fetch reports it
            await self._vfs.metadata.refresh_live(node, self._who)

    async def _fetch_batch(self, claim: Claim, nodes: list[Node]) -> None:
        entries: list[Entry] = []

        def prepare(entry: Entry) -> None:
            entries.append(entry)
            self._rank(entry)

        with contextlib.suppress(OSError):  # each file is tried again by itself
            if self._who:
                # Only a fetch shows that the caller may read a file.
                ledger, key = self._context.catalog.ledger, self._context.key
                nodes = [n for n in nodes if not ledger.by_path(key(self._vfs.tree.path(n)))]
            allowed, load = None if self._out_of_room else claim, self._vfs.prefetcher.load_batch
            ready = await self._politely(lambda: load(nodes, self._who, allowed, prepare))
            for node in ready:
                self._files[node] = True
                self._progress["done"] += node.attrs.size
        self._out_of_room |= any(entry.was_refused for entry in entries)

    def _rank(self, entry: Entry) -> None:
        """Let it replace whatever has not been used since we started."""
        entry.third_last_use, entry.standing = self._started, max(entry.standing, eviction.PROVEN)

    async def _fetch(self, claim: Claim, node: Node) -> None:
        vfs, path, size = self._vfs, node.name, node.attrs.size
        try:
            path = vfs.tree.path(node)
            if node.flags & LIVE:
                raise OSError(errno.EAGAIN, "it is still changing")
            if node.flags & RETIRED:
                raise SourceChanged
            with vfs.files.using(node) as file:
                await self._fill(file, claim)
        except OSError as error:
            self.errors.append((path, cause(error)))
            self._failed_bytes += size

    async def _fill(self, file: OpenFile, claim: Claim) -> None:
        content, counted = file.content, 0
        if self._who and (content.entry or content.reader):
            await self._vfs.rights.check_open(file.node, os.O_RDONLY, self._who)
        content.who = content.who if file.handles else self._who

        def count() -> None:
            nonlocal counted
            available = content.entry.available() if content.entry else 0
            self._progress["done"] += available - counted
            counted = available

        async def turn(load: Callable[[], Awaitable[bool]]) -> bool:
            async with self._in_flight:
                loaded = await self._politely(load)
            count()
            return loaded

        count()
        entry = None if self._out_of_room or content.is_whole else content.current_entry()
        if not entry:
            return
        self._rank(entry)
        if not entry.is_complete or not entry.exists:
            await self._politely(functools.partial(content.open_reader, claim))
        await self._vfs.prefetcher.load(file, claim, turn)
        count()
        self._out_of_room |= not content.is_whole and entry.was_refused

    async def _politely(self, fetch: Callable[[], Awaitable[T]]) -> T:
        if self._jobs_are_waiting():
            async with self._yielding:
                if self._jobs_are_waiting():
                    await trio.sleep(_PAUSE_SECONDS)
                    return await fetch()
        return await fetch()

    def _jobs_are_waiting(self) -> bool:
        return trio.current_time() - self._context.last_miss < _YIELD_SECONDS
