"""What status, ls, flush, top, doctor, the metrics and the log tell an admin."""

import errno
import http.client
import mmap
import os
import socket
import subprocess

from adminkit import CLIP_SIZE, CLIPS, SHARD_SIZE, SIZES, TRAIN, check, on_terminal, refusal
from prometheus_client.parser import text_string_to_metric_families

from rig.mounts import MIB, cachefs, report, wait_until


def test_status_counts_misses_hits_handles_and_evictions(mount, slow, tree):
    # On a quick source the fill can stay ahead of the reader, who then never misses.
    nas = slow(tree, bandwidth=10e6)
    mounted = mount("--cache-size", "5M", "--no-passthrough", source=nas.path)
    check(mounted.path, tree, [TRAIN[0]])
    nas.set_link(bandwidth=0)
    cold = mounted.status()
    assert cold["misses"] > 0
    assert cold["source_bytes"] == cold["cached_bytes"] == SHARD_SIZE
    assert cold["cached_bytes"] <= cold["used_bytes"] <= cold["capacity_bytes"] == 5 * MIB

    check(mounted.path, tree, [TRAIN[0]])
    with (mounted / TRAIN[0]).open():
        warm = mounted.status()
    assert warm["hit_bytes"] - cold["hit_bytes"] == SHARD_SIZE
    assert (warm["misses"], warm["source_bytes"]) == (cold["misses"], SHARD_SIZE)
    assert (warm["open_handles"], warm["pinned_bytes"]) == (1, SHARD_SIZE)

    check(mounted.path, tree, TRAIN[1:] * 4)
    assert mounted.status()["evictions"] > 0


def test_ls_and_flush_say_what_is_cached_and_what_holds_it(mount, tree):
    mounted = mount(source=tree)
    opened, mapped, pinned, plain = (mounted / name for name in TRAIN)
    check(mounted.path, tree, TRAIN + CLIPS[:3])
    mounted.run("pin", pinned)
    with mapped.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    with mapping, opened.open():
        top = {entry["path"]: entry for entry in mounted.report("ls", mounted.path)}
        shards = {entry["path"]: entry for entry in mounted.report("ls", mounted / "train")}
        table = on_terminal("ls", mounted / "train")
        flushed = mounted.report("flush", mounted / "train")

    def summary(name):
        return top[str(mounted / name)]["type"], top[str(mounted / name)]["cached_bytes"]

    assert summary("train") == ("folder", 4 * SHARD_SIZE)
    assert summary("clips") == ("folder", 3 * CLIP_SIZE)
    assert (summary("huge"), summary("link")) == (("file", 0), ("link", 0))
    assert top[str(mounted / "huge")]["size"] == SIZES["huge"]
    holders = [shards[str(path)]["pinned_by"] for path in (opened, pinned, plain)]
    assert holders == [["open"], ["pin"], []]
    assert shards[str(mapped)]["pinned_by"] in (["open"], ["mapped"], ["open", "mapped"])
    assert all(word in table for word in ("shard0", "shard3", "open", "pin"))

    assert (flushed["freed_files"], flushed["freed_bytes"]) == (1, SHARD_SIZE)
    assert {file["path"] for file in flushed["spared"]} == set(map(str, (opened, mapped, pinned)))
    assert mounted.status()["cached_bytes"] == 3 * SHARD_SIZE + 3 * CLIP_SIZE


def test_top_shows_open_files_with_their_processes_until_ctrl_c(mount, tree, spawn):
    mounted = mount(source=tree)
    check(mounted.path, tree, TRAIN)
    with (mounted / TRAIN[1]).open() as file:
        holder = spawn(["sleep", "120"], stdin=file)
    sample = mounted.report("top", mounted.path)
    assert sample["status"]["cached_files"] == len(TRAIN)
    assert [(held["path"], held["pid"]) for held in sample["open_files"]] == [
        (str(mounted / TRAIN[1]), holder.pid)
    ]
    assert "sleep" in sample["open_files"][0]["command"]
    assert str(holder.pid) in on_terminal("top", mounted.path, until="sleep")
    assert str(mounted.path) in on_terminal("status", mounted.path)


def test_doctor_checks_fuse_passthrough_and_the_cache_disk(attach, work):
    checks = report("doctor", "--cache-dir", work / "cache", check=False)
    subjects = " ".join(found["check"] for found in checks).lower()
    assert all(subject in subjects for subject in ("fuse", "passthrough", "cache"))
    assert all(found["ok"] for found in checks if "fuse" in found["check"].lower())

    (work / "disk").mkdir()
    attach("-t", "tmpfs", "-o", "ro", "tmpfs", work / "disk")
    bad = ("doctor", "--cache-dir", work / "disk/cache")
    failed = [found for found in report(*bad, check=False) if not found["ok"]]
    assert any("cache" in found["check"].lower() and found["fix"] for found in failed)
    assert cachefs(*bad, check=False).returncode == 1


def test_metrics_are_served_to_prometheus(mount, tree, point, places):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        address = f"127.0.0.1:{port}"
        assert str(port) in refusal("mount", tree, point, *places, "--metrics", address)
    mounted = mount("--metrics", address, source=tree)
    check(mounted.path, tree, TRAIN)

    link = http.client.HTTPConnection(address, timeout=30)
    link.request("GET", "/metrics")
    page = link.getresponse().read().decode()
    link.close()
    values = {
        sample.name: sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    assert values["cachefs_cached_bytes"] == len(TRAIN) * SHARD_SIZE
    assert values["cachefs_source_bytes_total"] == len(TRAIN) * SHARD_SIZE
    assert values["cachefs_misses_total"] == mounted.status()["misses"]
    assert "shard" not in page


def test_the_log_is_quiet_and_names_the_path_and_cause_of_a_fault_once(mount, slow, tree):
    nas = slow(tree)
    mounted = mount(source=nas.path, expect="huge")
    check(mounted.path, tree, TRAIN)
    assert not (mounted / "missing").exists()
    assert mounted.warnings() == []

    nas.fail(errno.EREMOTEIO, ops="read", match="huge")
    for _ in range(3):
        failed = subprocess.run(["cat", mounted / "huge"], capture_output=True, timeout=60)
        assert failed.returncode == 1
    wait_until(mounted.warnings, "the fault to be logged")
    (line,) = mounted.warnings()
    assert "huge" in line and os.strerror(errno.EREMOTEIO) in line
