"""No chore and no search looks at every open file."""

import os
from unittest import mock

import pytest
import trio

from cachefs.cache import victims
from cachefs.cache.rounds import Rounds
from cachefs.file import revalidator
from cachefs.file.invariants import Invariants
from cachefs.file.pages import PageCache
from unit.test_vfs_model import CALLER, Unmounted, look_up

SIZE, FILES = 12_000, 700


def with_files_held(tmp_path, monkeypatch, check):
    """More than the cache has room for, so that the last ones found all of it pinned."""
    monkeypatch.setattr(revalidator, "SETTLE_SECONDS", 0)
    parts = Unmounted(tmp_path, ttl=3600)
    monkeypatch.setattr(victims, "_REST_A_ROW_SECONDS", 3600)
    for number in range(FILES + 1):
        (parts.config.source / str(number)).write_bytes(b"x" * SIZE)

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)

            async def hold(number):
                node = await look_up(vfs, b"%d" % number)
                return vfs.files.handles.get((await vfs.opener.open(node, os.O_RDONLY, CALLER)).fh)

            handles = [await hold(number) for number in range(FILES - 100)]
            parts.catalog.save_active()
            with mock.patch.object(
                parts.records, "reason_to_stay", wraps=parts.records.reason_to_stay
            ) as looks:
                handles += [await hold(number) for number in range(FILES - 100, FILES)]
            await check(parts, vfs, handles, hold, looks.call_count)
            nursery.cancel_scope.cancel()

    trio.run(run)


def test_searches_look_at_an_open_file_once_and_find_it_when_it_closes(tmp_path, monkeypatch):
    async def check(parts, vfs, handles, hold, looks):
        assert not handles[-1].file.cached
        assert looks <= FILES
        for handle in handles[200:210]:  # the ledger may have grown by more than one of them
            vfs.files.handles.release(handle)
        assert (await hold(FILES)).file.is_whole
        parts.space.check_invariants()

    with_files_held(tmp_path, monkeypatch, check)


def test_a_tick_sees_few_of_the_files_that_are_only_held(tmp_path, monkeypatch):
    async def check(parts, vfs, handles, hold, looks):
        await trio.sleep(1.1)
        vfs.files.closer.tick()
        with mock.patch.object(PageCache, "tick", autospec=True) as seen:
            vfs.files.closer.tick()
            assert seen.call_count <= 32
            for _ in range(FILES // 8):
                vfs.files.closer.tick()
        assert len({call.args[0] for call in seen.call_args_list}) == FILES

    with_files_held(tmp_path, monkeypatch, check)


@pytest.mark.parametrize("lost", ["its own reference", "its file"])
def test_the_invariants_are_checked_however_many_files_are_open(tmp_path, monkeypatch, lost):
    async def check(parts, vfs, handles, hold, looks):
        invariants = Invariants(vfs.files)

        def check_a_round():
            for _ in range(FILES // 64 + 1):
                invariants.check()

        check_a_round()
        if lost == "its file":
            vfs.files.table.remove(handles[300].file.node)
        else:
            (node := handles[300].file.node).count(-node.lookups)
        with pytest.raises(AssertionError, match=f"has lost {lost}"):
            check_a_round()

    with_files_held(tmp_path, monkeypatch, check)


def test_rounds_reach_every_key_of_a_table_that_changes():
    table = dict.fromkeys(range(10))
    rounds = Rounds(table)
    first = rounds.take(4)
    del table[0]
    assert sorted(first + rounds.take(4) + rounds.take(4)) == list(range(1, 10))
    assert sorted(rounds.take(9)) == list(table)
