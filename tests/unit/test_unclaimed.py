"""When the nodes that nobody refers to go, in virtual time."""

import stat

import trio
from trio.testing import MockClock

from cachefs.inodes.node import Directory
from cachefs.inodes.unclaimed import Unclaimed
from cachefs.model import Attrs

TRAIN, OTHER = (
    Directory(number, Attrs(number, 0, 0, 0, 0, stat.S_IFDIR, 1, 0, 0, 0, 0, 0).pack())
    for number in (2, 3)
)


def seconds_kept(uses, is_cached=True, has_room=lambda second: True):
    """TRAIN is forgotten at second 0. `uses` gives the folder that a job is in at each second."""

    async def run():
        unclaimed = Unclaimed()
        unclaimed.note_use(TRAIN)
        unclaimed.add(TRAIN)
        if is_cached:
            unclaimed.note_cached(TRAIN)
        for second in range(1, 10_000):
            await trio.sleep(1)
            unclaimed.add_idle(TRAIN)
            if folder := uses(second):
                unclaimed.note_use(folder)
            if due := unclaimed.take_due(has_room(second)):
                assert due == [TRAIN]
                assert not unclaimed.take_due(True)
                return second
        return None

    return trio.run(run, clock=MockClock(autojump_threshold=0))


def test_a_folder_in_use_stays():
    assert seconds_kept(lambda second: TRAIN, is_cached=False) is None


def test_an_idle_folder_with_no_cached_file_goes_though_the_job_goes_on():
    assert seconds_kept(lambda second: OTHER, is_cached=False) == 21


def test_cached_files_stay_until_a_minute_after_the_job():
    assert seconds_kept(lambda second: second <= 600 and OTHER) == 661


def test_cached_files_that_a_busy_mount_no_longer_uses_go_after_an_hour():
    assert seconds_kept(lambda second: OTHER) == 3621


def test_each_epoch_begins_that_hour_anew():
    assert seconds_kept(lambda second: OTHER if second % 3000 else TRAIN) is None


def test_a_full_table_keeps_the_folders_that_rest_and_takes_no_more():
    assert seconds_kept(lambda second: OTHER, has_room=lambda second: False) == 21
    assert seconds_kept(lambda second: OTHER, has_room=lambda second: second < 30) == 3621
