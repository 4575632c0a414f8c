"""Attaching and detaching a FUSE mount: by system call as root, through fusermount3 otherwise."""

import errno
import os
import shutil
import socket
import subprocess
from pathlib import Path

from cachefs.config import FS_TYPE, Config
from cachefs.errors import GONE, REFUSED, UserError, cause, tolerate
from cachefs.system import confinement, mounts, processes, syscalls
from cachefs.system.mounts import MountInfo

# A reply to a read has to fit the socket between pyfuse3 and the fast path.
MAX_READ = 128 << 10
_CAP_SYS_ADMIN = 21


def has_sys_admin() -> bool:
    status = Path("/proc/self/status").read_text(errors="replace")
    return bool(int(status.partition("CapEff:")[2].split()[0], 16) >> _CAP_SYS_ADMIN & 1)


def attach(config: Config) -> int:
    """Mount, and return the descriptor on which the kernel's requests arrive."""
    # Not default_permissions: the source judges each access, and may allow what a mode denies.
    options = [f"max_read={MAX_READ}"] + ["allow_other"] * config.shared
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        raise UserError(f"cannot open /dev/fuse: {cause(error)}; see `cachefs doctor`") from None
    if not has_sys_admin():
        os.close(device)
        return _attach_with_helper(config, options)
    options += [f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"]
    flags = syscalls.MS_NOSUID | syscalls.MS_NODEV
    flags |= syscalls.MS_RDONLY * config.read_only | syscalls.MS_NOEXEC * config.noexec
    try:
        syscalls.mount(
            bytes(config.source), bytes(config.mountpoint), FS_TYPE, flags, ",".join(options)
        )
    except OSError as error:
        raise UserError(f"cannot mount on {config.mountpoint}: {cause(error)}") from None
    return device


def detach(mount: MountInfo, force: bool = False, lazy: bool = False) -> None:
    """`force` also fails every request that waits. Raises EBUSY if neither flag is set."""
    if has_sys_admin():
        flags = syscalls.MNT_FORCE * force | syscalls.MNT_DETACH * (force or lazy)
        syscalls.umount(mount.path, flags)
        return
    if force:
        with tolerate(GONE | REFUSED):
            connection = mount.device.partition(":")[2]
            Path("/sys/fs/fuse/connections", connection, "abort").write_text("1")
    done = _run_helper("-uz" if force or lazy else "-u", "--", mount.path)
    if not done.returncode:
        return
    # The helper has one exit status for all failures. With a mount that it may end, one is left.
    obstacle = confinement.obstacle(Path(os.fsdecode(mount.path)))
    may_end = not obstacle and mount.owner == os.getuid() and mounts.holding(mount.path) == mount
    if may_end and not (force or lazy):
        raise OSError(errno.EBUSY, done.stderr.strip())
    raise UserError(_explained(done.stderr, obstacle))


def _explained(complaint: str, obstacle: str | None) -> str:
    return f"{obstacle} ({complaint.strip()})" if obstacle else complaint.strip()


def _run_helper(*args: str | bytes, channel: int | None = None) -> subprocess.CompletedProcess[str]:
    if not (helper := shutil.which("fusermount3")):
        raise UserError("fusermount3 is missing: install the fuse3 package")
    return subprocess.run(
        [helper, *args],
        env=os.environ | {"LC_ALL": "C"} | ({"_FUSE_COMMFD": str(channel)} if channel else {}),
        pass_fds=[channel] if channel else [],
        group=processes.group_for_child(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _attach_with_helper(config: Config, options: list[str]) -> int:
    name = str(config.source).replace("\\", "\\\\").replace(",", "\\,")
    options += ["nosuid", "nodev", f"subtype={FS_TYPE.removeprefix('fuse.')}", f"fsname={name}"]
    options += ["ro"] * config.read_only + ["noexec"] * config.noexec
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            target = bytes(config.mountpoint)
            done = _run_helper("-o", ",".join(options), "--", target, channel=theirs.fileno())
        if done.returncode:
            reason = _explained(done.stderr, confinement.obstacle(config.mountpoint))
            raise UserError(f"cannot mount on {config.mountpoint}: {reason}")
        device = socket.recv_fds(ours, 1, 1)[1][0]
    os.set_inheritable(device, False)
    return device
