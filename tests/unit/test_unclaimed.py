"""When the nodes that nobody refers to go, in virtual time."""

import stat

import pytest
import trio
from trio.testing import MockClock

from cachefs.inodes.node import Directory
from cachefs.inodes.unclaimed import Unclaimed
from cachefs.model import Attrs
from unit.test_vfs_model import Unmounted


def attrs(number, kind=stat.S_IFDIR):
    return Attrs(number, 0, 0, 0, 0, kind, 1, 0, 0, 0, 0, 0)


TRAIN, OTHER = (Directory(number, attrs(number).pack()) for number in (2, 3))


def seconds_kept(uses, is_cached=True, has_room=lambda second: True):
    """TRAIN is forgotten at second 0. `uses` gives the folder that a job is in at each second."""

    async def run():
        unclaimed = Unclaimed()
        unclaimed.note_lookup(TRAIN)
        unclaimed.add(TRAIN)
        if is_cached:
            unclaimed.note_cached(TRAIN)
        for second in range(1, 10_000):
            await trio.sleep(1)
            unclaimed.add_idle(TRAIN)
            if folder := uses(second):
                unclaimed.note_lookup(folder)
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


@pytest.mark.parametrize("leaves_by", ["forget", "remove_name", "unlist"])
def test_the_folders_above_a_kept_node_cost_nothing_and_go_with_it(tmp_path, leaves_by):
    async def prune(table):
        for _ in range(4):
            await table.prune()

    async def run():
        async with trio.open_nursery() as nursery:
            table = Unmounted(tmp_path).vfs(nursery).inodes.table
            line = [table.root]
            for number, kind in enumerate([stat.S_IFDIR, stat.S_IFDIR, stat.S_IFREG], 100):
                table.add_name(line[-1], b"name", node := table.create(attrs(number, kind)))
                table.hold(node)
                line.append(node)
            _, upper, lower, file = line
            table.forget(lower, 1)
            table.forget(upper, 1)
            await prune(table)
            assert len(table.nodes) == 4 and not table.unclaimed.take_due(True)

            arguments = {"forget": (file, 1), "remove_name": (lower, b"name"), "unlist": (file,)}
            getattr(table, leaves_by)(*arguments[leaves_by])
            await prune(table)
            assert not table.root.children and upper.id not in table.nodes
            nursery.cancel_scope.cancel()

    trio.run(run)
