"""The cached files as the event loop sees them: entries in memory, and the room that all take."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import trio

from cachefs import logs
from cachefs.cache import eviction
from cachefs.cache.arrivals import Arrivals
from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import ABSENT, READY, RESERVED, STORED, WRITTEN, Entry
from cachefs.cache.ids import Ids
from cachefs.cache.ledger import PINNED, Row, Use
from cachefs.cache.records import NO_HISTORY, Records
from cachefs.cache.rounds import Rounds
from cachefs.errors import CACHE_DISK_FAULTS, cause, tolerate
from cachefs.model import CHUNK, Attrs

# Past this, changes that only save room or a fetch are skipped. A row is checked before its use.
_MAX_BACKLOG = 100_000
_ROWS_A_SAVE = 64


class Idler(Protocol):
    """A file that keeps its entry in memory only in case it is opened again."""

    def close_entry_if_idle(self) -> None: ...


class Catalog:
    """Owns the entries that are in memory, and passes their changes on to the database."""

    def __init__(self, records: Records, clock: Callable[[], float] = time.time) -> None:
        self._records, self.clock, self.pins = records, clock, records.pins
        self.active: dict[int, Entry] = {}
        self._active_rounds = Rounds(self.active)
        self._is_closing = False
        self._filling: set[Entry] = set()  # those that had reserved chunks at their last charge
        self._aside = 0  # of all entries
        self._idlers: dict[Idler, None] = {}
        self.failure: str | None = None
        self.trouble = logs.Spell(bytes(records.store.cache_dir))
        self._busy_paths: dict[bytes, trio.Event] = {}
        self.arrivals = Arrivals()
        self.ids = Ids(records.store, records.ledger.last_id())

    @property
    def next_id(self) -> int:
        """Every file so far has a lower one."""
        return self.ids.end

    @property
    def charged(self) -> int:
        return self._records.charged

    @property
    def problem(self) -> str | None:
        """Why nothing can be stored now."""
        if self._records.disk.hangs:
            return cause(DiskHung())
        return self.failure or self._records.ledger.failure

    async def load(
        self, paths: list[bytes], attrs: Attrs, granted: int = 0
    ) -> tuple[Entry | None, Use]:
        """A version's entry, or else what is remembered of its path. Raises `DiskHung`."""
        records = self._records
        found: list[tuple[Entry | None, Use]] = []

        def claim() -> list[Entry | None]:
            entry = records.claim(paths, attrs, granted)
            found.append((entry, NO_HISTORY if entry or not paths else records.history(paths[0])))
            return [entry]

        await self.arrivals.wait_for(granted, is_needed=True)
        while paths and (busy := self._busy_paths.get(paths[0])) is not None:
            await busy.wait()
        await records.call_to_claim(claim)
        if entry := found[0][0]:
            self.adopt(entry)
        return found[0]

    def adopt(self, entry: Entry) -> None:
        """Take an entry that was just claimed."""
        self.active[entry.id] = entry
        self.recharge(entry)

    async def verify(self, entry: Entry, index: int) -> None:
        """Hash a stored chunk, which makes it ready, or shows that it must be fetched again."""
        records, digest = self._records, None
        span = entry.id, index * CHUNK, entry.length(index)
        with tolerate(CACHE_DISK_FAULTS):
            try:
                digest = await records.disk.run(lambda: records.store.hash(*span))
            except DiskHung:
                return
        if entry.gone or entry.states[index] != STORED:
            return
        if digest == entry.hashes[index]:
            entry.set(index, READY, entry.hashes[index])
        else:
            logs.fault(entry.path, "its cached copy was damaged; fetching it again")
            entry.set(index, RESERVED)

    async def find_tampering(self, entry: Entry) -> OSError | None:
        """Why its cache file cannot be trusted any more, if so."""
        try:
            await self._records.disk.run(lambda: self._records.store.check_seal(entry.id))
        except DiskHung:
            return None
        except OSError as error:
            if error.errno not in CACHE_DISK_FAULTS:
                raise
            return error
        return None

    @contextlib.contextmanager
    def reserving(self, paths: list[bytes]) -> Iterator[None]:
        """A load of one of these paths waits, rather than find its file claimed."""
        done = trio.Event()
        ours = [path for path in paths if self._busy_paths.setdefault(path, done) is done]
        try:
            yield
        finally:
            for path in ours:
                self._busy_paths.pop(path, None)
            done.set()

    def create(
        self, path: bytes, attrs: Attrs, history: Use = NO_HISTORY, written: bool = False
    ) -> Entry:
        """An empty entry, with no file yet."""
        (file,) = self.ids.take(1, attrs.size)
        entry = self.draft(file, path, attrs, eviction.WRITTEN if written else eviction.NEW)
        if not written:
            self.recall_uses(entry, history)
        self.enrol(entry)
        return entry

    def draft(self, file: int, path: bytes, attrs: Attrs, priority: int = eviction.NEW) -> Entry:
        """An entry that may ask for room. If it gets any, it must be enrolled at once."""
        entry = Entry(file, path, attrs, PINNED if self.pins.covering(path) else priority)
        entry.last_use = self.clock()
        return entry

    def recall_uses(self, entry: Entry, history: Use) -> None:
        priority, entry.third_last_use, entry.prior_use = history
        # A file that was only displaced comes back with the priority it had.
        if priority > eviction.NEW:
            entry.priority = max(entry.priority, eviction.PROVEN)

    def enrol(self, entry: Entry) -> None:
        self.active[entry.id] = entry
        self._records.add_claim(entry)

    def note_path(self, entry: Entry, path: bytes) -> None:
        """For an entry that has no holder."""
        entry.path = path

    def note_use(self, entry: Entry, is_first_open: bool) -> None:
        """Only of a file that lacks chunks do we see every open, and so know the first of a use."""
        is_new = is_first_open and entry.count(ABSENT) > 0
        use = entry.priority, entry.prior_use, entry.last_use
        entry.priority, prior_use, entry.last_use = eviction.after_use(*use, self.clock(), is_new)
        if prior_use != entry.prior_use:
            entry.third_last_use, entry.prior_use = entry.prior_use, prior_use
        entry.unsaved = True

    def note_close(self, entry: Entry) -> None:
        entry.last_use, entry.unsaved = self.clock(), True

    def resume_use(self, entry: Entry, history: Use) -> None:
        """Its file has stayed in use since the entry was last in memory."""
        entry.third_last_use = history[1]

    def note_emptied(self, entry: Entry) -> None:
        if entry.priority <= eviction.PROVEN:
            entry.priority = eviction.WRITTEN

    def note_wanted(self, entry: Entry, since: float, whole: bool) -> None:
        """For `warm`: it may replace whatever has not been used since then."""
        entry.third_last_use, entry.is_wanted_whole = since, whole
        if whole or entry.priority != eviction.REPLICA:
            entry.priority = max(entry.priority, eviction.PROVEN)

    def note_nameless(self, file: int) -> None:
        if entry := self.active.get(file):
            entry.notify()

    def add_idler(self, idler: Idler) -> None:
        self._idlers[idler] = None

    def remove_idler(self, idler: Idler) -> None:
        self._idlers.pop(idler, None)

    def close_idle_entries(self) -> None:
        """So that they can be evicted."""
        for idler in self._idlers:
            idler.close_entry_if_idle()

    def set_aside(self, entry: Entry, size: int) -> None:
        """Charge it room that no chunk has yet. A negative size gives that back."""
        self._aside += size
        entry.slack = max(0, entry.slack + size)
        self.recharge(entry)

    def note_past_use(self, file: int, when: float) -> None:
        self._hint(self._records.note_uses, {file: when})

    def recharge(self, entry: Entry) -> None:
        """Count the room that an entry's chunks take now."""
        if not entry.gone:
            self._records.charge(entry.recharge())
            if entry.count(RESERVED):
                self._filling.add(entry)

    def unwritten(self, among: Callable[[int], bool] = lambda file: True) -> int:
        """About how much of these files' reserved room the disk does not show as used yet."""
        self._filling = {entry for entry in self._filling if entry.count(RESERVED)}
        entries = (entry for entry in self._filling if among(entry.id))
        return sum(min(each.count(RESERVED) * CHUNK, each.charge) for each in entries) + self._aside

    def save(self, *entries: Entry) -> None:
        rows = [row for entry in entries if entry.unsaved and (row := self._new_row(entry))]
        for start in range(0, len(rows), _ROWS_A_SAVE):
            some = rows[start : start + _ROWS_A_SAVE]
            self._records.post(functools.partial(self._records.save, *some))

    def save_active(self, most: int | None = None) -> None:
        """Bring the ledger up to date with the files in use, or with `most` of them in turn."""
        if not self._records.disk.hangs:
            files = self._active_rounds.take(most or len(self.active))
            entries = (self.active[file] for file in files)
            self.save(*(entry for entry in entries if not most or entry.is_worth_a_row))

    def begin_writing(self, entry: Entry) -> bool:
        """Returns whether it had a row, whose deletion is not committed yet."""
        entry.being_written = True
        return self._delete_row(entry)

    async def unsave(self, entry: Entry) -> None:
        """Take an entry out of the ledger for good, before a write makes its row untrue."""
        if self.begin_writing(entry):
            with contextlib.suppress(DiskHung):
                await self._records.call(self._records.ledger.commit)

    def close(self, *entries: Entry) -> None:
        """Entries leave memory, and stay in the ledger if they are worth it."""
        records, rows = self._records, []
        for entry in (entry for entry in entries if not entry.gone):
            if row := self._new_row(entry):
                self._deactivate(entry)
                rows.append((row, entry.slack if entry.slack or entry.count(RESERVED) else None))
            else:
                if entry.path and not (entry.is_outdated or entry.is_unconfirmed):
                    brief = _brief(entry)
                    records.post(functools.partial(records.remember, brief, entry.priority))
                self.remove(entry)
        if rows:
            records.post(functools.partial(self._release, rows))

    def remember(self, drafts: list[Entry]) -> None:
        """They were used, and found no room."""
        self._hint(self._records.remember_all, list(map(_brief, drafts)))

    def close_nameless(self, entry: Entry) -> None:
        """It gets no row, and its file stays for as long as the fast path has handles on it."""
        self._deactivate(entry)
        self._records.post(functools.partial(self._records.drop, entry.to_row(self._records.run)))

    def mark_outdated(self, entry: Entry) -> None:
        """No later open may find this entry. Those who use it now go on."""
        entry.is_outdated = True
        self._delete_row(entry)

    def mark_unconfirmed(self, entry: Entry) -> None:
        entry.doubt_all()
        self._delete_row(entry)

    def mark_provisional(self, entry: Entry) -> None:
        entry.is_provisional = True
        self._delete_row(entry)

    def remove(self, entry: Entry) -> None:
        if not entry.gone:
            self._deactivate(entry)
            self._records.post(functools.partial(self._records.drop, _brief(entry)))
            entry.notify()

    def discard_path(self, path: bytes, unless: Attrs | None = None) -> None:
        """Drop what is cached under a path, as soon as nobody uses it."""
        if path:
            self._hint(self._records.discard_path, path, unless)

    def note_name_lost(self, path: bytes, unless: Attrs | None = None) -> None:
        """The same, except for a mapped file, which must follow on if it turns up elsewhere."""
        if path:
            self._hint(self._records.discard_unmapped, path, unless)

    def discard_file(self, file: int) -> None:
        self._records.index.withdraw(file)
        self._records.post(functools.partial(self._records.discard_file, file))

    def move(self, old: bytes, new: bytes, below: int | None = None) -> None:
        """Follow a rename of a file or a folder. `below` is what `next_id` was at that time."""
        if old and new and old != new and self._records.backlog < _MAX_BACKLOG:
            self._post_move(old, new, below)

    def move_to_link(self, old: bytes, other: bytes) -> None:
        """A file has lost one of its names. Its row may be under either."""

        def move() -> None:
            if self._records.ledger.by_path(old):
                self._records.move(old, other)

        if other:
            self._records.paths.add(other)
            self._hint(move)

    def exchange(self, one: bytes, other: bytes) -> None:
        aside = one + b"\0"
        for old, new in ((one, aside), (other, one), (aside, other)) if one and other else ():
            self._post_move(old, new)

    async def change_pins(
        self, top: bytes, add: Iterable[bytes] = (), remove: Iterable[bytes] = ()
    ) -> None:
        def replace() -> None:
            self.pins.replace(self.pins.paths.union(add).difference(remove))
            self._records.apply_pins(top)
            self._records.ledger.commit()

        await self._records.call(replace)
        for entry in self.active.values():
            self._rank_by_pins(entry)
            entry.unsaved = True

    def report(self, error: OSError) -> None:
        """The cache disk failed. Nothing more is stored until upkeep finds it well."""
        if not (isinstance(error, DiskHung) or self._is_closing):
            self.failure = f"the cache disk failed: {cause(error)}"
            self.trouble.note(self.failure)

    def note_closing(self) -> None:
        """Calls that are under way may find the folder closed, which is no failure."""
        self._is_closing = True

    def note_failure(self, reason: str | None) -> None:
        """What upkeep has found. None means that the disk is well again."""
        self.failure = reason

    def _hint(self, change: Callable[..., object], *args: object) -> None:
        if self._records.backlog < _MAX_BACKLOG:
            self._records.post(functools.partial(change, *args))

    def _post_move(self, old: bytes, new: bytes, below: int | None = None) -> None:
        records = self._records
        records.paths.expect_move()
        records.post(functools.partial(records.move, old, new, below))
        records.post(functools.partial(records.paths.note_move, new))

    def _new_row(self, entry: Entry) -> Row | None:
        """None unless a later open may use the entry as it is now."""
        in_doubt = entry.is_outdated or entry.is_unconfirmed or entry.being_written
        if entry.gone or in_doubt or entry.is_provisional:
            return None
        if not entry.exists or entry.count(WRITTEN):
            return None
        if entry.holder:
            entry.path = entry.holder.key()
        if not entry.path:
            return None
        self._rank_by_pins(entry)
        self._records.paths.add(entry.path)
        entry.row, entry.unsaved = entry.to_row(self._records.run), False
        return entry.row

    def _rank_by_pins(self, entry: Entry) -> None:
        pinned = self.pins.covering(entry.path)
        entry.priority = PINNED if pinned else min(entry.priority, eviction.PROVEN)

    def _delete_row(self, entry: Entry) -> bool:
        had_row, entry.row, entry.unsaved = entry.row is not None, None, True
        if had_row:
            self._records.loans.note_deleted(entry.id)  # at once, for `is_mirrored`
            self._records.post(functools.partial(self._records.ledger.delete, entry.id))
        return had_row

    def _deactivate(self, entry: Entry) -> None:
        entry.gone = True
        self.active.pop(entry.id, None)  # a draft is not there
        self._filling.discard(entry)

    def _release(self, rows: list[tuple[Row, int | None]]) -> None:
        """Blocks. A row with a slack has a charge that is only an estimate."""
        records, measured = self._records, []
        for row, slack in rows:
            if slack is not None:
                with tolerate(CACHE_DISK_FAULTS):
                    allocated = records.store.stat(row.id).st_blocks * 512
                    charge = max(row.charge - slack, allocated)
                    records.refund(row.charge - charge)
                    row = row._replace(charge=charge)
            measured.append(row)
        records.save(*measured)
        for row in measured:
            records.release(row.id, None)


def _brief(entry: Entry) -> Row:
    use = entry.priority, entry.prior_use, entry.last_use
    return Row(entry.id, entry.path, entry.charge, entry.held(), entry.attrs.size, *use)
