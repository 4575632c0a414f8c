"""Delegating a folder's small files before they are opened, once a job has opened a few of them.

One query tells for many whether they are stored. A stored one is delegated with its hash, which
its next open checks, and any other gets a permit to be fetched. Neither moves a byte. So a job
waits for Python only at its first opens in each folder, also after a remount.

On a far NAS an open would still wait for the server's word on the file. That is asked ahead too.
"""

import contextlib
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import trio

from cachefs.cache.disk import DiskHung
from cachefs.cache.folder_rows import FolderRows
from cachefs.file.files import Files
from cachefs.inodes.node import Directory, Name, Node
from cachefs.logs import chore
from cachefs.model import Attrs, Spawn
from cachefs.namespace.namespace import Namespace
from cachefs.transfer.small_files import SmallFiles

# Python reads most of a package's compiled modules, and at once.
BYTECODE_FOLDER = b"__pycache__"
# A job that has opened this many stored files of a folder will want the others too.
_OPENS_TO_LIST = 16
# What an open that Python had to answer pays for, which bounds a wrong guess.
_LISTED_AN_OPEN, _DELEGATED_AN_OPEN, _VOUCHED_AN_OPEN = 64, 256, 32
# A folder is gone through again if it has new names, or after this share of it came to Python.
_SHARE_TO_REPEAT = 1 / 16
_FILES_A_TURN, _FILES_A_CALL = 256, 16
_NAMES_A_TURN = 1024
_NAMES_A_CREDIT = 8  # passing over a name costs far less than asking about it
_MOST_WORKERS = 32


@dataclass(slots=True)
class _Demand:
    opens: int = 0  # since its files were last delegated
    all_opens: int = 0
    opens_to_read_on: int = 0  # if the ledger had more rows than they paid for
    known: int = 0  # the names that it had then
    is_being_delegated: bool = False
    rows: FolderRows = field(default_factory=FolderRows)  # of the files that it lacked then
    stored_opens: int = 0
    credit: int = 0
    to_vouch: list[bytes] | None = None  # the next is last

    def start_over(self) -> None:
        """A later job may need them vouched for again."""
        self.stored_opens, self.credit, self.to_vouch = 0, 0, None


class Siblings:
    """Owns how eagerly each folder's files are being opened, and the workers that follow."""

    def __init__(self, files: Files, namespace: Namespace, small: SmallFiles, spawn: Spawn) -> None:
        self._delegator, self._inodes, self._link = files.delegator, files.inodes, files.source.link
        self._scanner, self._refresher = namespace.scanner, namespace.refresher
        self._index, self._records = files.cache.index, files.cache.records
        self._small, self._devices, self._spawn = small, files.source.devices, spawn
        self._demands = WeakKeyDictionary[Directory, _Demand]()
        self._turn = trio.StrictFIFOLock()  # it is Python's work, so a second would gain nothing
        self._due: dict[Directory, _Demand] = {}
        self._workers = 0

    def note_open(self, folder: Directory, was_stored: bool) -> None:
        """Python had to answer the open of a small file, on one user's mount."""
        if not (was_stored or self._small.gives_permits):  # nothing here could have spared it
            return
        if (demand := self._demands.get(folder)) is None:
            demand = self._demands[folder] = _Demand()
        demand.opens += 1
        demand.all_opens += 1
        demand.stored_opens += was_stored
        least = max(_OPENS_TO_LIST, self._scanner.length(folder) // _LISTED_AN_OPEN)
        if was_stored and (demand.stored_opens >= least or folder.name == BYTECODE_FOLDER):
            demand.credit += _VOUCHED_AN_OPEN
            self._due[folder] = demand
            for _ in range(min(2, _MOST_WORKERS - self._workers)):
                self._workers += 1
                self._spawn(self._work)
        if self._is_worth_delegating(folder, demand):
            demand.is_being_delegated = True
            self._spawn(self._delegate_all, folder, demand)

    def note_found(self, names: list[Name]) -> None:
        """Lookups have just shown these. Where no listing does, that is how all files come."""
        has_permits = False
        for folder, name in names:
            demand, node = self._demands.get(folder), folder.children.get(name)
            if demand and demand.known and node and not self._is_delegated(node):
                key = b"" if name in demand.rows else self._inodes.paths.key(folder, name)
                is_absent = bool(key) and not self._records.paths.may_hold(key)
                self._delegate(node, name, demand.rows, is_absent)
                demand.known += 1
                has_permits |= is_absent
        if has_permits:
            self._small.allow_fetches()

    def _is_worth_delegating(self, folder: Directory, demand: _Demand) -> bool:
        """A first turn costs only the names in the table and a few rows, however many there are."""
        length, names = self._scanner.length(folder), len(folder.children)
        if demand.is_being_delegated or demand.opens < max(2, names // _DELEGATED_AN_OPEN):
            return False
        if demand.opens_to_read_on:
            return demand.all_opens >= max(demand.opens_to_read_on, length // _DELEGATED_AN_OPEN)
        has_new_names = not demand.known or names - demand.known > 2 * demand.opens
        return has_new_names or demand.opens >= max(_OPENS_TO_LIST, _SHARE_TO_REPEAT * length)

    async def _delegate_all(self, folder: Directory, demand: _Demand) -> None:
        rows, names = FolderRows(), list[bytes]()
        async with self._turn:
            with chore("a look for cached files"), contextlib.suppress(DiskHung):
                if key := self._inodes.paths.key(folder):
                    most = len(folder.children) + _DELEGATED_AN_OPEN * demand.all_opens
                    await rows.read(self._records, key, most)
                    names = list(folder.children) if key == self._inodes.paths.key(folder) else []
            for start in range(0, len(names), _FILES_A_TURN):
                for name in names[start : start + _FILES_A_TURN]:
                    if (node := folder.children.get(name)) and not self._is_delegated(node):
                        self._delegate(node, name, rows, rows.lacks(name))
                self._small.allow_fetches()
                await trio.lowlevel.checkpoint()
        demand.opens, demand.known, demand.is_being_delegated = 0, len(names), False
        demand.opens_to_read_on = 2 * demand.all_opens if rows.ends_after else 0
        demand.rows = rows if folder.listed is None else FolderRows()

    def _delegate(self, node: Node, name: bytes, rows: FolderRows, is_absent: bool) -> None:
        if (is_absent and not self._small.gives_permits) or not self._small.takes(node):
            return
        attrs = node.attrs
        if is_absent:
            if attrs.nlink == 1:  # or it may be cached under another name
                self._small.permit(node, attrs)
        elif stored := rows.take(name, node.packed, self._devices.has_real_inodes(attrs.dev)):
            self._delegate_stored(node, attrs, *stored)

    def _delegate_stored(self, node: Node, attrs: Attrs, file: int, digest: int) -> None:
        """Whoever claims a cache file notes that first, and then revokes it."""
        self._index.end_fetch_permit(node.id)
        if self._records.is_idle(file) and self._index.revoke(file):
            self._delegator.for_stored(node, file, attrs.size, digest)
            if not self._records.is_idle(file):
                self._index.recall(node.id)

    def _is_delegated(self, node: Node) -> bool:
        return bool(self._index.delegation(node.id).file)

    async def _work(self) -> None:
        try:
            while self._due and not self._link.problem:
                folder = next(iter(self._due))
                with chore("a look at a job's next files"):
                    await self._take_turn(folder, self._due.pop(folder))
                await trio.lowlevel.checkpoint()
        finally:
            self._workers -= 1

    async def _take_turn(self, folder: Directory, demand: _Demand) -> None:
        expiry = self._inodes.expiry
        vouches = not self._refresher.is_near or expiry.covers(folder)
        if demand.to_vouch is None:
            await self._list(folder, demand, vouches)
        group: list[Node] = []
        was_left = len(names := demand.to_vouch or [])
        while names and len(group) < _FILES_A_CALL and was_left - len(names) < _NAMES_A_TURN:
            node = folder.children.get(names.pop())
            if node and self._is_delegated(node) and not expiry.is_vouched(node):
                group.append(node)
        demand.credit -= max(len(group), (was_left - len(names)) // _NAMES_A_CREDIT)
        if was_left and not names:
            demand.start_over()
        elif names and demand.credit > 0:
            self._due[folder] = demand
        await self._scanner.clear_doubts(folder, group, None)

    async def _list(self, folder: Directory, demand: _Demand, vouches: bool) -> None:
        demand.to_vouch = []  # for other workers, meanwhile
        try:
            if folder.listed is None:
                await self._scanner.scan(folder, None, is_optional=True)
            if len(folder.children) - demand.known > demand.opens:
                demand.is_being_delegated = True
                await self._delegate_all(folder, demand)
            demand.to_vouch = list(folder.children)[::-1] if vouches else []
        finally:
            if not demand.to_vouch:
                demand.start_over()
