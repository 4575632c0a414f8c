"""The group as the layers below see it: each fetch goes to its owner, or else to the source."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import trio

from cachefs.model import CHUNK, Attrs, Spawn, Who
from cachefs.peers import wire
from cachefs.peers.client import Outcome
from cachefs.peers.member import Member
from cachefs.peers.membership import Membership
from cachefs.peers.optional import attempt
from cachefs.peers.ring import route_of
from cachefs.peers.single_flight import SingleFlight
from cachefs.peers.wire import Want
from cachefs.source.chunks import Arrival
from cachefs.source.group import Need
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile

# A peer that fails this soon leaves time to ask the next.
_NEXT_PEER_SECONDS = 0.2
# A batch that comes this soon, beyond the time of a fetch, lets one more be under way. A later one
# lets one fewer: more would only lengthen a busy owner's queue, until it is set aside as slow.
_PROMPT_SECONDS = 0.3
_BATCHES_A_PEER = 3
# A question costs both ends as much as several files do, so a batch waits this long to fill.
_GATHER_SECONDS = 0.025


class _Queue:
    """Owns the small files that one user waits for from one peer."""

    def __init__(self, only_stored: bool) -> None:
        self.only_stored = only_stored
        self.wants: collections.deque[Want] = collections.deque()
        self._bytes, self._is_urgent = 0, False
        self._is_full = trio.Event()

    def add(self, want: Want) -> None:
        self.wants.append(want)
        self._bytes += want.size
        self._wake_if_full()

    def hurry(self, want: Want) -> None:
        """It goes with the next batch, which waits for no more."""
        if want in self.wants:
            self.wants.remove(want)
            self.wants.appendleft(want)
            self._is_urgent = True
            self._wake_if_full()

    async def gather(self) -> None:
        if not self._fills_a_batch():
            with trio.move_on_after(_GATHER_SECONDS):
                while not self._fills_a_batch():
                    await self._is_full.wait()

    def next_batch(self) -> list[Want]:
        batch, room = list[Want](), wire.MAX_BATCH_BYTES
        while self.wants and len(batch) < wire.MAX_WANTS and self.wants[0].size <= room:
            batch.append(self.wants.popleft())
            room -= batch[-1].size
        self._bytes -= wire.MAX_BATCH_BYTES - room
        self._is_urgent = False
        return batch

    def _wake_if_full(self) -> None:
        if self._fills_a_batch():
            self._is_full.set()
            self._is_full = trio.Event()

    def _fills_a_batch(self) -> bool:
        is_full = len(self.wants) >= wire.MAX_WANTS or self._bytes >= wire.MAX_BATCH_BYTES
        return is_full or self._is_urgent


class GroupOrigin:
    """Owns the fetches that wait for peers, and gathers them into batches."""

    def __init__(
        self, membership: Membership, flights: SingleFlight, source: Source, spawn: Spawn
    ) -> None:
        self._membership, self._flights, self._source, self._spawn = (
            membership,
            flights,
            source,
            spawn,
        )
        self._queues: dict[tuple[Member, Who, bool], _Queue] = {}
        self._senders = collections.Counter[_Queue]()
        self._windows: dict[Member, int] = collections.defaultdict(lambda: 1)
        self._served: collections.Counter[tuple[bytes, int]] = collections.Counter()
        self._awaited: dict[tuple[bytes, int], str] = {}  # chunks, and from whom

    def owns(self, path: bytes, index: int) -> bool:
        return self._membership.owner(route_of(path, index)) is self._membership.me

    def is_remote(self, path: bytes, index: int) -> bool:
        return self._holder(path, index) is not self._membership.me

    def is_awaited_from(self, name: str, want: Want) -> bool:
        """Nodes with different lists may each take the other for the owner."""
        flight = self._flights.under_way.get(want)
        return name == (flight.sender if flight else self._awaited.get((want.path, want.chunk)))

    @contextlib.contextmanager
    def serving(self, wants: Sequence[Want]) -> Iterator[None]:
        """What a peer asks of us is never passed on to another."""
        chunks = collections.Counter((want.path, want.chunk) for want in wants)
        self._served += chunks
        try:
            yield
        finally:
            self._served -= chunks

    async def fetch(
        self, reader: SourceFile, path: bytes, version: Attrs, offset: int, size: int
    ) -> bytes:
        want, flights = self._want(path, version, 0, version.size), self._flights
        if (data := await flights.join(want)) is None:
            holder = self._holder(path, 0)
            sender = None if holder is self._membership.me else holder.name
            with flights.leading([want], sender) as arrived:
                data = ((await self._from_peer(reader.who, [want])).data or [None])[0]
                arrived[want] = data = data or await reader.fetch(version, 0, version.size)
            if size < version.size:  # it has no room here, and its other parts are read next
                flights.recent[want] = data
        return data[offset : offset + size]

    async def receive(
        self, who: Who, path: bytes, version: Attrs, offset: int, size: int
    ) -> Arrival | None:
        end = offset + size
        starts = range(offset, end, CHUNK)
        run = [self._want(path, version, start, min(CHUNK, end - start)) for start in starts]
        return (await self._from_peer(who, run)).arrival

    async def read_files(
        self, who: Who, files: Sequence[tuple[bytes, Attrs]], need: Need
    ) -> list[bytes | None]:
        in_order = [self._want(path, version, 0, version.size) for path, version in files]
        wants = dict(zip(in_order, files, strict=True))
        own = [w for w in wants if w not in self._flights and not self.is_remote(w.path, 0)]
        others = [want for want in wants if want not in own]
        own = [] if need is Need.IF_STORED else own
        found: dict[Want, bytes] = {}

        async def from_peers() -> None:
            with attempt(others[0].path):  # an ordinary open reports it
                allowed = await self._source.small.may_read(who, [wants[w] for w in others])
                wanted = [want for want, may in zip(others, allowed, strict=True) if may]
                for want in wanted:
                    self._enqueue(who, want, need)
                for want, flight in [(w, self._flights.under_way.get(w)) for w in wanted]:
                    if data := await flight.result() if flight else self._flights.recent.get(want):
                        found[want] = data

        async def from_source() -> None:
            with self._flights.leading(own, None) as arrived, attempt(own[0].path):
                read = await self._source.small.read_versions(who, [wants[want] for want in own])
                arrived |= {w: data for w, data in zip(own, read, strict=True) if data}
            found.update(arrived)
            for want in own:
                self._membership.note_passed_over(who, want)

        if own and others:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(from_peers)
                await from_source()
        elif own or others:
            await (from_source() if own else from_peers())
        return [found.get(want) for want in in_order]

    def _want(self, path: bytes, version: Attrs, offset: int, size: int) -> Want:
        ino = version.ino if self._source.devices.has_real_inodes(version.dev) else 0
        return Want(path, ino, version.size, version.mtime, version.ctime, offset, size)

    def _holder(self, path: bytes, index: int) -> Member:
        if (path, index) in self._served:
            return self._membership.me
        return self._membership.holder(route_of(path, index))

    async def _from_peer(self, who: Who, run: list[Want]) -> Outcome:
        membership, chunks = self._membership, [(want.path, want.chunk) for want in run]
        membership.note_passed_over(who, run[0])
        last_start = trio.current_time() + _NEXT_PEER_SECONDS
        while self._served.keys().isdisjoint(chunks):
            if (member := membership.holder(run[0].route)) is membership.me:
                break
            self._awaited |= dict.fromkeys(chunks, member.name)
            try:
                outcome = await membership.ask(member, who, run)
            finally:
                for chunk in chunks:
                    self._awaited.pop(chunk, None)
            if outcome.data or not member.problem or trio.current_time() > last_start:
                return outcome
        return Outcome()

    def _enqueue(self, who: Who, want: Want, need: Need) -> None:
        member = self._holder(want.path, 0)
        if want in self._flights and need is Need.NOW:
            for only_stored in False, True:
                if queue := self._queues.get((member, who, only_stored)):
                    queue.hurry(want)
        if want in self._flights or member is self._membership.me:
            return
        self._membership.note_passed_over(who, want)
        self._flights.start(want, member.name)
        key = member, who, need is Need.IF_STORED
        if not (queue := self._queues.get(key)):
            queue = self._queues[key] = _Queue(only_stored=key[2])
        queue.add(want)
        if need is Need.NOW:
            queue.hurry(want)
        self._add_sender(member, who, queue)

    def _add_sender(self, member: Member, who: Who, queue: _Queue) -> None:
        if queue.wants and self._senders[queue] < self._windows[member]:
            self._senders[queue] += 1
            self._spawn(self._send, member, who, queue)

    async def _send(self, member: Member, who: Who, queue: _Queue) -> None:
        while queue.wants and self._senders[queue] <= self._windows[member]:
            await queue.gather()
            if not (batch := queue.next_batch()):
                break
            late = trio.current_time() + _PROMPT_SECONDS + self._source.link.fetch_seconds
            outcome = await self._membership.ask(member, who, batch, queue.only_stored)
            data = outcome.data or [None] * len(batch)
            for want, part in zip(batch, data, strict=True):
                self._flights.land(want, part)
            window = self._windows[member] + (1 if trio.current_time() < late else -1)
            self._windows[member] = min(max(window, 1), _BATCHES_A_PEER)
            self._add_sender(member, who, queue)
        self._senders[queue] -= 1
        if not self._senders[queue]:
            del self._queues[member, who, queue.only_stored], self._senders[queue]
