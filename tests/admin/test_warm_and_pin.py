"""cachefs warm, pin and unpin."""

import json
import re
import subprocess

from adminkit import CLIP_SIZE, CLIPS, SHARD_SIZE, SIZES, TRAIN, check, on_terminal

from rig.mounts import CACHEFS, MIB, disk_usage, wait_until

TRAIN_SIZE = len(TRAIN) * SHARD_SIZE


def test_warm_takes_trees_and_lists_spelled_under_the_mount_or_the_source(mount, slow, tree, work):
    nas = slow(tree)
    mounted = mount(source=nas.path)
    assert mounted.report("warm", mounted / "train", mounted / TRAIN[0]) == {
        "files": len(TRAIN),
        "total_bytes": TRAIN_SIZE,
        "cached_bytes": TRAIN_SIZE,
        "shortfall_bytes": 0,
        "over_share_bytes": 0,
        "errors": [],
    }
    lines = [str(mounted / CLIPS[0]), "", str(nas.path / CLIPS[1]), ""]
    (work / "list").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert mounted.report("warm", "--from-file", work / "list")["cached_bytes"] == 2 * CLIP_SIZE

    piped = f"{nas.path / 'clips'}\n{mounted / 'missing'}\n"
    partly = mounted.run("warm", "--from-file", "-", "--json", input=piped, check=False)
    assert partly.returncode == 1
    assert [error["path"] for error in json.loads(partly.stdout)["errors"]] == [
        str(mounted / "missing")
    ]

    check(mounted.path, tree, TRAIN + CLIPS)
    assert nas.counters().read_bytes == TRAIN_SIZE + len(CLIPS) * CLIP_SIZE


def test_warm_fails_with_the_shortfall_when_the_data_does_not_fit(mount, tree):
    mounted = mount("--cache-size", "5M", source=tree)
    done = mounted.run("warm", mounted / "train", "--json", check=False)
    result = json.loads(done.stdout)
    assert done.returncode == 1
    assert 2 * SHARD_SIZE <= result["cached_bytes"] == mounted.status()["cached_bytes"]
    assert result["shortfall_bytes"] == TRAIN_SIZE - result["cached_bytes"]
    assert disk_usage(mounted.cache) <= 5 * MIB * 1.05


def test_warm_shows_progress_stops_at_ctrl_c_and_resumes(mount, slow, tree):
    nas = slow(tree, bandwidth=4e6)
    mounted = mount(source=nas.path)
    everything = sum(SIZES.values())
    screen = on_terminal("warm", mounted.path, until="B/s")
    assert re.search(r"\d.*B.*B/s", screen)
    wait_until(lambda: nas.counters().open_files == 0, "the fetching to stop")
    cached = mounted.status()["cached_bytes"]
    assert 0 < cached < everything

    nas.set_link(latency=0, bandwidth=0)
    nas.reset()
    assert mounted.report("warm", mounted.path)["cached_bytes"] == everything
    assert nas.counters().read_bytes == everything - cached


def test_a_job_reads_while_warm_is_held_up(mount, slow, tree, spawn):
    nas = slow(tree)
    mounted = mount(source=nas.path, expect="(?i)source")
    nas.hang(ops="read", match="clips")
    warm = spawn([*CACHEFS, "warm", mounted / "clips"], stdout=subprocess.DEVNULL)
    wait_until(lambda: nas.counters().open_files > 1, "warm to fetch files in parallel")
    wait_until(lambda: nas.counters().faults, "a fetch to hang")
    for name in TRAIN:
        subprocess.run(["cmp", mounted / name, tree / name], check=True, timeout=30)
    assert warm.poll() is None
    nas.heal()
    assert warm.wait(timeout=30) == 0


def test_a_pin_outlasts_flushes_pressure_and_remounts_until_unpin(mount, slow, tree):
    nas = slow(tree)
    mounted = mount("--cache-size", "12M", source=nas.path)
    assert mounted.report("pin", mounted / "train")["cached_bytes"] == TRAIN_SIZE
    check(mounted.path, tree, ["huge"] * 4)
    mounted.remount()

    flushed = mounted.report("flush", mounted.path)
    assert sorted((file["path"], file["reason"]) for file in flushed["spared"]) == [
        (str(mounted / name), "pinned") for name in TRAIN
    ]
    assert mounted.status()["pinned_bytes"] == flushed["spared_bytes"] == TRAIN_SIZE
    nas.reset()
    check(mounted.path, tree, TRAIN)
    assert nas.counters().read_bytes == 0

    assert mounted.report("unpin", mounted / "train") == {"unpinned": [str(mounted / "train")]}
    assert mounted.report("flush", mounted.path)["freed_bytes"] == TRAIN_SIZE
    mounted.remount()
    assert not mounted.status()["pins"]


def test_a_pin_that_cannot_fit_beside_the_others_is_refused(mount, tree):
    mounted = mount("--cache-size", "16M", source=tree)
    mounted.run("pin", mounted / "train")
    before = mounted.status()
    assert mounted.run("pin", mounted / "huge", check=False).returncode == 1
    assert mounted.run("pin", mounted / "missing", check=False).returncode == 1
    after = mounted.status()
    assert after["pins"] == before["pins"]
    assert after["pinned_bytes"] == TRAIN_SIZE
