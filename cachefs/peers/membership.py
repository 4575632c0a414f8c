"""Whom to ask, how long to wait, and the checks that find out when a peer is back."""

import itertools
import time
from collections.abc import Sequence

import trio

from cachefs import logs
from cachefs.errors import cause
from cachefs.model import NEVER, Identity, Spawn, Who
from cachefs.native.small_files import Body
from cachefs.peers.client import NGINX_FAULTS, Client, Outcome
from cachefs.peers.member import SLOW, TIMEOUT_SECONDS, Member, Trial
from cachefs.peers.nginx import Nginx
from cachefs.peers.ring import Ring
from cachefs.peers.wire import Ask, SourceLoad, Want
from cachefs.source.link import Link
from cachefs.system import processes

_IN_FLIGHT = 32
_CHECKS_AT_ONCE = 128
_TICK_SECONDS = 0.25
_CHECKS_A_TICK = 16
_TICKS_A_ROUTINE_CHECK = 4
_ROLL_CALL_SECONDS = 5.0
# A reply is quick within this, more for each file of a batch, plus a multiple of what our own
# fetches take: the peer may have had to make one.
_QUICK_SECONDS, _QUICK_SECONDS_A_FILE, _QUICK_FETCHES = 0.3, 0.02, 3
_PACE_MARGIN_SECONDS = 0.05
# A request may meet two peers before the source, all within --source-timeout.
_SHARE_OF_TIMEOUT = 0.25
_SILENT = "it does not answer"


class Membership:
    """Owns the group's members, and which of them are asked now."""

    def __init__(
        self,
        names: Sequence[str],
        me: str,
        tree: str,
        nginx: Nginx,
        client: Client,
        link: Link,
        spawn: Spawn,
    ) -> None:
        self.members, self.ring = list(map(Member, names)), Ring(names)
        self.me = self.members[names.index(me)]
        self._others = {member.name: member for member in self.members if member is not self.me}
        self._numbers = {member: number for number, member in enumerate(self.members)}
        self._tree, self._nginx, self._client = tree, nginx, client
        self._link, self._spawn = link, spawn
        self._longest_wait = _SHARE_OF_TIMEOUT * link.timeout
        self._timeout = min(TIMEOUT_SECONDS, self._longest_wait)
        self._daemon = processes.own_identity()
        self._in_flight = trio.CapacityLimiter(_IN_FLIGHT)
        self._checks = trio.CapacityLimiter(_CHECKS_AT_ONCE)
        self._started, self._roll_called = trio.current_time(), NEVER
        self._unresolved: set[str] = set()
        self._being_checked: set[Member] = set()
        self.received_bytes = 0

    def owner(self, route: bytes) -> Member:
        """By the list alone."""
        return self.members[self.ring.owner(route)]

    def holder(self, route: bytes) -> Member:
        """The owner, or who stands in for it. That may be this node."""
        if not (owner := self.owner(route)).problem:
            return owner
        members = self.members
        return members[self.ring.owner(route, lambda number: not members[number].problem)]

    def note_passed_over(self, who: Who, want: Want) -> None:
        if (owner := self.owner(want.route)).problem:
            owner.trials.append(Trial(who or self._daemon, want))

    def note_heard_from(self, name: str) -> None:
        """A node that has just started need not wait for its next check."""
        if (member := self._others.get(name)) and member.problem and not member.has_cost_time:
            self._start_check(member)

    async def ask(
        self,
        member: Member,
        who: Who,
        wants: Sequence[Want],
        only_stored: bool = False,
        into: Sequence[Body] = (),
    ) -> Outcome:
        """What it has or can get. It may have been set aside afterwards."""
        if not member.was_checked.is_set():
            with trio.move_on_at(self._started + self._timeout):
                await member.was_checked.wait()
            if not member.was_checked.is_set():
                member.set_aside(_SILENT)
        async with self._in_flight:
            if member.problem:
                return Outcome()
            started, who = trio.current_time(), who or self._daemon
            outcome = await self._ask(
                member, who, wants, may_fail_over=True, only_stored=only_stored, into=into
            )
        seconds = trio.current_time() - started
        if outcome.fault:
            has_cost_time = seconds > _QUICK_SECONDS or outcome.fault in (SLOW, _SILENT)
            member.set_aside(outcome.fault, has_cost_time)
            if member.has_cost_time:
                self._call_roll()
        elif outcome.data:
            member.note_reply(started, self._is_quick(seconds, len(wants), outcome.load))
        if member.problem:
            member.trials.append(Trial(who, wants[0]))
        if outcome.was_damaged:
            logs.fault(member.name.encode(), "a reply from this peer was damaged; using the source")
        self.received_bytes += sum(
            want.size for want in itertools.compress(wants, outcome.data or ())
        )
        self.received_bytes += len(outcome.arrival.block) if outcome.arrival else 0
        return outcome

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._check_in_turn)
            await self._nginx.first_try.wait()
            while True:
                self._follow_nginx()
                await self._nginx.next_report()

    async def _check_in_turn(self) -> None:
        """Check those that are set aside when they are due, and the others in turn."""
        in_turn = itertools.cycle(self._others.values())
        for tick in itertools.count():
            await trio.sleep(_TICK_SECONDS)
            now = trio.current_time()
            self._nginx.note_peers(any(member.problem for member in self.members))
            due = [each for each in self.members if each.problem and each.check_at <= now]
            for member in sorted(due, key=lambda each: each.check_at)[:_CHECKS_A_TICK]:
                self._start_check(member)
            if self._others and tick % _TICKS_A_ROUTINE_CHECK == 0:
                if not (member := next(in_turn)).problem:
                    self._start_check(member)

    async def _ask(
        self,
        member: Member,
        who: Identity,
        wants: Sequence[Want],
        may_fail_over: bool,
        only_stored: bool = False,
        into: Sequence[Body] = (),
    ) -> Outcome:
        route = wants[0].route if wants else b""
        if not route or self.owner(route) is not member:
            route = self.ring.route_to(self._numbers[member])
        started = trio.current_time()
        deadline = started + self._timeout - (0 if member.problem else member.debt)
        outcome = Outcome()
        with trio.CancelScope(deadline=deadline) as scope:
            while True:
                ask = Ask(self._tree, self.me.name, time.time(), who, wants, only_stored)
                try:
                    outcome = await self._client.ask(ask, route, may_fail_over, into)
                except OSError as error:
                    if error.errno not in NGINX_FAULTS:
                        logs.fault(member.name.encode(), f"cannot ask this peer: {cause(error)}")
                    self._client.drop_connections()
                    return Outcome()
                if outcome.fault or not outcome.is_pending:
                    return outcome
                # It waits for the source, and so would we.
                later = deadline + _QUICK_FETCHES * self._link.fetch_seconds
                scope.deadline = min(later, started + self._longest_wait)
        return Outcome(SLOW if outcome.is_pending or member.debt else _SILENT)

    def _is_quick(self, seconds: float, files: int, theirs: SourceLoad) -> bool:
        fetch_seconds = self._link.fetch_seconds
        if theirs.pace < _QUICK_FETCHES * self._link.pace + _PACE_MARGIN_SECONDS:
            # Its fetches are slow only because the whole group queues there. Ours would add to it.
            fetch_seconds = max(fetch_seconds, theirs.fetch_seconds)
        spare = files * _QUICK_SECONDS_A_FILE + _QUICK_FETCHES * fetch_seconds
        return seconds < _QUICK_SECONDS + spare

    def _follow_nginx(self) -> None:
        self._client.drop_connections()
        self._unresolved = {str(each) for each, ips in self._nginx.addresses.items() if not ips}
        for member in self._others.values():
            if self._nginx.problem:
                member.set_aside("this node's nginx is not running")
            elif member.name in self._unresolved:
                member.set_aside("its name does not resolve")
            else:
                self._start_check(member)

    def _call_roll(self) -> None:
        """What silenced one peer may have silenced more, and no reader should wait for each."""
        if trio.current_time() - self._roll_called > _ROLL_CALL_SECONDS:
            self._roll_called = trio.current_time()
            for member in self._others.values():
                if not member.problem:
                    self._start_check(member)

    def _start_check(self, member: Member) -> None:
        if not (
            member in self._being_checked or self._nginx.problem or member.name in self._unresolved
        ):
            self._being_checked.add(member)
            self._spawn(self._check, member)

    async def _check(self, member: Member) -> None:
        was_usable, faults = not member.problem, []

        async def attempt(who: Identity, wants: list[Want]) -> None:
            started = trio.current_time()
            outcome = await self._ask(member, who, wants, may_fail_over=False)
            if outcome.fault or outcome.data is None:
                faults.append(outcome.fault)
            elif wants and not self._is_quick(trio.current_time() - started, 1, outcome.load):
                faults.append(SLOW)

        try:
            async with self._checks:
                await attempt(self._daemon, [])
                if member.has_cost_time and not faults:
                    async with trio.open_nursery() as nursery:
                        for who, want in member.trials:
                            nursery.start_soon(attempt, who, [want])
        finally:
            self._being_checked.remove(member)
        if fault := next(filter(None, faults), None):
            member.set_aside(fault)
        elif not faults and was_usable == (not member.problem):
            member.take_back()
