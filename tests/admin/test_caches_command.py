"""cachefs caches."""

import contextlib
import os
import signal
from concurrent import futures
from pathlib import Path

import pytest
from adminkit import SHARD_SIZE, TRAIN, check, refusal

from cachefs.cache import dormant
from cachefs.cache.store import Store
from rig.mounts import cachefs, is_running, report, wait_until


@pytest.fixture(autouse=True)
def no_other_caches(fresh_var, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.delenv("SLURM_TMPDIR", raising=False)


def listed(*args):
    return {Path(cache["folder"]): cache for cache in report("caches", *args)}


def test_prune_removes_what_is_unmounted_and_only_its_own_files(mount, tree):
    busy, idle = mount(source=tree), mount("--cache-size", "20M", source=tree / "train")
    check(busy.path, tree, TRAIN[:1])
    idle.run("warm", idle.path)
    idle.stop()
    (idle.cache / "notes.txt").write_text("mine")

    found = listed()
    assert found.keys() == {busy.cache, idle.cache}
    assert found[busy.cache]["mountpoint"] == str(busy.path) and not found[idle.cache]["mounted"]
    assert found[idle.cache]["source"] == str(tree / "train")
    assert [found[made.cache]["used_bytes"] // SHARD_SIZE for made in (busy, idle)] == [1, 4]
    assert "not mounted" in cachefs("caches").stdout

    assert listed("--prune", "--older-than", "1h") == {}
    assert "in use" in refusal("caches", "--prune", tree)
    assert [folder for folder, cache in listed("--prune").items() if cache["removed"]] == [
        idle.cache
    ]
    assert os.listdir(idle.cache) == ["notes.txt"]
    assert listed().keys() == {busy.cache} and len(list(busy.cache_files())) == 1
    assert "not one of your caches" in refusal("caches", "--prune", idle.cache)


def test_pins_and_kept_files_go_only_by_name(mount, source):
    (source / "best.ckpt").write_bytes(b"weights")
    (source / "labels").write_bytes(b"labels")
    mounted = mount("--protect", "*.ckpt")
    (mounted / "best.ckpt").unlink()
    mounted.run("pin", mounted / "labels")
    mounted.stop()
    kept = source / ".cachefs-kept-0"

    found = listed("--prune")
    assert (found[mounted.cache]["pins"], found[kept]["kept_files"]) == (1, 1)
    assert list(mounted.cache_files())
    cachefs("caches", "--prune", source)
    assert not list(mounted.cache_files()) and len(os.listdir(kept)) == 2
    cachefs("caches", "--prune", kept)
    assert os.listdir(source) == ["labels"]


def test_the_cache_of_a_killed_daemon_is_listed(tree, point):
    cachefs("mount", tree, point)
    cachefs("warm", point / "train")
    status = report("status", point)
    os.killpg(os.getpgid(status["pid"]), signal.SIGKILL)
    wait_until(lambda: not is_running(status["pid"]), "the daemon to die")
    (cache,) = report("caches")
    assert not cache["mounted"] and cache["used_bytes"] // SHARD_SIZE == len(TRAIN)
    assert cache["source"] == str(tree)
    cachefs("caches", "--prune")
    assert not os.path.exists(status["cache_dir"])
    assert cachefs("caches").stdout == "No caches.\n"


def test_a_size_given_to_restart_does_not_limit_the_disks_other_caches(mount, tree):
    idle, resized = mount(source=tree / "train"), mount(source=tree)
    idle.run("warm", idle.path)
    idle.stop()
    assert resized.restart("--cache-size", 2 * SHARD_SIZE)["capacity_bytes"] == 2 * SHARD_SIZE
    check(resized.path, tree, TRAIN)
    assert listed()[idle.cache]["used_bytes"] // SHARD_SIZE == 4


def test_a_mount_that_starts_during_a_prune_waits_for_it(work, monkeypatch):
    Store(work / "cache").close()
    shards, waiting = Store.shards, []

    def slowly(store):
        waiting.append(pool.submit(Store, work / "cache"))
        futures.wait(waiting, 1.5)  # longer than it waits for another mount
        return shards(store)

    monkeypatch.setattr(Store, "shards", slowly)
    with futures.ThreadPoolExecutor() as pool:
        dormant.remove(str(work / "cache"))
    with contextlib.closing(waiting[0].result()) as store:
        assert store.is_intact()
