"""Gathering the small files that are wanted from a peer into few questions.

A question costs both ends as much as several files do. So a batch waits a moment to fill, and while
guesses are going to a peer, a file that a job waits for goes with them, ahead of the others.
"""

import collections
import itertools

import trio

from cachefs.model import Spawn, Who
from cachefs.native import small_files
from cachefs.native.small_files import Body
from cachefs.peers import wire
from cachefs.peers.member import Member
from cachefs.peers.membership import Membership
from cachefs.peers.single_flight import Flight, SingleFlight
from cachefs.peers.wire import Want
from cachefs.source.group import Need
from cachefs.source.link import Link

# A batch that comes this soon, beyond the time of a fetch, lets one more be under way. A later one
# lets one fewer: more would only lengthen a busy owner's queue, until it is set aside as slow.
_PROMPT_SECONDS = 0.3
_BATCHES_A_PEER = 3
_GATHER_SECONDS = 0.025


class _Queue:
    """Owns the small files that one user waits for from one peer."""

    def __init__(self, member: Member, who: Who, only_stored: bool) -> None:
        self.member, self.who, self.only_stored = member, who, only_stored
        self.senders = 0
        self._urgent: dict[Want, Body] = {}
        self._others: dict[Want, Body] = {}
        self._bytes = 0
        self._is_full = trio.Event()

    def __len__(self) -> int:
        return len(self._urgent) + len(self._others)

    def add(self, want: Want, body: Body, is_urgent: bool) -> None:
        (self._urgent if is_urgent else self._others)[want] = body
        self._bytes += want.size
        self._wake_if_full()

    def hurry(self, want: Want) -> None:
        """It goes with the next batch, which waits for no more."""
        if body := self._others.pop(want, None):
            self._urgent[want] = body
            self._wake_if_full()

    async def gather(self) -> None:
        if not self._fills_a_batch():
            with trio.move_on_after(_GATHER_SECONDS):
                while not self._fills_a_batch():
                    await self._is_full.wait()

    def next_batch(self) -> dict[Want, Body]:
        wants, room = [], wire.MAX_BATCH_BYTES
        for want in itertools.islice(itertools.chain(self._urgent, self._others), wire.MAX_WANTS):
            if want.size > room:
                break
            wants.append(want)
            room -= want.size
        self._bytes -= wire.MAX_BATCH_BYTES - room
        return {
            want: (self._urgent if want in self._urgent else self._others).pop(want)
            for want in wants
        }

    def _wake_if_full(self) -> None:
        if self._fills_a_batch():
            self._is_full.set()
            self._is_full = trio.Event()

    def _fills_a_batch(self) -> bool:
        is_full = len(self._others) >= wire.MAX_WANTS or self._bytes >= wire.MAX_BATCH_BYTES
        return is_full or bool(self._urgent)


class Batches:
    """Owns the queues, and how many batches each peer may be asked for at once."""

    def __init__(
        self, membership: Membership, flights: SingleFlight, link: Link, spawn: Spawn
    ) -> None:
        self._membership, self._flights, self._link, self._spawn = membership, flights, link, spawn
        self._queues: dict[tuple[Member, Who, bool], _Queue] = {}
        self._windows: dict[Member, int] = collections.defaultdict(lambda: 1)

    def start(self, member: Member, who: Who, want: Want, body: Body, need: Need) -> None:
        """The body arrives or fails later. Its file must not be in flight."""
        flight = self._flights.start(want, member.name, body)
        if need is Need.NOW:
            flight.hurry()
        joins_guesses = need is Need.NOW and (member, who, True) in self._queues
        self._enqueue(member, who, need is Need.IF_STORED or joins_guesses, want, flight)

    def hurry(self, member: Member, who: Who, want: Want) -> None:
        """A job now waits for a file that is in flight."""
        self._flights.under_way[want].hurry()
        for only_stored in False, True:
            if (queue := self._queues.get((member, who, only_stored))) is not None:
                queue.hurry(want)

    def _enqueue(
        self, member: Member, who: Who, only_stored: bool, want: Want, flight: Flight
    ) -> None:
        if (queue := self._queues.get(key := (member, who, only_stored))) is None:
            queue = self._queues[key] = _Queue(*key)
        assert flight.body
        queue.add(want, flight.body, flight.is_urgent)
        self._add_sender(queue)

    def _window(self, queue: _Queue) -> int:
        """With one batch of guesses at a time, the next fills meanwhile."""
        return 1 if queue.only_stored else self._windows[queue.member]

    def _add_sender(self, queue: _Queue) -> None:
        if queue and queue.senders < self._window(queue):
            queue.senders += 1
            self._spawn(self._send, queue)

    async def _send(self, queue: _Queue) -> None:
        while queue and queue.senders <= self._window(queue):
            await queue.gather()
            if not (batch := queue.next_batch()):
                break
            late = trio.current_time() + _PROMPT_SECONDS + self._link.fetch_seconds
            await self._ask(queue, batch)
            window = self._windows[queue.member] + (1 if trio.current_time() < late else -1)
            self._windows[queue.member] = min(max(window, 1), _BATCHES_A_PEER)
            self._add_sender(queue)
        queue.senders -= 1
        if not queue.senders:
            del self._queues[queue.member, queue.who, queue.only_stored]

    async def _ask(self, queue: _Queue, batch: dict[Want, Body]) -> None:
        member, who, flights = queue.member, queue.who, self._flights
        outcome = await self._membership.ask(
            member, who, list(batch), queue.only_stored, list(batch.values())
        )
        may_ask_again = queue.only_stored and outcome.data and not outcome.was_damaged
        for (want, body), arrived in zip(
            batch.items(), outcome.data or itertools.repeat(None), strict=False
        ):
            if arrived:
                flights.land(want)
            elif may_ask_again and (flight := flights.under_way[want]).is_urgent:
                self._enqueue(member, who, False, want, flight)
            else:
                small_files.fill(body, None)
                flights.land(want)
