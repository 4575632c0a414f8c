"""A settled dataset, an environment for other users, and mounts made by hand."""

import compileall
import contextlib
import importlib.util
import os
import random
import shutil
import stat
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest
from adminkit import OPEN_PYTHON, SIZES, mount_table

from rig.mounts import cachefs, settle


@pytest.fixture(scope="session")
def public():
    path = Path(tempfile.mkdtemp(prefix="cachefs-admin-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="session")
def tree(public):
    """Files that no test changes, so that only the first waits for them to settle."""
    folder = public / "tree"
    for name, size in SIZES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(name).randbytes(size))
    (folder / "link").symlink_to("readme")
    (folder / "secret").chmod(0o600)
    settle(folder)
    return folder


@pytest.fixture(scope="session")
def as_user(public):
    """Call with a User to get subprocess options. The checkout may be closed to that user."""
    package = Path(importlib.util.find_spec("cachefs").origin).parent
    shutil.copytree(package, public / "lib/cachefs")
    compileall.compile_dir(public / "lib", quiet=1)
    subprocess.run(["chmod", "-R", "a+rX", public / "lib"], check=True)
    (site := public / "site").mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", sysconfig.get_path("platlib"), site], check=True)

    def options(user, **variables):
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": f"{public}/lib:{site}",
            "HOME": str(public),
        }
        return user.options | {"env": env | variables, "cwd": public, "python": OPEN_PYTHON}

    yield options
    subprocess.run(["umount", "--lazy", site], check=True)


@pytest.fixture
def fresh_var(attach):
    """Empty default places for caches and logs."""
    for folder in ("/var/cache", "/var/log"):
        attach("-t", "tmpfs", "-o", "mode=755,size=256m", "tmpfs", folder)
    attach("-t", "tmpfs", "-o", "mode=1777,size=256m", "tmpfs", "/var/tmp")


@pytest.fixture
def fuse_device(attach, work):
    """Call with a mode to give /dev/fuse a node of this test's own."""

    def replace(mode):
        folder = Path(tempfile.mkdtemp(dir=work))
        attach("-t", "tmpfs", "tmpfs", folder)
        os.mknod(folder / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        (folder / "fuse").chmod(mode)
        attach("--bind", folder / "fuse", "/dev/fuse")

    return replace


@pytest.fixture
def point(work):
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
