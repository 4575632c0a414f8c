"""Commands that are given the source's path, and jobs on a folder of a cached source."""

import json
import re
import shutil
from pathlib import Path

import pytest
from jobkit import DATA_BYTES, PYTHON

from cachefs.cli import related
from cachefs.inodes.patterns import Patterns


def command(node, *arguments, code=0):
    job = node.start(node.program, *arguments)
    assert job.finish() == code, job.err
    return job


def report(node, *arguments):
    return json.loads(command(node, *arguments, "--json").out)


def cached(node, folder):
    return {entry["path"]: entry["cached_bytes"] for entry in report(node, "ls", folder)}


def test_between_jobs_commands_work_on_the_last_jobs_cache_under_its_limit(node, dataset):
    a, b = str(dataset / "a"), str(dataset / "b")
    job = dataset, "--cache-dir", "elsewhere", "--cache-size", "9M", "--"
    node.run(*job, "true")
    assert report(node, "pin", a)["cached_bytes"] == DATA_BYTES
    assert "does not fit" in command(node, "pin", b, code=1).err
    assert node.summary(*job, "md5sum", f"{a}/data")["source_bytes"] == 0
    idle = report(node, "status", a)
    assert (idle["mountpoint"], idle["pins"], idle["pinned_bytes"]) == (None, [a], DATA_BYTES)
    assert "--cache-size 9M" in command(node, "status", dataset).out
    assert report(node, "unpin", a) == {"unpinned": [a]}
    assert cached(node, dataset) == {a: DATA_BYTES, b: 0}
    assert report(node, "flush", dataset)["freed_bytes"] == DATA_BYTES
    assert not node.mounts()


def test_commands_that_start_at_once_share_one_cache(node, dataset):
    node.run(dataset, "--", "true")
    started = [node.start(node.program, "warm", dataset / part) for part in "aba"]
    assert [(each.finish(), each.err) for each in started] == [(0, "")] * 3
    assert report(node, "status", dataset)["cached_bytes"] == 2 * DATA_BYTES


def test_beside_a_job_and_inside_it_one_mount_counts_once(node, dataset):
    script = "cachefs status --json | grep -c capacity_bytes; read _; cachefs top --json"
    job = node.start_run(dataset, "--", "sh", "-ec", script)
    assert job.hear() == "1"
    assert report(node, "warm", dataset / "b")["cached_bytes"] == DATA_BYTES
    assert report(node, "status", dataset / "a")["cached_bytes"] == DATA_BYTES
    assert cached(node, dataset / "b") == {str(dataset / "b/data"): DATA_BYTES}
    assert job.finish("\n") == 0, job.err


def test_status_top_and_ls_show_what_a_job_reads_through_the_library(node, dataset):
    data = dataset / "a/data"
    node.run(dataset, "--", "cachefs", "warm", data)
    script = f"file = open('{data}', 'rb'); print('open', flush=True); input()"
    job = node.start_run(dataset, "--", *PYTHON, script)
    job.hear()
    sample = report(node, "top", dataset)
    assert [use["path"] for use in sample["open_files"]] == [str(data)]
    assert sample["status"]["preload_open_bytes"] == sample["status"]["pinned_bytes"] == DATA_BYTES
    assert report(node, "ls", data)[0]["pinned_by"] == ["open"]
    assert re.search("By the library +1 open", command(node, "status", dataset).out)
    assert job.finish("\n") == 0, job.err


def test_a_cache_serves_the_jobs_on_folders_above_and_below_its_source(node, dataset, work):
    a, b = dataset / "a", dataset / "b"
    assert "nor in a source" in command(node, "ls", a, code=1).err
    assert "no cache yet" in command(node, "warm", a).err
    both = node.summary(dataset, "--", "md5sum", a / "data", b / "data")
    assert both["source_bytes"] == DATA_BYTES

    first = node.start_run(a, "--", "sh", "-c", "echo started; read _")
    first.hear()
    second = node.summary(b, "--", "cp", b / "data", "copy")
    assert second["source_bytes"] == 0 and len(node.mounts()) == 1
    assert (work / "copy").read_bytes() == (b / "data").read_bytes()
    assert first.finish("\n") == 0 and len(report(node, "caches")) == 1

    # A limit that would shrink the wider cache gets one of its own.
    node.run(a, "--cache-size", "2M", "--", "true")
    assert max(cache["used_bytes"] for cache in report(node, "caches")) > 2 * DATA_BYTES
    shutil.rmtree(f"/var/tmp/cachefs-{work.stat().st_uid}/cache")
    assert "nor in a source" in command(node, "flush", b, code=1).err


@pytest.mark.parametrize(
    "globs",
    [["*.log"], ["i*"], ["x/"], ["/x"], ["./x/*.log"], ["/nas/i[g/x"], ["/nas/i[g"], ["*", "!a*"]],
)
def test_globs_match_the_same_files_on_the_mount_of_a_folder_above(globs):
    source = Path("/nas/i[g")
    own = Patterns(globs, [bytes(source)])
    wider = Patterns(related.rebased(globs, source, source.parent), [b"/nas"])
    paths = b"a.log", b"b", b"x/a.log", b"y/x/b", b"y/x/a.log", b"y/i"
    assert any(map(own.match, paths))
    for path in paths:
        assert wider.match(b"i[g/" + path) == own.match(path), path
        assert not wider.match(b"other/" + path)
