"""How long a peer may keep readers waiting, in virtual time."""

import itertools
import math
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from cachefs.model import CHUNK, Attrs
from cachefs.native import small_files
from cachefs.peers.client import Outcome
from cachefs.peers.membership import Membership
from cachefs.peers.origin import GroupOrigin
from cachefs.peers.single_flight import SingleFlight
from cachefs.peers.wire import SourceLoad
from cachefs.source.chunks import Arrival
from cachefs.source.group import Need, SmallFile

NAMES = [f"n{number}:1" for number in range(16)]
VERSION = Attrs(1, 1 << 40, *[0] * 10)
ARRIVAL = Arrival(memoryview(b"peer"), [])


class Peers:
    """All of them take `data_seconds` for data, and `check_seconds` for a check."""

    data_seconds = check_seconds = 0.0
    load, lacking = SourceLoad(), ()

    def __init__(self):
        self.asks = []

    async def ask(self, ask, route, may_fail_over, into):
        await trio.sleep(self.data_seconds if ask.wants else self.check_seconds)
        self.asks.append(ask)
        data = [
            None if ask.only_stored and want.path in self.lacking else body or b"peer"
            for want, body in itertools.zip_longest(ask.wants, into)
        ]
        for body in itertools.compress(into, data):
            small_files.fill(body, b"peer")
        return Outcome(None, data, load=self.load, arrival=ARRIVAL)

    def drop_connections(self):
        pass


class QueuedPeers(Peers):
    """They take the files of all questions in turn."""

    def __init__(self, seconds_a_file):
        super().__init__()
        self.seconds_a_file, self.turn = seconds_a_file, trio.StrictFIFOLock()
        self.asked = self.most_asked = 0

    async def ask(self, ask, route, may_fail_over, into):
        if ask.wants:
            self.asked += 1
            self.most_asked = max(self.most_asked, self.asked)
            async with self.turn:
                await trio.sleep(self.seconds_a_file * len(ask.wants))
            self.asked -= 1
        return await super().ask(ask, route, may_fail_over, into)


class RunningNginx:
    def __init__(self):
        self.problem, self.addresses, self.first_try = None, {}, trio.Event()
        self.first_try.set()

    async def next_report(self):
        await trio.sleep_forever()

    def note_peers(self, any_is_lost):
        pass


async def may_read(who, files):
    return [True] * len(files)


def join_group(nursery, count, timeout, peers=None):
    nginx, spawn = RunningNginx(), nursery.start_soon
    peers = peers or Peers()
    link = SimpleNamespace(fetch_seconds=0.01, pace=0.01, timeout=timeout)
    membership = Membership(NAMES[:count], NAMES[0], "", nginx, peers, link, spawn)
    source = SimpleNamespace(devices=SimpleNamespace(has_real_inodes=bool), link=link)
    source.small = SimpleNamespace(may_read=may_read)
    origin = GroupOrigin(membership, SingleFlight(), source, spawn)
    spawn(membership.run)
    return origin, peers


def remote_files(origin, count):
    version = Attrs(1, 4, *[0] * 10)
    paths = (path for n in itertools.count() if origin.is_remote(path := b"%d" % n, 0))
    return [
        SmallFile(path, version, small_files.new_body(path, version.pack(), 4, 0, 0, 0))
        for path in itertools.islice(paths, count)
    ]


async def contents(files):
    while any(small_files.state_of(file.body) < small_files.ARRIVED for file in files):
        await trio.sleep(0.001)
    return [small_files.bytes_of(file.body) for file in files]


async def read_for(seconds, origin):
    """Returns how long the reader waited, and where its last chunks came from."""
    waited, origins = 0.0, []
    for index in range(int(seconds * 10)):
        started = trio.current_time()
        arrival = await origin.receive(None, b"file", VERSION, 4 * index * CHUNK, CHUNK)
        origins.append(b"peer" if arrival else b"source")
        waited += trio.current_time() - started
        await trio.sleep(0.1)
    return waited, set(origins[-50:])


@pytest.mark.parametrize(
    ("count", "data_seconds", "check_seconds", "most"),
    [
        (2, 999, 999, 2),
        (2, 999, 0, 2),
        (2, 1.5, 0, 2),
        (2, 0.9, 0, 2),
        (2, 0.4, 0, 2),
        (16, 999, 999, 4),
    ],
)
@pytest.mark.parametrize("timeout", [math.inf, 1])
def test_a_hung_or_slow_peer_costs_two_seconds_once(
    count, data_seconds, check_seconds, most, timeout
):
    async def scene():
        async with trio.open_nursery() as nursery:
            origin, peers = join_group(nursery, count, timeout)
            healthy = await read_for(10, origin)
            assert healthy[0] == 0 and b"peer" in healthy[1]
            peers.data_seconds, peers.check_seconds = data_seconds, check_seconds
            waited, origins = await read_for(120, origin)
            assert waited <= min(most, timeout / 2)
            assert origins == {b"source"}
            peers.data_seconds = peers.check_seconds = 0
            assert await read_for(10, origin) == healthy
            nursery.cancel_scope.cancel()

    trio.run(scene, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize(("pace", "is_kept"), [(0.02, True), (0.9, False)])
def test_a_peer_with_a_queue_is_kept_and_one_with_a_slow_source_is_not(pace, is_kept):
    async def scene():
        async with trio.open_nursery() as nursery:
            origin, peers = join_group(nursery, 2, math.inf)
            peers.data_seconds, peers.load = 0.9, SourceLoad(0.9, pace)
            waited, origins = await read_for(30, origin)
            assert (b"peer" in origins, waited > 2) == (is_kept, is_kept)
            nursery.cancel_scope.cancel()

    trio.run(scene, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize(("seconds_a_file", "most_asked"), [(0.001, 3), (0.02, 1)])
def test_a_node_does_not_make_a_busy_peer_slow_with_its_own_batches(seconds_a_file, most_asked):
    async def scene():
        async with trio.open_nursery() as nursery:
            origin, peers = join_group(nursery, 2, math.inf, QueuedPeers(seconds_a_file))
            await origin.fill(None, files := remote_files(origin, 500), Need.SOON)
            assert await contents(files) == [b"peer"] * len(files)
            assert peers.most_asked == most_asked
            nursery.cancel_scope.cancel()

    trio.run(scene, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize("was_guessed", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_file_that_a_job_waits_for_leads_the_guesses_and_comes_though_they_do_not(
    was_guessed, is_stored
):
    async def scene():
        async with trio.open_nursery() as nursery:
            origin, peers = join_group(nursery, 2, math.inf)
            *guesses, urgent = remote_files(origin, 6)
            peers.lacking = [guesses[0].path] + [urgent.path] * (not is_stored)
            await origin.fill(None, guesses + [urgent] * was_guessed, Need.IF_STORED)
            await origin.fill(None, [urgent], Need.NOW)
            assert await contents([*guesses, urgent]) == [None] + [b"peer"] * 5
            asked = [(a.only_stored, [w.path for w in a.wants]) for a in peers.asks if a.wants]
            together = True, [file.path for file in (urgent, *guesses)]
            assert asked == [together] + [(False, [urgent.path])] * (not is_stored)
            nursery.cancel_scope.cancel()

    trio.run(scene, clock=MockClock(autojump_threshold=0))
