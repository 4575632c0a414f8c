"""Paths, sizes and times as people type them, and what bad ones get."""

import os
import re
import time

import pytest
from adminkit import TRAIN, check, mounts_at, refusal

from rig.mounts import MIB, cachefs, report

GIB = 1024 * MIB
COMMANDS = "mount unmount flush status verify warm pin unpin ls top doctor restore"


def test_paths_with_spaces_commas_accents_a_tilde_or_no_root_mount(point, work):
    source, target, cache = (work / f"my {name}, été" for name in ("data", "mount", "cache"))
    source.mkdir()
    target.mkdir()
    (source / "naïve, file").write_text("content")
    here = {"cwd": work, "env": os.environ | {"HOME": str(work)}}
    places = ("--cache-dir", f"~/{cache.name}/", "--log-file", "a log")
    cachefs("mount", f"~/{source.name}/", f"./{target.name}/", *places, **here)

    assert (target / "naïve, file").read_text() == "content"
    status = report("status", target.name, **here)
    assert status["source"] == mounts_at(target)[0]["source"] == str(source)
    assert (status["mountpoint"], status["cache_dir"]) == (str(target), str(cache))
    assert status["log_file"] == str(work / "a log")
    assert [entry["path"] for entry in report("ls", ".", cwd=target)] == [
        str(target / "naïve, file")
    ]
    cachefs("unmount", f"{target.name}/", **here)
    assert mounts_at(target) == []


@pytest.mark.parametrize(
    ("source", "target", "cache"),
    [
        ("outer", "outer/inner", "apart"),
        ("outer/inner", "outer", "apart"),
        ("outer", "apart", "outer/inner"),
        ("outer/inner", "apart", "outer"),
        ("apart", "outer", "outer/inner"),
        ("apart", "outer/inner", "outer"),
    ],
)
def test_nested_paths_work_or_are_refused_with_the_reason(point, work, source, target, cache):
    for name in ("outer/inner", "apart"):
        (work / name).mkdir(parents=True)
    source, target, cache = work / source, work / target, work / cache
    (source / "file").write_text("content")
    places = ("--cache-dir", cache, "--log-file", work / "log")
    done = cachefs("mount", source, target, *places, check=False, timeout=30)
    if done.returncode:
        assert re.search("inside|contain", done.stderr), done.stderr
        assert mounts_at(target) == []
    else:
        assert report("warm", target, timeout=30)["errors"] == []
        assert (target / "file").read_text() == "content"
        cachefs("unmount", target, timeout=30)
    assert (source / "file").read_text() == "content"


@pytest.mark.parametrize(
    ("size", "ttl", "capacity"),
    [
        ("50G", "30", 50 * GIB),
        ("50GB", "30s", 50 * GIB),
        ("50 GiB", "5m", 50 * GIB),
        ("1.5t", "inf", 1536 * GIB),
        ("80%", "0.5", 0.8 * 2048 * GIB),
    ],
)
def test_sizes_and_times_are_understood_as_typed(attach, tree, point, work, size, ttl, capacity):
    (work / "disk").mkdir()
    attach("-t", "tmpfs", "-o", "size=2048g", "tmpfs", work / "disk")
    places = ("--cache-dir", work / "disk/cache", "--log-file", work / "log")
    cachefs("mount", tree, point, *places, "--cache-size", size, "--ttl", ttl)
    assert report("status", point)["capacity_bytes"] == pytest.approx(capacity, abs=MIB)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--cache-size", "lots"),
        ("--cache-size", "-5G"),
        ("--cache-size", "4K"),
        ("--cache-size", "120%"),
        ("--min-free", ""),
        ("--ttl", "nan"),
        ("--source-timeout", "5 parsecs"),
        ("--bandwidth", "fast"),
        ("--cache-dir", "/ssd0/cache,/ssd1/cache"),
        ("--metrics", "127.0.0.1:99999"),
        ("--protect-count", "-1"),
    ],
)
def test_a_bad_value_gets_a_message_that_names_the_flag(tree, point, places, flag, value):
    assert flag in refusal("mount", tree, point, *places, f"{flag}={value}", code=2)
    assert mounts_at(point) == []


def test_a_path_that_cannot_serve_is_named_in_the_error(tree, point, places, work):
    missing, file = work / "missing", tree / "readme"
    for culprit, args in (
        (missing, (missing, point)),
        (file, (file, point)),
        (file, (tree, file)),
        (file, (tree / "train", point, "--cache-dir", file / "cache")),
        ("cache_sise", (tree, point, "-o", "cache_sise=1G")),
    ):
        others = places[2:] if "--cache-dir" in args else places
        done = cachefs("mount", *others, *args, check=False, env=os.environ | {"COLUMNS": "300"})
        assert done.returncode in (1, 2)
        assert str(culprit) in done.stderr
        assert mounts_at(point) == []


def test_commands_refuse_a_path_that_is_not_in_a_cachefs_mount(attach, point):
    attach("-t", "tmpfs", "tmpfs", point)
    for command in ("unmount", "status", "flush", "warm"):
        assert str(point) in refusal(command, point)
    assert len(mounts_at(point)) == 1


def test_help_lists_every_command_and_has_examples():
    overview = cachefs("--help").stdout
    assert set(COMMANDS.split()) <= set(re.findall(r"\w+", overview))
    assert re.search(r"cachefs mount +[/~]", overview + cachefs("mount", "--help").stdout)


def test_flags_come_from_variables_and_the_command_line_wins(tree, point, work):
    variables = {
        "CACHEFS_CACHE_DIR": str(work / "from-variable"),
        "CACHEFS_LOG_FILE": str(work / "log"),
        "CACHEFS_CACHE_SIZE": "64M",
        "CACHEFS_MIN_FREE": "0",
        "CACHEFS_READ_ONLY": "1",
        "CACHEFS_NO_FAST_PATH": "1",
    }
    cachefs("mount", tree, point, "--cache-size", "32M", env=os.environ | variables)
    status = report("status", point)
    assert status["cache_dir"] == variables["CACHEFS_CACHE_DIR"]
    assert (status["read_only"], status["read_path"]) == (True, "python")
    assert status["capacity_bytes"] == 32 * MIB


def test_bandwidth_caps_fetching(tree, point, places):
    cachefs("mount", tree, point, *places, "--bandwidth", "4MB/s")
    started = time.monotonic()
    check(point, tree, TRAIN)
    # 8 MiB at 4 MiB/s, less one second's worth that may come as a burst.
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("flag", ["bypass", "protect", "immutable"])
def test_a_bad_glob_is_named_however_it_arrives(tree, point, places, work, flag):
    glob, mounting = "[a-Z]*.log", ("mount", tree, point, *places)
    variable = os.environ | {f"CACHEFS_{flag.upper()}": f"*.tmp {glob}"}
    for said in (
        refusal(*mounting, f"--{flag}", "*.tmp", f"--{flag}", glob, code=2),
        refusal(*mounting, env=variable, code=2),
        refusal(tree, point, "-o", f"ro,{flag}={glob},log_file={work}/log", code=2),  # from fstab
        refusal("run", tree, *places, f"--{flag}={glob}", "--", "true", code=2),
    ):
        assert f"--{flag}" in said and glob in said
    assert not (work / "log").exists()


@pytest.mark.parametrize(
    "glob", ["ckpt[0-9.pt", "step[[:digit:]].pt", "./", "a\\", "", "*.{pt,ckpt}"]
)
def test_a_glob_that_would_protect_nothing_is_refused(tree, point, places, glob):
    said = refusal("mount", tree, point, *places, "--protect", glob, code=2)
    assert "--protect" in said and glob in said
