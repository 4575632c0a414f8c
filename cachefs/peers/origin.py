"""The group as the layers below see it: each fetch goes to its owner, or else to the source."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import trio

from cachefs.model import CHUNK, Attrs, Spawn, Who
from cachefs.native import small_files
from cachefs.peers.batches import Batches
from cachefs.peers.client import Outcome
from cachefs.peers.member import Member
from cachefs.peers.membership import Membership
from cachefs.peers.optional import attempt
from cachefs.peers.ring import route_of
from cachefs.peers.single_flight import SingleFlight
from cachefs.peers.wire import Want
from cachefs.source.chunks import Arrival
from cachefs.source.group import Need, SmallFile
from cachefs.source.source import Source
from cachefs.source.source_file import SourceFile

# A peer that fails this soon leaves time to ask the next.
_NEXT_PEER_SECONDS = 0.2


class GroupOrigin:
    """Owns which fetches wait for a peer, and which are made for one."""

    def __init__(
        self, membership: Membership, flights: SingleFlight, source: Source, spawn: Spawn
    ) -> None:
        self._membership, self._flights, self._source = membership, flights, source
        self._batches = Batches(membership, flights, source.link, spawn)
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
                body = ((await self._from_peer(reader.who, [want])).data or [None])[0]
                data = small_files.bytes_of(body) if body else None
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

    async def fill(self, who: Who, files: Sequence[SmallFile], need: Need) -> None:
        own, others = dict[Want, SmallFile](), dict[Want, SmallFile]()
        for file in files:
            want = self._want(file.path, file.version, 0, file.version.size)
            if not self._is_in_flight(who, want, file, need):
                is_own = want not in self._flights and not self.is_remote(want.path, 0)
                (own if is_own else others)[want] = file
        try:
            if own and others and need is not Need.IF_STORED:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._fill_from_peers, who, others, need)
                    await self._fill_from_source(who, own)
            elif others:
                await self._fill_from_peers(who, others, need)
            elif own and need is not Need.IF_STORED:
                await self._fill_from_source(who, own)
        finally:
            for want, file in (own | others).items():
                if not self._is_in_flight(who, want, file, Need.SOON):
                    small_files.fill(file.body, None)

    def _is_in_flight(self, who: Who, want: Want, file: SmallFile, need: Need) -> bool:
        """Whether an earlier call has asked a peer for this body. If need be, it is hurried."""
        flight = self._flights.under_way.get(want)
        if flight is None or flight.body is not file.body:
            return False
        if need is Need.NOW:
            self._batches.hurry(self._holder(want.path, 0), who, want)
        return True

    async def _fill_from_source(self, who: Who, files: dict[Want, SmallFile]) -> None:
        """Peers may be asking for these too."""
        with self._flights.leading(files, None) as arrived, attempt(next(iter(files)).path):
            read = await self._source.small.read_versions(
                who, [file[:2] for file in files.values()]
            )
            arrived |= {want: data for want, data in zip(files, read, strict=True) if data}
        for want, file in files.items():
            small_files.fill(file.body, arrived.get(want))
            self._membership.note_passed_over(who, want)

    async def _fill_from_peers(self, who: Who, files: dict[Want, SmallFile], need: Need) -> None:
        shared = []
        with attempt(next(iter(files)).path):  # an ordinary open reports it
            allowed = await self._source.small.may_read(who, [file[:2] for file in files.values()])
            for want, file in itertools.compress(files.items(), allowed):
                is_awaited = small_files.state_of(file.body) == small_files.WAITING
                if not is_awaited or self._is_in_flight(who, want, file, need):
                    continue
                if want in self._flights:
                    shared.append((want, file.body))
                elif (member := self._holder(want.path, 0)) is not self._membership.me:
                    self._membership.note_passed_over(who, want)
                    self._batches.start(member, who, want, file.body, need)
        for want, body in shared:
            small_files.fill(body, await self._flights.join(want))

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
