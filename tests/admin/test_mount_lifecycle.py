"""Every way in which a mount begins and ends."""

import errno
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from adminkit import CAROL, NOBODY, TRAIN, attempt, check, mounts_at, refusal

from rig.mounts import CACHEFS, Mount, cachefs, is_running, report, wait_until


@pytest.mark.parametrize("flags", [(), ("--no-fast-path",)], ids=" ".join)
def test_mount_names_its_read_path_and_umount_and_fusermount3_end_it(mount, tree, flags):
    mounted = mount(*flags, source=tree)
    status = mounted.status()
    assert (status["read_path"] == "python") == bool(flags)
    assert status["read_path"] == "passthrough" or status["read_path_reason"] in mounted.output
    assert status["read_path"] in mounted.output.lower()

    def end_with(*command):
        check(mounted.path, tree, TRAIN)
        subprocess.run([*command, mounted.path], check=True, timeout=30)
        wait_until(lambda: not is_running(mounted.pid), "the daemon to exit")
        assert mounts_at(mounted.path) == []

    end_with("umount")
    assert mounted.start().status()["cached_files"] == len(TRAIN)
    end_with("fusermount3", "-u")


def test_a_busy_unmount_fails_and_names_the_processes(mount, tree, spawn):
    mounted = mount(source=tree)
    with (mounted / "readme").open() as file:
        reader = spawn(["sleep", "120"], stdin=file)
    resident = spawn(["sleep", "120"], cwd=mounted / "train")
    bystander = spawn(["sleep", "120"], cwd=tree)

    numbers = set(map(int, re.findall(r"\b\d+\b", refusal("unmount", mounted.path))))
    assert {reader.pid, resident.pid} <= numbers
    assert bystander.pid not in numbers
    check(mounted.path, tree, ["readme"])

    mounted.run("unmount", "--force", mounted.path)
    assert mounts_at(mounted.path) == []
    wait_until(lambda: not is_running(mounted.pid), "the daemon to exit")


def test_a_dead_mount_is_cleared_by_mount_and_by_unmount(mount, tree):
    mounted = mount(source=tree)
    mounted.kill()
    with pytest.raises(OSError) as failure:
        os.listdir(mounted.path)
    assert failure.value.errno == errno.ENOTCONN
    assert str(mounted.path) in refusal("status", mounted.path)

    mounted.start()
    assert len(mounts_at(mounted.path)) == 1
    check(mounted.path, tree, ["readme"])
    mounted.kill()
    mounted.run("unmount", mounted.path)
    assert mounts_at(mounted.path) == []


@pytest.mark.parametrize(
    ("ending", "flags", "service"),
    [
        (signal.SIGINT, [], {}),
        (signal.SIGTERM, ["--no-fast-path"], {}),
        (signal.SIGTERM, [], {"NOTIFY_SOCKET": "@cachefs-test-nobody-listens"}),
    ],
    ids=["SIGINT", "SIGTERM-python", "systemctl-stop"],
)
def test_a_signal_waits_for_an_open_file_unless_systemd_sent_it(
    tree, point, places, spawn, ending, flags, service
):
    daemon = spawn(
        [*CACHEFS, "mount", tree, point, "--foreground", *places, *flags],
        stderr=subprocess.PIPE,
        env=os.environ | service,
        # A test run in the background of a shell starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: mounts_at(point), "the mount")
    check(point, tree, TRAIN)
    with (point / "readme").open() as file:
        holder = spawn(["sleep", "120"], stdin=file)
    daemon.send_signal(ending)
    if not service:
        assert any(b"stays until" in line for line in daemon.stderr)
        check(point, tree, TRAIN)
        holder.kill()
    errors = daemon.communicate(timeout=30)[1]
    assert daemon.returncode == 0
    assert b"Traceback" not in errors
    assert mounts_at(point) == []


def test_a_second_mount_on_one_cache_or_one_mount_point_is_refused(mount, tree, point, work):
    mounted = mount(source=tree)
    check(mounted.path, tree, TRAIN)
    log = ("--log-file", work / "second.log")
    (work / "alias").symlink_to(mounted.cache)
    assert "in use" in refusal("mount", tree, point, "--cache-dir", work / "alias", *log)
    assert mounts_at(point) == []
    again = refusal("mount", tree, mounted.path, "--cache-dir", work / "other", *log)
    assert str(mounted.path) in again
    assert len(mounts_at(mounted.path)) == 1
    assert mounted.status()["cached_files"] == len(TRAIN)


def test_root_mounts_twice_with_no_flags_and_status_lists_both(fresh_var, tree, point, work):
    (work / "second").mkdir()
    cachefs("mount", tree, point)
    cachefs("mount", tree / "train", work / "second")
    check(point, tree, TRAIN)
    listed = {status["mountpoint"]: status for status in report("status")}
    first, second = listed[str(point)], listed[str(work / "second")]
    assert first["cache_dir"] != second["cache_dir"]
    assert Path(first["cache_dir"]).is_relative_to("/var/cache")
    assert Path(first["log_file"]).is_relative_to("/var/log")
    table = cachefs("status", env=os.environ | {"COLUMNS": "200"}).stdout
    assert str(point) in table and str(work / "second") in table

    cachefs("unmount", point)
    cachefs("mount", tree, point)
    assert report("status", point)["cached_files"] == len(TRAIN)


def open_in(user, path):
    """A process of that user that has the file open, and prints it when it gets a line."""
    command = ["sh", "-c", 'exec 3< "$0"; echo; read line; cat <&3', path]
    ids = {"user": user.uid, "group": user.gid, "extra_groups": []}
    process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **ids)
    process.stdout.read(1)
    return process


def test_a_plain_user_mounts_with_no_flags(fresh_var, fuse_device, as_user, tree, point):
    fuse_device(0o666)
    os.chown(point, NOBODY.uid, NOBODY.gid)
    user = as_user(NOBODY)
    said = cachefs("mount", tree, point, **user).stdout
    steps = [("read", name) for name in (*TRAIN, *TRAIN, "secret")]
    assert attempt(NOBODY, point, *steps) == attempt(NOBODY, tree, *steps)
    assert attempt(CAROL, point, ("read", "readme")) == ["EACCES"]

    status = report("status", point, **user)
    assert status["read_path"] == "fast"
    assert status["read_path_reason"] in said
    assert status["cached_files"] == len(TRAIN)
    assert os.stat(status["cache_dir"]).st_uid == NOBODY.uid
    assert report("flush", point / TRAIN[0], **user)["freed_files"] == 1

    with open_in(NOBODY, point / TRAIN[1]) as reader:
        os.kill(status["pid"], signal.SIGKILL)
        assert reader.communicate(b"\n", timeout=60)[0] == (tree / TRAIN[1]).read_bytes()
    assert report("status", point, **user)["restarts"] == 1
    Mount(tree, point, point, **user).adopt().kill()
    cachefs("mount", tree, point, **user)
    assert attempt(NOBODY, point, *steps) == attempt(NOBODY, tree, *steps)
    cachefs("unmount", point, **user)
    assert mounts_at(point) == []


def test_a_user_who_may_not_use_fuse_is_told_how_to_mend_it(
    fresh_var, fuse_device, as_user, tree, point
):
    fuse_device(0o600)
    os.chown(point, NOBODY.uid, NOBODY.gid)
    assert "/dev/fuse" in refusal("mount", tree, point, **as_user(NOBODY))
    failed = [
        found for found in report("doctor", check=False, **as_user(NOBODY)) if not found["ok"]
    ]
    assert any("/dev/fuse" in found["detail"] + found["fix"] for found in failed)
    assert all(found["fix"] for found in failed)
