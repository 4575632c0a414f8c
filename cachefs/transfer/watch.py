"""Hearing of the reads that the fast path answers for files that are not wholly cached."""

import math
from collections.abc import Callable

import trio

from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import State
from cachefs.native import runs
from cachefs.source.link import Link
from cachefs.transfer.traffic import Traffic

_LOOK_SECONDS = 0.1
# Then a miss comes to Python again, which may find room for it by now.
_PERMIT_SECONDS = 0.25

OnReads = Callable[[list[tuple[int, int]], int], None]


class Watches:
    """Owns the task that listens for all of them. It sleeps while nothing is read."""

    def __init__(self, is_on: bool) -> None:
        self.is_on, self._is_listening = is_on, False
        self._by_node: dict[int, Watch] = {}

    def add(self, node: int, size: int, watch: "Watch") -> None:
        if not self._is_listening:
            trio.lowlevel.spawn_system_task(self._listen, runs.open_watches())
            self._is_listening = True
        runs.begin_watch(node, size)
        self._by_node[node] = watch

    def remove(self, node: int) -> None:
        runs.end_watch(node)
        del self._by_node[node]

    async def _listen(self, bell: int) -> None:
        while True:
            for node in (nodes := runs.take_stirred()):
                if watch := self._by_node.get(node):
                    watch.collect()
            with trio.move_on_after(_LOOK_SECONDS if nodes else math.inf):
                await trio.lowlevel.wait_readable(bell)


class Watch:
    """Owns whether the fast path may answer one file's READs from its runs, or from the source."""

    def __init__(
        self, file: OpenFile, watches: Watches, link: Link, traffic: Traffic, on_reads: OnReads
    ) -> None:
        self._file, self._watches, self._link, self._traffic = file, watches, link, traffic
        self._on_reads = on_reads
        self._node, self._terms = 0, self._terms_now()
        self._permits = 0

    def begin(self) -> None:
        """Unless each read must come to Python."""
        self.note_change()
        if not self._node and self._watches.is_on and (terms := self._terms_now()):
            self._node, self._terms = self._file.node.id, terms
            self._watches.add(self._node, self._file.attrs.size, self)

    def end(self) -> None:
        if node := self._node:
            self._node = 0
            self._watches.remove(node)

    def note_change(self) -> None:
        if self._node and self._terms != self._terms_now():
            self.end()
        elif not self._file.handles.count:
            self.revoke()  # its descriptor would keep the file open on the source

    def collect(self) -> None:
        if not self._node:
            return
        reads = runs.take_reads(self._node)
        self._link.busy.add(reads.fetch_seconds)
        self._traffic.count_roomless_reads(reads.uncached)
        if reads.has_waited:
            self._traffic.note_wait()
        if reads.size:
            self._file.comparer.note_read()
            self._on_reads(reads.spans, reads.size)

    def ring_at(self, size: int) -> None:
        """Collect as soon as this much more was read."""
        if self._node:
            runs.ring_at(self._node, size)

    def permit(self) -> None:
        """For a while, the fast path fetches just what a READ asks for, if no run has that."""
        file, node = self._file, self._node
        if node and file.handles.count and (reader := file.source.reader):
            self._permits += reader.permit(node, _PERMIT_SECONDS, file.attrs)

    def revoke(self) -> None:
        if self._permits and self._node:
            runs.revoke_permit(self._node)
        self._permits = 0

    def _terms_now(self) -> tuple[object, ...] | None:
        """What must stay as it is for a run's bytes to be right, or None if that is not enough."""
        file = self._file
        if file.state is not State.STABLE or file.pages.are_watched or file.writes.delegation:
            return None
        if (entry := file.copy.entry) and entry.is_unconfirmed:
            return None
        return file.node.id, file.attrs.stamps, file.copy.epoch, file.check.mixtures
