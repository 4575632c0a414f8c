"""Another program changes cache files under a live mount."""

import os
import time

import pytest
from faultkit import BIG, BIG_SIZE, CROWD, SMALL, await_cached, cache_file_of, check, fetched, flip

from rig.mounts import MIB, drop_pages, settle, wait_until

DAMAGE = "its cached copy was damaged|another program changed"


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"not the source's bytes")


def empty(path):
    os.truncate(path, 0)


def empty_and_regrow(path):
    size = path.stat().st_size
    empty(path)
    os.truncate(path, size)


def replace(path):
    other = path.with_name("other")
    other.write_bytes(bytes(path.stat().st_size))
    other.rename(path)


def overwrite_and_restore_mtime(path):
    wait_until(lambda: time.time() > path.stat().st_mtime + 0.02, "the clock to move")
    flip(path, 100)


HARMS = overwrite, empty, empty_and_regrow, replace, overwrite_and_restore_mtime


def await_closed(mounted):
    wait_until(lambda: not mounted.status()["open_handles"], "the handles to go")


def harm_each(mounted, dataset, names):
    for harm, name in zip(HARMS, names, strict=True):
        harm(cache_file_of(mounted, dataset / name))


@pytest.mark.parametrize("flags", [(), ("--no-passthrough",), ("--no-fast-path",)], ids=" ".join)
def test_a_changed_cache_file_is_fetched_again(mount, nas, dataset, flags):
    mounted = mount(*flags, source=nas.path, expect=DAMAGE)
    await_cached(mounted, nas, dataset, BIG + SMALL)
    await_closed(mounted)
    harm_each(mounted, dataset, BIG[:5])
    harm_each(mounted, dataset, SMALL[:5])
    assert fetched(mounted, nas, dataset, ["big5", "small5"]) == 0
    for name in BIG[:5] + SMALL[:5]:
        check(mounted, dataset, [name])
    await_cached(mounted, nas, dataset, BIG + SMALL)


@pytest.mark.parametrize("flags", [(), ("--no-passthrough",), ("--no-fast-path",)], ids=" ".join)
def test_a_file_that_is_open_already_opens_with_the_right_bytes(mount, nas, dataset, flags):
    mounted = mount(*flags, source=nas.path, expect=DAMAGE)
    await_cached(mounted, nas, dataset, BIG[:5])
    await_closed(mounted)
    for harm, name in zip(HARMS, BIG[:5], strict=True):
        drop_pages(mounted / name)
        with (mounted / name).open("rb", buffering=0) as earlier:
            os.pread(earlier.fileno(), 1, BIG_SIZE - 1)
            harm(cache_file_of(mounted, dataset / name))
            if flags:  # the daemon never sees the reads of a handle that is passed through
                same = earlier.readall() == (dataset / name).read_bytes()
                assert same, harm.__name__
            same = (mounted / name).read_bytes() == (dataset / name).read_bytes()
            assert same, harm.__name__


def test_a_partly_cached_file_is_not_mended_in_name_by_our_next_write(mount, source):
    """The fill writes to the cache file after the damage, and so moves its stamps once more."""
    data = os.urandom(24 * MIB)
    (source / "shard").write_bytes(data)
    settle(source)
    mounted = mount("--cache-size", "12M", expect=DAMAGE)
    with (mounted / "shard").open("rb", buffering=0) as file:
        assert file.read(100) == data[:100]
        wait_until(lambda: mounted.status()["cached_bytes"], "its first chunk")
        (copy,) = mounted.cache_files()
        wait_until(lambda: time.time() > copy.stat().st_mtime + 0.5, "the fill to rest")
        overwrite(copy)
        assert os.pread(file.fileno(), 100, 20 * MIB) == data[20 * MIB :][:100]
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 100, 0) == data[:100]


def test_small_files_that_came_in_batches_are_fetched_again(mount, slow, crowded):
    nas = slow(crowded)
    mounted = mount(source=nas.path, expect=DAMAGE)
    for remount in (False, True):
        if remount:
            mounted.remount()
        mounted.run("warm", mounted.path)
        assert fetched(mounted, nas, crowded, CROWD[:40]) == 0
        harm_each(mounted, crowded, CROWD[40:45])
        check(mounted, crowded, CROWD)


@pytest.mark.parametrize("how", ["crash", "restart"])
def test_the_next_daemon_notices_too(mount, nas, dataset, how):
    mounted = mount("--no-passthrough", source=nas.path, expect=f"{DAMAGE}|took over")
    await_cached(mounted, nas, dataset, BIG)
    drop_pages(mounted / "big5")
    with (mounted / "big5").open("rb") as held:
        harm_each(mounted, dataset, BIG[:5])
        overwrite(cache_file_of(mounted, dataset / "big5"))
        getattr(mounted, how)()
        same = held.read() == (dataset / "big5").read_bytes()
        assert same
    check(mounted, dataset, BIG)


def test_our_own_writes_and_a_touch_cost_no_fetch(mount, slow, source):
    """With a TTL, what a stream of writes leaves would expire, and be fetched for that reason."""
    nas = slow()
    mounted = mount("--ttl=inf", source=nas.path)
    with (mounted / "log").open("w+b", buffering=0) as file, (mounted / "log").open("rb") as reader:
        for _ in range(20):
            file.write(record := os.urandom(200_000))
            os.posix_fadvise(reader.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert reader.read() == record
        file.truncate(3 * MIB)
    await_closed(mounted)
    assert fetched(mounted, nas, source, ["log"]) == 0
    wait_until(lambda: mounted.report("verify", mounted.path)["checked_files"], "its hashes")
    cache_file_of(mounted, source / "log").touch()  # as people do to keep a cleaner away
    assert fetched(mounted, nas, source, ["log"]) == 0
