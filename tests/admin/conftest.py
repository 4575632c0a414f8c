"""A settled dataset, and mounts made by hand."""

import contextlib
import random
import subprocess
from pathlib import Path

import pytest
from adminkit import SIZES, mount_table

from admin.plain_users import as_user, fuse_device, public  # noqa: F401
from rig.mounts import cachefs, settle


@pytest.fixture(scope="session")
def tree(public):  # noqa: F811
    """Files that no test changes, so that only the first waits for them to settle."""
    folder = public / "tree"
    for name, size in SIZES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(name).randbytes(size))
    (folder / "link").symlink_to("readme")
    (folder / "secret").chmod(0o600)
    settle(folder)
    return folder


@pytest.fixture
def fresh_var(attach, local_disk):
    """Empty default places for caches and logs."""
    attach("-t", "tmpfs", "-o", "mode=755,size=256m", "tmpfs", "/var/log")
    local_disk("/var/cache", mode=0o755)
    local_disk("/var/tmp")


@pytest.fixture
def point(privileges, work):
    """An empty mount point. Whatever the test leaves mounted in its folder is unmounted."""
    (work / "point").mkdir()
    yield work / "point"
    for entry in reversed(mount_table()):
        if entry["fstype"] == "fuse.cachefs" and Path(entry["target"]).is_relative_to(work):
            cachefs("unmount", "--force", entry["target"])


@pytest.fixture
def places(work):
    """The flags that keep a mount made by hand away from the default places."""
    return ("--cache-dir", work / "cache", "--log-file", work / "log", "--min-free", "0")


@pytest.fixture
def spawn():
    """subprocess.Popen, for a process that must not outlive the test."""
    with contextlib.ExitStack() as stack:

        def start(command, **options):
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
            stack.callback(process.kill)
            return process

        yield start
