"""What a site does to FUSE: AppArmor, and request timeouts.

cachefs is pointed at stand-ins for the site's files, so the machine keeps its settings.
"""

import contextlib
import errno
import fcntl
import json
import os

import pytest
from adminkit import NOBODY, refusal

from rig.mounts import cachefs, descriptors_under, settle, wait_until

PROFILE = """
@{fuse_types} = {fuse,fuse.*,fuseblk,fusectl}
profile fusermount3 /usr/bin/fusermount3 {
  mount fstype=@{fuse_types} options=(nosuid,nodev) options in (ro,rw) -> @{HOME}/**/,
  mount fstype=@{fuse_types} options=(nosuid,nodev) options in (ro,rw) -> /mnt/{,**/},
  mount fstype=@{fuse_types} options=(nosuid,nodev) options in (ro,rw) -> @{run}/user/@{uid}/**/,
  mount fstype=fuse options=(nosuid,nodev,rw) /dev/fuse -> /var/tmp/**/,
  umount /tmp/**/,
}
"""


@pytest.fixture
def site(work, monkeypatch):
    """Call with a module of cachefs.system, and the paths to give its constants."""
    (folder := work / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")

    def redirect(module, **paths):
        lines = ["from pathlib import Path", f"from cachefs.system import {module}"]
        lines += [f"{module}.{name} = Path({str(path)!r})" for name, path in paths.items()]
        (folder / "sitecustomize.py").write_text("\n".join(lines))

    return redirect


@pytest.fixture
def apparmor(site, work):
    """Ubuntu's profile, less its rule for /tmp, where the tests mount."""
    (profile := work / "profile").write_text(PROFILE)
    (enabled := work / "enabled").write_text("Y\n")
    site("confinement", _PROFILE=profile, _IS_ENABLED=enabled, _SWITCHED_OFF=work / "disabled")


@pytest.fixture
def plain(as_user, fuse_device, work):
    fuse_device(0o666)
    os.chown(work, NOBODY.uid, NOBODY.gid)
    path = f"{work}/site:{as_user(NOBODY)['env']['PYTHONPATH']}"
    return lambda **variables: as_user(NOBODY, PYTHONPATH=path, **variables)


@pytest.fixture
def request_timeout(site, work):
    """Call with a sysctl's name and value."""

    def pretend(name, seconds):
        (folder := work / "sysctls/fs/fuse").mkdir(parents=True)
        (folder / name).write_text(f"{seconds}\n")
        site("request_timeout", _SYSCTLS=work / "sysctls")

    return pretend


def finding(check, **options):
    found = json.loads(cachefs("doctor", "--json", check=False, **options).stdout)
    return next((each for each in found if each["check"] == check), None)


def test_a_mount_point_that_apparmor_refuses_is_explained(apparmor, plain, tree, places, work):
    (work / "bin").mkdir()
    helper = work / "bin/fusermount3"
    helper.write_text("#!/bin/sh\necho 'fusermount3: mount failed: Permission denied' >&2; exit 1")
    helper.chmod(0o755)
    options = plain(PATH=f"{work}/bin:/usr/bin:/bin")
    said = refusal("mount", tree, work / "new", *places, **options)
    assert "AppArmor lets fusermount3 mount only under /home/USER, /mnt, /run/user/UID;" in said
    assert "/mnt" in finding("AppArmor", **options)["detail"]
    assert finding("AppArmor") is None  # root needs no helper


@pytest.mark.skipif(not os.path.isdir("/run/user"), reason="it needs /run/user to mount on")
def test_a_jobs_mount_points_lie_where_apparmor_allows(apparmor, plain, attach, tree, places):
    own = attach("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run/user") / str(NOBODY.uid)
    own.mkdir()
    os.chown(own, NOBODY.uid, NOBODY.gid)
    table = cachefs("run", tree, *places, "--", "cat", "/proc/self/mountinfo", **plain()).stdout
    assert f" {own}/.cachefs-jobs-" in table


def test_a_further_source_inside_a_run_is_explained(plain, tree, source, places):
    options = plain()
    inner = (options["python"], "-m", "cachefs", "run", source, *places, "--", "true")
    said = refusal("run", tree, *places, "--namespace", "--", *inner, code=125, **options)
    assert "name all sources in the outer `cachefs run`" in said


def test_a_long_wait_for_a_lock_fails_alone(request_timeout, mount, source):
    request_timeout("max_request_timeout", 1)
    (source / "lock").touch()
    mounted = mount(expect="max_request_timeout")
    with (mounted / "lock").open("w") as holder, (mounted / "lock").open("w") as waiter:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with pytest.raises(OSError) as failure:
            fcntl.flock(waiter, fcntl.LOCK_EX)
        assert failure.value.errno == errno.ENOLCK
        fcntl.flock(holder, fcntl.LOCK_UN)
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the waiter did not get it late
    assert "max_request_timeout" in mounted.status()["job_problem"]
    warning = finding("request timeout")
    assert not warning["ok"] and "fs.fuse.max_request_timeout" in warning["detail"]


def test_calls_on_a_hung_nas_fail_alone(request_timeout, mount, slow, source):
    request_timeout("max_request_timeout", 1)
    nas = slow()
    mounted = mount(source=nas.path, expect="max_request_timeout|source")
    with (mounted / "log").open("wb", buffering=0) as log:
        nas.hang()
        for call in (lambda: log.write(b"line"), (mounted / "other").stat):
            with pytest.raises(TimeoutError):
                call()
        nas.heal()
        wait_until(lambda: not mounted.status()["source_problem"], "the source to be back")
    (mounted / "checkpoint").write_text("weights")
    assert (source / "checkpoint").read_text() == "weights"


@pytest.mark.parametrize("flags", [os.O_RDONLY, os.O_WRONLY])
def test_an_open_that_succeeds_too_late_leaves_nothing_open(
    request_timeout, mount, slow, source, flags
):
    request_timeout("max_request_timeout", 1)
    (source / "file").write_text("content")
    settle(source)
    nas = slow()
    mounted = mount("--ttl=1h", source=nas.path, expect="max_request_timeout|source")
    (mounted / "file").stat()
    nas.reset()
    nas.hang()
    with pytest.raises(TimeoutError):
        os.open(mounted / "file", flags)
    nas.heal()
    wait_until(lambda: nas.counters().opens, "the open to reach the source")
    assert (mounted / "file").read_text() == "content"
    wait_until(lambda: not mounted.status()["open_handles"], "the handle to be released", 10)
    wait_until(lambda: not list(descriptors_under(mounted.pid, nas.path)), "its close", 10)


def test_a_write_that_lands_too_late_shows_to_readers(request_timeout, mount, slow, source):
    request_timeout("max_request_timeout", 1)
    nas = slow()
    mounted = mount("--ttl=1h", source=nas.path, expect="max_request_timeout|source")
    with (mounted / "file").open("w+b", buffering=0) as file:
        file.write(b"old")
        assert os.pread(file.fileno(), 9, 0) == b"old"
        nas.hang()
        with pytest.raises(TimeoutError):
            os.pwrite(file.fileno(), b"new", 0)
        with contextlib.suppress(TimeoutError):
            os.pread(file.fileno(), 9, 0)
        nas.heal()
        wait_until(lambda: (source / "file").read_bytes() == b"new", "the write to land")
        wait_until(lambda: os.pread(file.fileno(), 9, 0) == b"new", "the write to show", 10)


def test_a_sites_default_timeout_gives_way_to_the_longest(request_timeout):
    request_timeout("default_request_timeout", 1)
    assert "13 hours" in finding("request timeout")["detail"]
