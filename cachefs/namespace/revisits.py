"""Scanning small folders for a job that comes back after the TTL, as each start of Python does.

Such a job asks little in each of many folders, one after the other. So the first folder that it
needs is scanned, and those below it that it used last time are scanned ahead of it, in parallel.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import trio

from cachefs.config import Config
from cachefs.inodes.expiry import Expiry
from cachefs.inodes.node import Directory, Name
from cachefs.logs import chore
from cachefs.model import NEVER, Spawn, Who
from cachefs.namespace.negatives import has_whole_listing
from cachefs.namespace.scanner import BYTES_A_NAME, Scanner
from cachefs.source.source import Source

_MOST_NAMES = 2048
_LOOKUPS_A_SCAN = 3  # what a scan of a small folder costs the source
_NAMES_A_LOOKUP = 64
_A_LISTING = _MOST_NAMES  # counts as this many lookups: a job that lists needs the scan anyway
_MOST_FOLDERS_AHEAD = 512
_WORKERS = 8
_PATIENCE_SECONDS = 0.25
_SHORTEST_TTL_SECONDS = 1.0  # with less, what is scanned ahead expires before its use
_LONGEST_ROUND_SECONDS = 30.0
# Python looks for several such names in a package, and then lists it.
_PACKAGE_PROBE = b"__init__."


@dataclass(slots=True)
class _Habit:
    visited: float = NEVER
    round_began: float = NEVER
    lookups: int = 0
    earlier_lookups: int = 0  # in the last round that had any
    led: float = NEVER  # when a job last began a visit here
    tried: float = NEVER


@dataclass
class _Visit:
    who: Who
    since: float  # when the last one began
    folders_left: int = _MOST_FOLDERS_AHEAD


class Revisits:
    """Owns what each folder was last asked, and the scans that run ahead of a job."""

    def __init__(
        self, config: Config, expiry: Expiry, scanner: Scanner, source: Source, spawn: Spawn
    ) -> None:
        self._expiry, self._scanner = expiry, scanner
        self._link, self._devices, self._spawn = source.link, source.devices, spawn
        self._is_on = config.ttl >= _SHORTEST_TTL_SECONDS
        self._round = min(max(config.ttl, _SHORTEST_TTL_SECONDS) / 2, _LONGEST_ROUND_SECONDS)
        self._half_ttl = config.ttl / 2
        self._habits = WeakKeyDictionary[Directory, _Habit]()
        self._scans: dict[Directory, trio.Event] = {}
        self._ahead: dict[Directory, _Visit] = {}
        self._workers = 0

    def note_lookups(self, folder: Directory, count: int) -> None:
        habit = self._habit(folder)
        habit.visited = now = trio.current_time()
        if now - habit.round_began > self._round:
            habit.round_began, habit.earlier_lookups, habit.lookups = now, habit.lookups, 0
        habit.lookups += count

    async def before_lookup(self, at: Name, who: Who) -> None:
        """The source would have to be asked about this name."""
        await self._enter(at[0], who, at[1].startswith(_PACKAGE_PROBE))

    async def before_listing(self, folder: Directory, who: Who) -> None:
        self.note_lookups(folder, _A_LISTING)
        await self._enter(folder, who, False)

    async def after_miss(self, folder: Directory, who: Who) -> None:
        """One scan of a small immutable folder answers for all the names that it lacks."""
        if self._expiry.covers(folder) and not has_whole_listing(folder, self._expiry):
            if self._may_try(folder) and self._pays(folder, _A_LISTING):
                self._start(folder, who, None)
            await self._join(folder)

    def _habit(self, folder: Directory) -> _Habit:
        return self._habits.get(folder) or self._habits.setdefault(folder, _Habit())

    async def _enter(self, folder: Directory, who: Who, will_list: bool) -> None:
        if not self._is_on or self._expiry.is_listed(folder):
            return
        habit = self._habit(folder)
        if visit := self._ahead.pop(folder, None):
            self._start(folder, who, visit)
        elif self._may_try(folder):
            lookups = _A_LISTING if will_list else habit.earlier_lookups
            if lookups >= _LOOKUPS_A_SCAN and self._pays(folder, lookups):
                visit, habit.led = _Visit(who, habit.led), trio.current_time()
                self._start(folder, who, visit)
        await self._join(folder)

    def _may_try(self, folder: Directory) -> bool:
        is_due = trio.current_time() - self._habit(folder).tried > self._round
        return is_due and folder not in self._scans and not self._link.problem

    def _pays(self, folder: Directory, lookups: int) -> bool:
        if self._devices.lists_names_only(folder.attrs.dev):
            return False
        guess = folder.attrs.size // BYTES_A_NAME if folder.listed is None else 0
        return max(len(folder.children), guess) <= min(_MOST_NAMES, (lookups + 1) * _NAMES_A_LOOKUP)

    async def _join(self, folder: Directory) -> None:
        if (done := self._scans.get(folder)) is not None:
            with trio.move_on_after(_PATIENCE_SECONDS):
                await done.wait()

    def _start(self, folder: Directory, who: Who, visit: _Visit | None) -> None:
        if folder not in self._scans:
            self._scans[folder] = trio.Event()
            self._spawn(self._scan, folder, who, visit)

    async def _scan(self, folder: Directory, who: Who, visit: _Visit | None) -> None:
        try:
            if habit := self._habits.get(folder):
                habit.tried = trio.current_time()
                with chore("a scan"):
                    await self._scanner.scan(folder, who, insists=False)
                    if visit:
                        self._look_below(folder, visit)
        finally:
            self._scans.pop(folder).set()

    def _look_below(self, folder: Directory, visit: _Visit) -> None:
        for child in folder.children.values():
            if isinstance(child, Directory) and (habit := self._habits.get(child)):
                lookups = max(habit.lookups, habit.earlier_lookups)
                was_used = lookups and habit.visited >= visit.since
                if was_used and visit.folders_left and self._pays(child, lookups):
                    visit.folders_left -= 1
                    self._ahead[child] = visit
        for _ in range(min(len(self._ahead), _WORKERS - self._workers)):
            self._workers += 1
            self._spawn(self._work)

    async def _work(self) -> None:
        try:
            while self._ahead:
                visit = self._ahead.pop(folder := next(iter(self._ahead)))
                if self._will_last(folder):
                    self._look_below(folder, visit)
                elif self._may_try(folder):
                    self._scans[folder] = trio.Event()
                    await self._scan(folder, visit.who, visit)
        finally:
            self._workers -= 1

    def _will_last(self, folder: Directory) -> bool:
        if folder.listed is None or not self._expiry.is_listed(folder):
            return False
        is_young = trio.current_time() - folder.listed < self._half_ttl
        return is_young or self._expiry.covers(folder)
