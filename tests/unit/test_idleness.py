"""When a daemon's chores get their turns, in virtual time."""

import errno
import os
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from cachefs import idle
from cachefs.errors import os_error
from cachefs.system import syscalls, ticks


class Bell:
    def arm(self):
        self.rung = trio.Event()

    @property
    def has_rung(self):
        return self.rung.is_set()

    async def wait(self):
        await self.rung.wait()


class Daemon:
    """Its one chore asks for a turn four times a second."""

    def __init__(self, folder):
        self.folder, self.bell, self.turns = folder, Bell(), 0
        self.link, self.keeper = os.pipe2(os.O_NONBLOCK)

    async def chore(self):
        while True:
            await ticks.tick(0.25)
            self.turns += 1

    async def turns_in(self, seconds):
        before = self.turns
        await trio.sleep(seconds)
        return self.turns - before

    def request(self):
        self.bell.rung.set()

    def work(self):
        ticks.stir()

    def wish_for_room(self):
        (self.folder / "note.new").touch()
        (self.folder / "note.new").replace(self.folder / "note.json")

    def word_from_keeper(self):
        os.write(self.keeper, b"!")


@pytest.fixture
def play(tmp_path, monkeypatch):
    daemon = Daemon(tmp_path)
    monkeypatch.setattr(idle, "RequestBell", lambda: daemon.bell)
    monkeypatch.setattr(idle.mounts, "OWN_TABLE", f"/proc/self/fd/{daemon.link}")  # it has no news

    async def run_at_once(call):
        call()

    async def play(scene):
        cache = SimpleNamespace(
            records=SimpleNamespace(disk=SimpleNamespace(run=run_at_once)),
            space=SimpleNamespace(sharing=SimpleNamespace(folder_of_rivals=tmp_path)),
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(idle.Idleness(cache, lambda: [daemon.link]).run)
            nursery.start_soon(daemon.chore)
            await trio.sleep(30.1)
            await trio.sleep(-trio.current_time() % ticks.IDLE_SECONDS + 1.1)
            await scene(daemon)
            nursery.cancel_scope.cancel()

    yield lambda scene: trio.run(play, scene, clock=MockClock(autojump_threshold=0))
    os.close(daemon.link)
    os.close(daemon.keeper)


@pytest.mark.parametrize("use", [Daemon.request, Daemon.work])
def test_chores_are_rare_until_a_use_and_frequent_for_as_long_as_uses_go_on(play, use):
    async def scene(daemon):
        assert await daemon.turns_in(60) == 12
        for _ in range(8):
            use(daemon)
            assert await daemon.turns_in(8) >= 32
        await trio.sleep(5)
        assert await daemon.turns_in(60) == 12

    play(scene)


@pytest.mark.parametrize("news", [Daemon.wish_for_room, Daemon.word_from_keeper])
def test_news_gives_the_chores_a_turn_at_once(play, news):
    async def scene(daemon):
        assert await daemon.turns_in(0.1) == 0
        news(daemon)
        assert await daemon.turns_in(0.1) == 1

    play(scene)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EMFILE], ids=errno.errorcode.get)
def test_a_daemon_that_gets_no_inotify_stays_awake(play, monkeypatch, code):
    def refuse():
        raise os_error(code)

    async def scene(daemon):
        assert await daemon.turns_in(60) >= 239

    monkeypatch.setattr(syscalls, "inotify_init", refuse)
    play(scene)
