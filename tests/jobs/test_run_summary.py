"""The summary's figures against what the job did."""

import errno
import os
import re
import subprocess

import pytest
from jobkit import DATA_BYTES, PYTHON

from cachefs.cache.ledger import Row
from cachefs.cache.losses import Losses
from cachefs.cli.job.strays import Strays
from rig.mounts import MIB, settle

QUIET = {"stdout": subprocess.DEVNULL}
ROOT = {"user": 0, "group": 0}
FILES, FILE_BYTES = 300, 40_000
both_ways = pytest.mark.parametrize("way", [[], ["--no-preload"]], ids=["library", "mount"])
EPOCHS = """import os, sys, time
for epoch in range(int(sys.argv[2])):
    for name in sorted(os.listdir(sys.argv[1])):
        with open(f"{sys.argv[1]}/{name}", "rb") as file:
            file.read()
"""


@pytest.fixture(scope="session")
def samples(public):
    (folder := public / "samples").mkdir()
    for number in range(FILES):
        (folder / f"{number:03}").write_bytes(os.urandom(FILE_BYTES))
    settle(folder)
    return folder


def epochs(folder, count):
    return "--", *PYTHON, EPOCHS, folder, count


@both_ways
def test_a_first_job_of_three_epochs_is_told_what_it_saved(node, slow, samples, way):
    nas, size = slow(samples), FILES * FILE_BYTES
    # Between epochs it waits for the cache, which may fill behind it.
    epoch = f"cat {nas.path}/*; cachefs warm {nas.path}"
    told = node.summary(nas.path, *way, "--", "sh", "-c", "; ".join([epoch] * 3), **QUIET)
    assert "0% or more" not in told["told"]
    assert told["told"].startswith(f"cachefs: {told['headline']}\n")
    assert (told["opens"], told["read_bytes_about"]) == (3 * FILES, 3 * size)
    assert nas.counters().read_bytes == told["nas_bytes_at_most"]
    assert told["saved_bytes_about"] == 3 * size - nas.counters().read_bytes
    assert 0 < told["cache_share_about"] < 0.67
    assert f"about {told['cache_share_about']:.0%} of the 34.3 MiB" in told["told"]


@both_ways
def test_one_pass_over_an_empty_cache_has_saved_nothing(node, samples, way):
    told = node.summary(samples, *way, *epochs(samples, 1))
    assert "found the whole file cached" not in told["told"]
    assert "no saving yet" in told["told"] and told["saved_bytes_about"] == 0


@both_ways
def test_data_behind_a_symlink_that_leaves_the_source_is_named(node, samples, source, way):
    (source / "train").symlink_to(samples)
    (source / "python").symlink_to("/usr/bin/env")
    (source / "labels").write_text("cat\n")
    settle(source)
    job = source, *way, "--", "sh", "-c", f"cd {source}; ./python cat labels {source}/train/00*"
    node.run(*job, **QUIET)
    told = node.summary(*job, **QUIET)
    assert "100%" not in told["told"] and "all that" not in told["told"]
    assert f"Make {samples} a source too" in told["headline"]
    assert all(each["path"].startswith(f"{source}/train") for each in told["uncached"])


def test_a_file_that_the_library_leaves_on_the_nas_is_named(node, source):
    (data := source / "data.mdb").write_bytes(bytes(5 * MIB))
    data.chmod(0o666)
    told = node.summary(source, "--", *PYTHON, f"open('{data}', 'r+b').read()")
    assert told["headline"].startswith(f"{data} was read past the cache")
    assert told["nas_bytes_at_most"] == 5 * MIB and told["cache_share_about"] == 0


def test_a_cache_with_room_enough_is_not_called_too_small(node, dataset, samples):
    flags = samples.parent, "--cache-size", "15M"
    node.run(*flags, "--", "cachefs", "warm", dataset)
    told = node.summary(*flags, *epochs(samples, 3))
    assert "too small" not in told["told"] and "--cache-size" not in told["told"]
    is_stored = told["room"] is None or told["room"]["missing_bytes"] < FILES * FILE_BYTES / 10
    assert is_stored or told["advice"].startswith("the cache is large enough")


@both_ways
def test_the_size_that_is_advised_holds_the_data(node, samples, way):
    told = node.summary(samples, *way, "--cache-size", "3M", *epochs(samples, 2))
    assert told["headline"] == told["advice"]
    megabytes = int(re.search(r"too small: .* Give --cache-size (\d+)M", told["advice"])[1])
    assert FILES * FILE_BYTES < megabytes * MIB < 1.4 * FILES * FILE_BYTES
    job = samples, "--cache-size", f"{megabytes}M", "--", "cachefs", "warm", samples
    assert node.summary(*job)["cached_bytes"] == FILES * FILE_BYTES


def test_a_job_that_only_waits_for_checks_is_advised_immutable(node, slow, dataset, work):
    nas = slow(dataset / "a")
    flags = "--cache-dir", work / "cache", "--log-file", work / "log", "--ttl", "0"
    node.run(nas.path, *flags, "--", "cachefs", "warm", nas.path, **ROOT)
    nas.set_link(latency=0.05)
    job = "--", "sh", "-c", f"for n in $(seq 16); do : < {nas.path}/data; done"
    told = node.summary(nas.path, *flags, *job, **ROOT)
    assert 0.8 <= told["check_seconds"] <= told["seconds"]
    is_much = told["check_seconds"] >= told["seconds"] / 4
    assert told["headline"].endswith(f"give --immutable '{nas.path}'") == is_much


@both_ways
def test_a_job_that_has_immutable_is_not_advised_it(node, slow, samples, way):
    nas = slow(samples)
    node.run(nas.path, "--", "cachefs", "warm", *(nas.path / f"00{n}" for n in range(10)))
    nas.set_link(latency=0.1)
    job = "--immutable", nas.path, "--", "cat", *(nas.path / f"00{n}" for n in range(5))
    told = node.summary(nas.path, *way, *job, **QUIET)
    assert told["source_bytes"] == 0 and "--immutable" not in told["told"]


def test_a_glob_that_matches_nothing_is_told_and_status_shows_the_settings(node, dataset):
    flags = "--immutable", "a/", "--bypass", "*.lgo", "--bypass", "b/data", "--ttl", "2m"
    job = "--", "sh", "-c", f"cachefs status {dataset} >&2"
    told = node.summary(dataset, *flags, *job)
    assert told["headline"] == "--bypass '*.lgo' matches nothing in the source"
    assert [each["glob"] for each in told["unmatched_globs"]] == ["*.lgo"]
    assert "--ttl 120s --bypass '*.lgo' --bypass b/data --immutable a/" in told["told"]
    assert re.search(r"No match yet +--bypass '\*.lgo'", told["told"])


def test_files_that_a_job_holds_on_a_nas_beside_its_sources_are_found(slow, dataset):
    nas, strays = slow(dataset), Strays([b"/elsewhere"])
    with (nas.path / "a/data").open() as far, (dataset / "b/data").open() as near:
        holder = subprocess.Popen(["sleep", "60"], pass_fds=[far.fileno(), near.fileno()])
    with holder:
        strays.look()
        holder.kill()
    assert strays.end() == {bytes(nas.path / "a/data"): DATA_BYTES}


def test_the_room_of_lost_files_is_estimated_from_a_sample_that_counts_each_once():
    losses, sizes = Losses(), [100_000] * 30_000 + [1 << 30]
    for when in (1.0, 2.0):
        for number, size in enumerate(sizes):
            losses.note(Row(number, b"/nas/%d" % number, 0, 0, size, 0, 0.0, when))
    assert sum(room for _, room, _ in losses.since(2.0)) == pytest.approx(sum(sizes), rel=0.04)
    assert not list(losses.since(3.0))


@pytest.mark.parametrize(
    ("who", "flags"),
    [({}, []), ({}, ["--no-fast-path"]), (ROOT, [])],
    ids=["user", "python", "root"],
)
def test_the_bounds_hold_for_a_cold_job_and_a_warm_one(node, dataset, work, who, flags):
    places = "--cache-dir", work / "cache", "--log-file", work / "log"
    # The cache fills behind the job, which waits for that before it opens the file again.
    scripts = 'cat "$0"; cachefs warm "$0"; cat "$0" "$0"', 'cat "$0" "$0" "$0"'
    job = dataset, *places, *flags, "--no-preload", "--", "sh", "-c"
    cold, warm = (node.summary(*job, each, dataset / "a/data", **QUIET, **who) for each in scripts)

    for told, fetched, opens in ((cold, DATA_BYTES, 2), (warm, 0, 3)):
        assert told["source_bytes"] == fetched
        assert fetched <= told["read_bytes_at_least"] <= 3 * DATA_BYTES <= told["read_call_bytes"]
        assert told["saved_bytes_at_least"] <= 3 * DATA_BYTES - fetched
        assert (told["cache_share_at_least"] or 0) <= 1 - fetched / (3 * DATA_BYTES)
        assert told["cached_open_bytes"] == told["cached_opens"] * DATA_BYTES
        assert told["cached_opens"] == opens
        assert told["advice"] is None and told["is_complete"] and not told["includes_other_jobs"]
    if not who:
        assert warm["cache_share_at_least"] == 1 and warm["saved_bytes_at_least"] >= DATA_BYTES
    assert warm["told"].startswith(f"cachefs: all that the job read of {dataset} came from the")


def test_a_small_cache_gets_advice(node, dataset, source):
    flags = "--cache-size", "8M", "--"
    both = node.summary(dataset, *flags, "cat", dataset / "a/data", dataset / "b/data", **QUIET)
    assert "--cache-size" in both["advice"] and both["advice"] in both["told"]

    for number in range(40):
        (source / str(number)).write_bytes(os.urandom(100_000))
    settle(source)
    small = node.summary(
        source, "--no-preload", "--cache-size", "2M", "--", "tar", "cf", "all.tar", source
    )
    assert "--cache-size" in small["advice"]


def test_waiting_and_writing_are_told(node, slow, work):
    nas = slow(latency=0.1).path
    places = "--cache-dir", work / "cache", "--log-file", work / "log"
    script = f"echo 123 > {nas}/new; sleep 1; exit 3"
    told = node.summary(nas, *places, "--", "sh", "-c", script, code=3, **ROOT)
    assert 0.2 <= told["waited_seconds_at_most"] < told["seconds"]
    assert (told["written_bytes"], told["exit_status"]) == (4, 3)


def test_errors_are_told_and_a_missing_name_is_none(node, slow, source, work):
    nas = slow()
    nas.fail(errno.EDQUOT, "write")
    places = "--cache-dir", work / "cache", "--log-file", work / "log"
    script = f"ls {nas.path}/missing; echo 123 > {nas.path}/new; true"
    told = node.summary(nas.path, *places, "--", "sh", "-c", script, **ROOT)
    assert told["errors"] == {"EDQUOT": 1} and "1 EDQUOT" in told["told"]


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_a_summary_on_stdout_follows_what_the_log_holds(node, source, name):
    script = f"exec > log; echo before; cachefs run {source} --summary {name} -- echo during"
    assert node.start("sh", "-c", script).finish() == 0
    assert (node.work / "log").read_text().startswith("before\nduring\n{")
