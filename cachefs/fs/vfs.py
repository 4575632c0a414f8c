"""The file system, put together. It runs with or without a mount."""

import functools
import gc
import itertools

import trio

from cachefs.cache.batch import Batches, WholeFiles
from cachefs.cache.catalog import Catalog
from cachefs.cache.records import Records
from cachefs.cache.rounds import Rounds
from cachefs.cache.space import Space
from cachefs.config import Config
from cachefs.file.handles import Handle
from cachefs.file.locks import Front, Locks
from cachefs.file.node import Directory, Kernel, Node
from cachefs.file.parts import FileParts
from cachefs.file.state import State
from cachefs.fs.absences import Absences
from cachefs.fs.answers import Answers
from cachefs.fs.attributes import Attributes
from cachefs.fs.job_starts import JobStarts
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.links import Links
from cachefs.fs.listing import Listings
from cachefs.fs.lmdb import Lmdb
from cachefs.fs.lock_files import LockFiles
from cachefs.fs.metadata import Metadata
from cachefs.fs.names import Names
from cachefs.fs.node_records import NodeRecords
from cachefs.fs.nodes import Name, Tree
from cachefs.fs.open_watch import OpenWatch
from cachefs.fs.opening import Opener
from cachefs.fs.own_changes import OwnChanges
from cachefs.fs.passes import Passes
from cachefs.fs.patterns import Patterns
from cachefs.fs.pin_audit import PinAudit
from cachefs.fs.places import Places
from cachefs.fs.prefetch import Prefetcher
from cachefs.fs.repeats import Repeats
from cachefs.fs.rescans import Rescans
from cachefs.fs.revisits import Revisits
from cachefs.fs.rights import Rights
from cachefs.fs.second_tries import SecondTries
from cachefs.fs.sightings import Sightings
from cachefs.logs import chore
from cachefs.model import Spawn, Who
from cachefs.source.source import Source
from cachefs.system import syscalls

_TICK_SECONDS = 0.25
_TIDY_TICKS = 20
_FILES_A_CHECK = 64
_FEW_NODES = 4096
_UNCLAIMED_SECONDS = 20.0
_PRUNE_KEPT_SECONDS = 3600.0


class Vfs:
    """Only the edges see this. They take from it the parts that they use."""

    def __init__(
        self,
        config: Config,
        source: Source,
        records: Records,
        catalog: Catalog,
        space: Space,
        kernel: Kernel,
        spawn: Spawn,
        whole_files: WholeFiles | None = None,
    ) -> None:
        self._config, self._source, self._catalog = config, source, catalog
        self._spawn = spawn
        self._index, link = records.index, source.link
        index, roots = records.index, [bytes(config.mountpoint), *config.source_spellings]
        bypass, protect = Patterns(config.bypass, roots), Patterns(config.protect, roots)
        self.tree = tree = Tree(source.first_attrs, index, records.journal.generation)
        self.places = places = Places(tree, source, catalog, kernel, config.ttl, spawn)

        def protected_path(node: Node) -> bytes | None:
            paths = (places.path(*at) for at in tree.names(node)) if protect else ()
            return next(filter(protect.match, paths), None)

        self.file = file = FileParts(
            config, source, records, catalog, space, places, kernel, spawn, protected_path
        )
        files, lifecycle, access, changes = file.files, file.lifecycle, file.access, file.changes
        tree.on_drop, places.on_name_lost = self._dropped, lifecycle.note_name_lost
        self._journal = records.journal
        self.node_records = NodeRecords(records.journal, tree, places, lifecycle)

        self.answers = answers = Answers(link, config.ttl)
        immutable = Patterns(config.immutable, roots)
        self.lifetimes = lifetimes = Lifetimes(
            config, immutable, tree, index, source.devices, kernel, spawn
        )
        self.absences = absences = Absences(
            config, tree, places, lifetimes, answers, source.devices, bypass
        )
        tree.keeps, tree.on_name = lifetimes.keeps, absences.note_name
        lifecycle.grant_seconds = lifetimes.grant_seconds
        self._check_rounds, self._checks = Rounds(files.by_node), itertools.count()
        self._pin_audit = PinAudit(source, records, places)
        self.sightings = sightings = Sightings(
            *(tree, places, files, lifecycle, changes, catalog, self._pin_audit, index),
            *(source.devices, bypass, lifetimes),
        )
        self.metadata = metadata = Metadata(
            *(config, tree, places, sightings, answers, lifetimes, absences, files, access),
            *(changes, file.writing, source, records, bypass),
        )
        self.open_watch = OpenWatch(
            config.delegation_seconds,
            tree,
            places,
            metadata,
            lifetimes,
            file,
            index,
            source,
            kernel,
        )
        self.lock_files = LockFiles(tree, lifetimes)
        self.job_starts = JobStarts(config, tree, lifetimes, metadata, answers, index, kernel)
        self.passes = passes = Passes(tree, files, index, config.delegation_seconds)
        answers.on_void = passes.void
        if config.shared:
            index.require_passes()
        self.rights = rights = Rights(tree, places, sightings, answers, access, source)
        self.listings = listings = Listings(
            *(config, tree, places, sightings, metadata, lifetimes, absences, rights),
            *(self._pin_audit, source),
        )
        self._revisits = revisits = Revisits(config, lifetimes, absences, listings, source, spawn)
        self.rescans = Rescans(config, tree, metadata, listings, lifetimes, revisits, link, spawn)
        metadata.before_asking, metadata.after_miss = self._before_asking, revisits.after_miss
        listings.before_listing = revisits.before_listing
        batches = Batches(source, catalog, records, space, whole_files) if whole_files else None
        self.prefetcher = Prefetcher(
            tree, places, sightings, listings, files, lifecycle, batches, space, index, link, spawn
        )
        self.lmdb = Lmdb(
            *(places, sightings, metadata, rights, files, lifecycle, file.reading, file.writing),
            *(file.io, source),
        )
        self.second_tries = SecondTries(
            tree, places, sightings, files, lifecycle, access, index, source
        )
        self.opener = Opener(
            *(metadata, rights, passes, self.second_tries, self.lmdb, self.prefetcher, files),
            *(lifecycle, file.copies, changes, file.fetching, file.filling, file.pages, file.io),
            *(file.traffic, catalog, index, records.disk, link, kernel),
        )
        own = OwnChanges(tree, files, lifecycle, access, file.writing, index, source.anchors)
        self.attributes = Attributes(
            *(places, own, answers, lifetimes, rights, self.second_tries, files, access),
            *(file.io, source, kernel, spawn),
        )
        self.names = Names(
            *(tree, places, sightings, metadata, own, answers, lifetimes, rights, self.opener),
            *(self.lmdb, files, file.copies, file.closing, file.io, catalog, source),
            *(protect, bypass),
        )
        self.repeats = Repeats(
            tree, places, sightings, metadata, self.names, self.opener, self.attributes, source
        )
        self.links = Links(config, tree, places, metadata, answers, lifetimes, source)

    def make_locks(self, front: Front) -> Locks:
        """Only a mount has them."""
        file = self.file
        locks = Locks(
            *(front, self.places, self.lock_files, file.files, file.handles, file.copies),
            *(file.pages, file.reading, file.source_locks, file.refreshing, self._source.link),
            *(self._config.source_timeout, self._spawn, self._journal),
        )
        file.changes.is_locked = locks.is_locked
        return locks

    def check_invariants(self) -> None:
        """Many files take turns, so that a request's cost does not grow with their number."""
        files, handles = self.file.files.by_node, self.file.handles
        numbers = self._check_rounds.take(_FILES_A_CHECK)
        for number in numbers:
            # The kernel may have forgotten references that the front gave and has yet to report.
            if (node := files[number].node).lookups <= 0:
                self.tree.take_back(node)
        self.file.lifecycle.check_invariants(numbers)
        if next(self._checks) % (1 + len(handles) // _FILES_A_CHECK) == 0:
            assert all(handle.node in files for handle in handles), "a handle has lost its file"

    async def flush(self, handle: Handle) -> None:
        await self.lmdb.before_close(handle)
        await self.file.io.flush(handle)

    async def run(self) -> None:
        """The chores that no request asks for."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pin_audit.run)
            nursery.start_soon(self.open_watch.run)
            if self._config.protect and not self._config.read_only:
                nursery.start_soon(self._prune_kept)
            for tick in itertools.count():
                await trio.sleep(_TICK_SECONDS)
                self.file.closing.tick()
                for number, lookups in self._index.take_busy_folders():
                    if isinstance(folder := self.tree.nodes.get(number), Directory):
                        who = self.file.files.last_opener.get(number)
                        self.rescans.note_lookups(folder, who, lookups)
                if tick % 4 == 0:
                    await self._drop_unclaimed()
                if tick % _TIDY_TICKS == 0:
                    self.places.tick()
                    self._give_memory_back()

    async def finish_writes(self) -> None:
        """Before an unmount: what was written stays cached."""
        link, writing = self._source.link, self.file.writing
        for file in self.file.files.all():
            if file.was_written and not link.problem and not file.gate.changing:
                await link.unless_away(functools.partial(writing.stamp, file))
                if file.state is not State.WRITING:
                    await writing.finish(file)

    async def _before_asking(self, at: Name, who: Who) -> None:
        self.rescans.note_asking(at[0], who)
        await self._revisits.before_lookup(at, who)

    async def _drop_unclaimed(self) -> None:
        tree = self.tree
        tree.expire_touches()
        cutoff = trio.current_time() - _UNCLAIMED_SECONDS
        for folder in [folder for folder, used in tree.unclaimed.items() if used < cutoff]:
            for _ in tree.prune(folder):
                await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()

    def _give_memory_back(self) -> None:
        # A full collection also empties Python's free lists, whose strays each hold a megabyte.
        # It takes long with many nodes.
        if self.tree.compact() or len(self.tree.nodes) < _FEW_NODES:
            gc.collect()
        syscalls.release_memory()

    async def _prune_kept(self) -> None:
        while True:
            with chore("pruning kept files"):
                await self._source.prune_kept(None)
            await trio.sleep(_PRUNE_KEPT_SECONDS)

    def _dropped(self, node: Node) -> None:
        index = self._index
        if (file := index.delegation(node.id).file) and (when := index.take_use(file)):
            self._catalog.note_past_use(file, when)
        index.recall(node.id)
        self.node_records.dropped(node)
        self.places.dropped(node)
        self.file.changes.dropped(node)
        self.prefetcher.dropped(node)
        if isinstance(node, Directory):
            for part in self.lifetimes, self.absences, self.listings, self._revisits:
                part.dropped(node)
