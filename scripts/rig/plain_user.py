"""Letting a user who is not root run cachefs and mount. It needs a private mount namespace."""

import compileall
import contextlib
import ctypes
import importlib.util
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# The virtual environment may lie in a folder that is closed to other users.
OPEN_PYTHON = os.path.realpath(sys.executable)
# fusermount3 wants a user with an account.
NOBODY = 65534
AS_NOBODY = {"user": NOBODY, "group": NOBODY, "extra_groups": []}  # options for a subprocess

_CAPABILITY_VERSION_3 = 0x20080522
_PR_GET_SECUREBITS, _PR_SET_SECUREBITS, _SECBIT_NOROOT = 27, 28, 1


@contextlib.contextmanager
def _mounted(*arguments: object) -> Iterator[None]:
    subprocess.run(["mount", *arguments], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", arguments[-1]], check=True)


@contextlib.contextmanager
def open_install(public: Path) -> Iterator[dict[str, object]]:
    """Yields the options of `rig.mounts.cachefs` that run it from a copy in `public`."""
    package = Path(importlib.util.find_spec("cachefs").origin).parent
    dependencies = Path(importlib.util.find_spec("trio").origin).parents[1]
    shutil.copytree(package, public / "lib/cachefs")
    compileall.compile_dir(public / "lib", quiet=1)
    subprocess.run(["chmod", "-R", "a+rX", public / "lib"], check=True)
    (site := public / "site-packages").mkdir()  # dill tells installed modules by this name
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{public}/lib:{site}", "HOME": str(public)}
    with _mounted("--bind", "-o", "ro", dependencies, site):
        yield {"env": env, "cwd": public, "python": OPEN_PYTHON}


@contextlib.contextmanager
def fuse_device(folder: Path, mode: int = 0o666) -> Iterator[None]:
    """Give /dev/fuse a node of our own, in an empty folder."""
    with _mounted("-t", "tmpfs", "tmpfs", folder):
        os.mknod(folder / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        (folder / "fuse").chmod(mode)
        with _mounted("--bind", folder / "fuse", "/dev/fuse"):
            yield


@contextlib.contextmanager
def no_capabilities() -> Iterator[None]:
    """Root keeps its uid, but this thread and the programs that it starts can mount nothing."""
    libc = ctypes.CDLL(None, use_errno=True)

    def checked(result: int) -> int:
        if result < 0:
            raise OSError(ctypes.get_errno(), "cannot change capabilities")
        return result

    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, of each half
    checked(libc.capget(header, held))
    dormant = (ctypes.c_uint32 * 6)(0, held[1], 0, 0, held[4], 0)
    bits = checked(libc.prctl(_PR_GET_SECUREBITS, 0, 0, 0, 0))
    checked(libc.prctl(_PR_SET_SECUREBITS, bits | _SECBIT_NOROOT, 0, 0, 0))
    checked(libc.capset(header, dormant))
    try:
        yield
    finally:
        checked(libc.capset(header, held))
        checked(libc.prctl(_PR_SET_SECUREBITS, bits, 0, 0, 0))


def become(uid: int) -> None:
    """For good, so only in a process of its own."""
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
