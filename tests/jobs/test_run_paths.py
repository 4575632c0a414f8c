"""What a command sees under `cachefs run`."""

import hashlib
import os
import shlex
from pathlib import Path

import pytest
from jobkit import NO_NAMESPACES, PYTHON

from rig.plain_user import AS_NOBODY

KIND = "findmnt --noheadings --output FSTYPE --target {} | tail -1"
CACHED = "fuse.cachefs"


def digest(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_in_a_namespace_each_source_is_cached_at_its_own_path_for_the_command_alone(node, dataset):
    a, b = dataset / "a", dataset / "b"
    script = f"""{KIND.format(a)}; {KIND.format(b)}; md5sum < {b}/data | cut -c-32; id -u
        echo $CACHEFS_MOUNTPOINT; grep CapEff /proc/self/status | cut -f2
        read _; cat data > /dev/null; cachefs ls data --json"""
    job = node.start_run(a, f"{b}/", a / "../a", "--namespace", "--", "sh", "-ec", script, cwd=a)
    assert [job.hear() for _ in range(6)] == [
        *(CACHED, CACHED, digest(b / "data"), "65534", str(a), "0" * 16)
    ]
    assert len(node.mounts()) == 2
    assert not {a, b} & set(node.mounts())
    assert job.finish("\n") == 0, job.err
    assert f'"cached_bytes": {(a / "data").stat().st_size}' in job.out
    assert node.is_clean()


@pytest.mark.parametrize("who", [{}, dict.fromkeys(AS_NOBODY)], ids=["nobody", "root"])
def test_a_relative_path_from_above_the_source_is_cached(node, dataset, who):
    command = "stat", "--file-system", "--format=%T", f"{dataset.name}/a/data"
    job = node.run(dataset.name, "--namespace", "--", *command, cwd=dataset.parent, **who)
    assert job.out.startswith("fuse")


def test_an_environment_on_the_source_runs_and_nothing_about_a_file_differs(node, source):
    make = f"{PYTHON[0]} -m venv --without-pip env; ln -s {source}/env abs; ln -s ../bin out"
    assert node.start("sh", "-ec", make, cwd=source).finish() == 0
    tool = source / "env/bin/tool"
    tool.write_text(f"""#!{source}/env/bin/python
import os, sys
print(sys.prefix, os.path.realpath(__file__), os.readlink("abs"), os.readlink("out"))
print(os.getcwd(), os.stat(__file__).st_mtime_ns, os.listdir("out"))
""")
    tool.chmod(0o755)
    bare = node.start(tool, cwd=source)
    assert bare.finish() == 0
    for flags in [], ["--namespace"]:
        assert node.run(source, *flags, "--", tool, cwd=source).out == bare.out


def test_bubblewrap_inside_sees_the_cache(node, dataset):
    sandbox = ["bwrap", "--ro-bind", "/", "/", "--proc", "/proc", "--tmpfs", "/mnt"]
    sandbox += ["--bind", dataset, "/mnt/data"]
    script = KIND.format("/mnt/data") + "; md5sum < /mnt/data/a/data"
    out = node.run(dataset, "--namespace", "--", *sandbox, "sh", "-ec", script).out
    assert out.split()[:2] == [CACHED, digest(dataset / "a/data")]
    assert node.is_clean()


def test_a_run_inside_a_run_uses_its_mount_and_a_trap_may_call_status_and_unmount(node, source):
    script = f"cachefs status {source} && cachefs unmount {source} && {KIND.format(source)}"
    job = node.run(source, "--no-preload", "--", "cachefs", "run", source, "--", "sh", "-c", script)
    assert job.out.split()[-1] == CACHED
    job = node.run(source, "--", "cachefs", "run", source, "--", "sh", "-c", script)
    assert "ends with the command" in job.out
    assert node.is_clean()


def test_at_gives_an_ordinary_mount_point(node, dataset, work):
    script = f'echo "$CACHEFS_MOUNTPOINT"; md5sum < {work}/at/a/data; {KIND.format(dataset)}'
    out = node.run(dataset, "--at", "at", "--", "sh", "-ec", script).out.split()
    assert out[:2] == [f"{work}/at", digest(dataset / "a/data")] and out[-1] != CACHED

    script = 'echo "$CACHEFS_MOUNTPOINT_2"; md5sum < "$CACHEFS_MOUNTPOINT_2/data"'
    out = node.run(dataset / "a", dataset / "b", "--at", "at", "--", "sh", "-ec", script).out
    assert out.split()[:2] == [f"{work}/at/b", digest(dataset / "b/data")]
    assert node.is_clean()


def test_a_mount_that_was_at_the_place_before_stays(node, dataset):
    assert node.start("cachefs", "mount", dataset, "at").finish() == 0
    node.run(dataset, "--at", "at", "--", "test", "-f", "at/a/data")
    assert len(node.mounts()) == 1


def test_with_no_user_namespaces_it_says_so_and_names_the_mount_point(node, dataset):
    script = 'echo "$CACHEFS_MOUNTPOINT"; md5sum < "$CACHEFS_MOUNTPOINT/a/data"'
    job = node.run(dataset, "--namespace", "--", "sh", "-ec", script, **NO_NAMESPACES)
    point, md5, _ = job.out.split()
    assert md5 == digest(dataset / "a/data")
    assert point != str(dataset) and point in job.err
    assert "user namespaces" in job.err and "$CACHEFS_MOUNTPOINT" in job.err
    assert node.is_clean()


def test_deleting_the_folders_around_the_mount_point_spares_the_source(node, source):
    assert node.start("touch", source / "precious").finish() == 0
    job = node.start_run(source, "--", "sh", "-c", "echo up; read _")
    job.hear()
    (point,) = node.mounts()
    assert node.start("test", "-f", point / "precious").finish() == 0
    assert not point.is_relative_to("/var/tmp/cachefs-65534")
    finder = node.start("find", point.parent, "-name", "precious", "-delete")
    assert finder.finish() != 0
    assert os.listdir(source) == ["precious"]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("source true", 2, "after --"),
        ("source --", 2, "after --"),
        ("-- true", 2, "SOURCE"),
        ("source --ttl soon -- true", 2, "--ttl"),
        ("missing -- true", 125, "missing does not exist"),
        ("source --summary missing/s.json -- touch ran", 125, "--summary"),
        ("source --at '' -- touch ran", 125, "empty"),
        ("source -- no-such-program", 127, "no-such-program"),
        ("source -- /etc/passwd", 126, "Permission denied"),
        ("source -o ro -- touch source/new", 1, "Read-only"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(node, arguments, code, cause):
    assert cause in node.run(*shlex.split(arguments), code=code).err
    assert node.is_clean()
    assert not Path(node.work, "ran").exists()


def test_a_safeguard_that_an_existing_mount_lacks_is_refused(node, source):
    assert node.start("cachefs", "mount", source, "at", "--protect", "*.pt").finish() == 0
    for flags in ["--read-only"], ["--protect", "*.ckpt"]:
        assert flags[0] in node.run("at", *flags, "--", "touch", "at/new", code=125).err
    assert os.listdir(source) == []
    node.run("at", "--protect", "*.pt", "--", "true")
    node.run(source, "--read-only", "--", "cachefs", "run", source, "--read-only", "--", "true")
