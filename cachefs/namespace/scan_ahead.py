"""One scan of a folder in place of a stat for each of its names, where that costs less.

An epoch outlasts the TTL, so a busy folder is scanned again before its names expire. A job that
comes back after the TTL, as each start of Python does, asks little in each of many small folders.
So the first of them is scanned, and ahead of the job those below it that it used last time. A
folder that jobs only list needs no scan while it is unchanged.

Lookups pay for every scan. Each buys a few names, and more the longer it waits for the source, so
the cost follows the job's opens and never the size of the tree. Elsewhere the fast path probes.
"""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import trio

from cachefs.config import Config
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name
from cachefs.logs import chore
from cachefs.model import NEVER, Spawn, Who
from cachefs.namespace.negatives import has_whole_listing
from cachefs.namespace.refresher import Refresher
from cachefs.namespace.scanner import Scanner
from cachefs.source.source import Source

_MOST_SCANS = 8  # that nobody waits for
_LONGEST_ROUND_SECONDS = 60.0

_BUSY_LOOKUPS = 8
# A probe costs the processor as much as this many names of a scan. Past a short wait a lookup buys
# one more for each such time, which is several times what a name takes.
_NAMES_A_PROBE = 4
_SHORT_WAIT_SECONDS, _WAIT_A_NAME_SECONDS = 300e-6, 30e-6
_MOST_NAMES_A_LOOKUP = 64
# A job that waits for each name makes few lookups. So once in this many rounds a scan may cost more
# calls than those, to see how many the job makes when it need not wait.
_ROUNDS_A_TRIAL = 12

_SMALL_FOLDER = 2048
_LOOKUPS_A_SCAN = 3  # what a scan of a small folder costs the source
_FADING = 4  # by this much a visit's lookups count for less with each later visit
_MOST_FOLDERS_AHEAD = 512
_PATIENCE_SECONDS = 0.25
_SHORTEST_TTL_SECONDS = 1.0  # with less, what is scanned ahead expires before its use
# Python looks for several such names in a package, and then lists it.
_PACKAGE_PROBE = b"__init__."


@dataclass(slots=True)
class _Usage:
    """What jobs ask of one folder, and what its scans cost."""

    unscanned_lookups: int = 0  # that a scan would have saved, `since` then
    since: float = NEVER
    lookups: int = 0  # in the visit that `began` then
    began: float = NEVER
    # In the visit before, if this one followed on it. A job may leave at any point of a visit.
    run_up: int = 0
    earlier_lookups: int = 0  # what `expected_lookups` was when this visit began
    listed_earlier: bool = False
    last_listing: float = NEVER
    # Jobs use the entries that they list. It stays set: after a scan the kernel answers for those.
    wants_attrs: bool = False
    visited: float = NEVER
    led: float = NEVER  # when a job last came back to this folder first
    scanned: float = NEVER
    tried: float = NEVER  # when it last had a scan that its lookups had not paid for in calls
    is_kept_fresh: bool = False  # the scan that is running is such a one
    scan_seconds: float = 0.0
    running: trio.Event | None = None

    @property
    def lists(self) -> bool:
        """Whether the job has listed it in this visit."""
        return self.last_listing >= self.began > NEVER

    @property
    def expected_lookups(self) -> int:
        """That a scan would save in the next visit."""
        return max(self.run_up + self.lookups, self.earlier_lookups // _FADING)


@dataclass
class _Return:
    """Of a job to a tree."""

    who: Who
    since: float  # when it last came
    folders_left: int = _MOST_FOLDERS_AHEAD


class ScanAhead:
    """Owns each folder's usage, and decides from it when a scan pays."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        scanner: Scanner,
        refresher: Refresher,
        source: Source,
        spawn: Spawn,
    ) -> None:
        self._table, self._expiry, self._shared = inodes.table, inodes.expiry, config.shared
        self._scanner, self._refresher, self._source = scanner, refresher, source
        self._paths, self._spawn, self._ttl = inodes.paths, spawn, config.ttl
        self._round = min(config.ttl, _LONGEST_ROUND_SECONDS)
        self._visit_seconds = max(self._round, _SHORTEST_TTL_SECONDS) / 2
        self._usages = WeakKeyDictionary[Directory, _Usage]()
        self._turns = trio.CapacityLimiter(_MOST_SCANS)
        self._ahead: dict[Directory, _Return] = {}
        self._workers = 0

    def note_lookups(self, folder: Directory, who: Who, count: int = 1) -> None:
        usage = self._note_visit(folder)
        usage.lookups += count
        if count:
            self._note_entry_used(usage)
        if self._shared or not self._expiry.covers(folder):
            self._keep_fresh(folder, who, count)
        if self._awaits_return(folder, usage):
            folder.end_probes_by(self._end_of_visit(folder, usage))

    async def before_asking(self, at: Name, who: Who) -> None:
        """The source would have to be asked about this name."""
        folder, name = at
        # In an immutable folder only these lookups count.
        if self._expiry.covers(folder) and not (self._shared or self._expiry.is_listed(folder)):
            self._keep_fresh(folder, who, 1)
        await self._come_back(folder, who, name.startswith(_PACKAGE_PROBE))

    def after_asking(self, folder: Directory) -> None:
        """The source has just been reached through this folder, so workers may go there too."""
        devices, number, usage = self._source.devices, folder.attrs.dev, self._usage(folder)
        device = devices.in_kernel(number)
        if device is None or devices.is_automounter(number) or self._expiry.covers(folder):
            return
        if self._paths.is_doubted(folder):  # an open by its old path must be sent back
            return
        until = (
            self._end_of_visit(folder, usage) if self._awaits_return(folder, usage) else math.inf
        )
        client = devices.cache_seconds(number), devices.checks_rights_on_client(number)
        folder.allow_probes(trio.current_time(), until, device, *client)

    async def before_listing(self, folder: Directory, who: Who) -> None:
        usage = self._note_visit(folder)
        usage.last_listing = trio.current_time()
        usage.wants_attrs |= usage.lookups > 0
        folder.end_probes_by(self._end_of_visit(folder, usage))
        await self._come_back(folder, who, False)

    def names_suffice(self, folder: Directory) -> bool:
        """Whether a listing past the TTL can do without a scan, if the folder is unchanged."""
        is_known = self._scanner.listed_version(folder) == folder.attrs.version
        return is_known and not self._usage(folder).wants_attrs

    async def after_miss(self, folder: Directory, who: Who) -> None:
        """One scan of a small immutable folder answers for all the names that it lacks."""
        if self._expiry.covers(folder) and not has_whole_listing(folder, self._expiry):
            if self._may_try(folder) and self._is_small(folder):
                self._start(folder, who, None)
            await self._join(folder)

    def _usage(self, folder: Directory) -> _Usage:
        return self._usages.get(folder) or self._usages.setdefault(folder, _Usage())

    def _note_visit(self, folder: Directory) -> _Usage:
        usage = self._usage(folder)
        usage.visited = now = trio.current_time()
        if (visits := (now - usage.began) / self._visit_seconds) > 1:
            usage.earlier_lookups, usage.listed_earlier = usage.expected_lookups, usage.lists
            usage.run_up = usage.lookups if visits < 2 else 0
            usage.began, usage.lookups = now, 0
            if folder.parent and (above := self._usages.get(folder.parent)):
                self._note_entry_used(above)  # this folder is one of its entries
        return usage

    def _note_entry_used(self, usage: _Usage) -> None:
        usage.wants_attrs |= trio.current_time() - usage.last_listing < self._round

    def _is_paid(self, folder: Directory, lookups: int, is_trial: bool = False) -> bool:
        """Whether so many lookups are worth a scan's time, and unless it `is_trial` its calls."""
        wait = max(0, self._refresher.stat_seconds - _SHORT_WAIT_SECONDS)
        names = min(_NAMES_A_PROBE + wait / _WAIT_A_NAME_SECONDS, _MOST_NAMES_A_LOOKUP)
        if self._expiry.covers(folder) and not self._shared:  # that scan lasts
            names = _MOST_NAMES_A_LOOKUP
        if lookups * names < max(1, len(folder.children)):
            return False
        if self._scanner.costs_a_call_a_name(folder):
            return False
        if not is_trial:
            names = min(names, self._scanner.names_a_call(folder))
        return lookups * names >= self._scanner.length(folder)

    # A busy folder

    def _keep_fresh(self, folder: Directory, who: Who, lookups: int) -> None:
        usage, now = self._usage(folder), trio.current_time()
        self._table.unclaimed.note_lookup(folder)
        if now - usage.since > self._round:
            usage.unscanned_lookups, usage.since = 0, now
        usage.unscanned_lookups += lookups
        if usage.unscanned_lookups < _BUSY_LOOKUPS or usage.running is not None:
            return
        # Starting early keeps the names fresh throughout.
        due = self._round - min(usage.scan_seconds + 0.1 * self._round, 0.5 * self._round)
        listed = NEVER if folder.listed is None or self._shared else folder.listed
        if now - usage.scanned < due or now - listed < due + (self._ttl - self._round):
            return
        if not self._is_paid(folder, usage.unscanned_lookups):
            if now - usage.tried < _ROUNDS_A_TRIAL * self._round:
                return
            if not self._is_paid(folder, usage.unscanned_lookups, is_trial=True):
                return
            usage.tried = now
        usage.running, usage.is_kept_fresh = trio.Event(), True
        self._spawn(self._scan, folder, who, None)

    # A job that comes back

    async def _come_back(self, folder: Directory, who: Who, will_list: bool) -> None:
        if self._ttl < _SHORTEST_TTL_SECONDS or self._expiry.is_listed(folder):
            return
        usage = self._usage(folder)
        if visit := self._ahead.pop(folder, None):
            self._start(folder, who, visit)
        elif self._may_try(folder):
            lookups = usage.earlier_lookups
            will_list |= usage.listed_earlier and not self.names_suffice(folder)
            if (will_list or lookups >= _LOOKUPS_A_SCAN) and self._is_worth(
                folder, lookups, will_list
            ):
                visit, usage.led = _Return(who, usage.led), trio.current_time()
                self._start(folder, who, visit)
        await self._join(folder)

    def _may_try(self, folder: Directory) -> bool:
        usage = self._usage(folder)
        is_due = trio.current_time() - usage.scanned > self._visit_seconds
        return is_due and usage.running is None and not self._source.link.problem

    def _is_small(self, folder: Directory) -> bool:
        """Enough for a job to wait for its scan."""
        is_cheap = not self._source.devices.lists_names_only(folder.attrs.dev)
        return is_cheap and self._scanner.length(folder) <= _SMALL_FOLDER

    def _is_worth(self, folder: Directory, lookups: int, will_list: bool) -> bool:
        """A wait for its scan, rather than so many lookups."""
        return (will_list or self._is_paid(folder, lookups + 1)) and self._is_small(folder)

    def _awaits_return(self, folder: Directory, usage: _Usage) -> bool:
        """Whether the job's next visit would start with a scan, for which Python must see it."""
        lookups = usage.expected_lookups
        if self._ttl < _SHORTEST_TTL_SECONDS or not (usage.lists or lookups >= _LOOKUPS_A_SCAN):
            return False
        return self._is_worth(folder, lookups, usage.lists)

    def _end_of_visit(self, folder: Directory, usage: _Usage) -> float:
        return max(usage.began + self._visit_seconds, (folder.listed or NEVER) + self._ttl)

    def _serves_a_listing(self, folder: Directory) -> bool:
        """Whether a scan now would spare its listing one, which takes stamps to compare."""
        is_reusable = self._source.devices.stamps_folders(folder.attrs.dev)
        return (is_reusable or self._expiry.covers(folder)) and not self.names_suffice(folder)

    def _look_below(self, folder: Directory, visit: _Return) -> None:
        for child in folder.children.values():
            if isinstance(child, Directory) and (usage := self._usages.get(child)):
                lookups = max(usage.expected_lookups, usage.earlier_lookups)
                lists = (usage.lists or usage.listed_earlier) and self._serves_a_listing(child)
                was_used = (lookups or lists) and usage.visited >= visit.since
                if was_used and visit.folders_left and self._is_worth(child, lookups, lists):
                    visit.folders_left -= 1
                    self._ahead[child] = visit
                    child.end_probes_by(trio.current_time())
        for _ in range(min(len(self._ahead), _MOST_SCANS - self._workers)):
            self._workers += 1
            self._spawn(self._work_ahead)

    async def _work_ahead(self) -> None:
        try:
            while self._ahead:
                visit = self._ahead.pop(folder := next(iter(self._ahead)))
                if self._will_last(folder):
                    self._look_below(folder, visit)
                elif self._may_try(folder):
                    await self._start(folder, visit.who, visit).wait()
        finally:
            self._workers -= 1

    def _will_last(self, folder: Directory) -> bool:
        if folder.listed is None or not self._expiry.is_listed(folder):
            return False
        return trio.current_time() - folder.listed < self._ttl / 2 or self._expiry.covers(folder)

    # The scans

    def _start(self, folder: Directory, who: Who, visit: _Return | None) -> trio.Event:
        """One that a job may wait for."""
        if (usage := self._usage(folder)).running is None:
            usage.running, usage.is_kept_fresh = trio.Event(), False
            self._spawn(self._scan, folder, who, visit)
        return usage.running

    async def _join(self, folder: Directory) -> None:
        usage = self._usage(folder)
        if usage.running is not None and not usage.is_kept_fresh:
            with trio.move_on_after(_PATIENCE_SECONDS):
                await usage.running.wait()

    async def _scan(self, folder: Directory, who: Who, visit: _Return | None) -> None:
        usage = self._usage(folder)
        try:
            with chore("a scan"):
                if usage.is_kept_fresh:
                    async with self._turns:
                        await self._time_scan(folder, usage, who)
                else:
                    await self._time_scan(folder, usage, who)
                if visit:
                    self._look_below(folder, visit)
        finally:
            done, usage.running = usage.running, None
            assert done is not None
            done.set()

    async def _time_scan(self, folder: Directory, usage: _Usage, who: Who) -> None:
        usage.unscanned_lookups = 0
        usage.since = usage.scanned = trio.current_time()
        if self._source.link.problem:
            return
        is_optional = not (usage.lists or usage.listed_earlier or self._expiry.covers(folder))
        scan = await self._scanner.scan(folder, who, usage.is_kept_fresh, is_optional)
        if scan.done:
            usage.scan_seconds = trio.current_time() - usage.scanned
            if usage.is_kept_fresh:
                folder.note_busy_until(usage.scanned + self._round)
        self.after_asking(folder)
