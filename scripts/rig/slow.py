"""A stand-in for a NAS: a FUSE mirror of a folder with latency, bandwidth, counters and faults."""

import contextlib
import enum
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from dataclasses import astuple, dataclass
from pathlib import Path

# In the order of `enum op` in slowfs.h.
OPS = (
    *("lookup", "getattr", "open", "read", "write", "readdir", "flush", "fsync", "create"),
    *("setattr", "mkdir", "unlink", "rmdir", "rename", "link", "symlink", "readlink", "xattr"),
    *("access", "statfs", "seek", "lock", "copy"),
)
_NEED_NO_RIGHTS = {
    *("getattr", "read", "write", "flush", "fsync", "readlink", "statfs", "seek", "lock", "copy"),
}
_PREBUILT = Path(__file__).with_name("slowfs")  # only in a wheel
_Rule = enum.IntEnum("_Rule", "HANG FAIL FAIL_AFTER SHORT DENY ALLOW", start=0)


@dataclass(frozen=True)
class Counters:
    read_bytes: int
    written_bytes: int
    reads: int
    writes: int
    opens: int
    lookups: int
    getattrs: int
    readdirs: int
    fsyncs: int
    locks: int
    copied_bytes: int
    late_stamps: int
    # Stats after a write. NFS would send what it had gathered, and wait for the server's disk.
    stat_flushes: int
    calls: int  # round trips of every kind, as nfsstat counts them
    faults: int  # how often a request was held up, failed, cut short or denied
    open_files: int


@dataclass(frozen=True)
class Traits:
    """What real servers do and a local disk does not. In the order of read_traits in slowtraits.c.

    For a server that refuses locks, turn on `server_locks` and fail "lock". FUSE cannot carry an
    errno of 512 or more: see seccomp.py for that.
    """

    no_acls: bool = False  # NFSv4: asking for a POSIX ACL gives EOPNOTSUPP
    ignore_case: bool = False  # SMB: all spellings of an ASCII name are one file
    made_up_inodes: bool = False  # SMB's noserverino: a number lasts until the file is forgotten
    server_locks: bool = False  # locks are taken on the backing file, and not in this mount alone
    # SMB: a range lock ends at any close by the process that took it. It also keeps out the writes
    # of other processes through that open file, as it does while no other machine has the file.
    process_locks: bool = False
    server_copy: bool = False  # copy_file_range moves no data over the link
    # NFS's nordirplus: a listing leaves the attributes that the client holds as they are.
    no_readdirplus: bool = False
    clock_ahead: int = 0  # seconds, negative for a clock that is behind
    stamp_delay: float = 0.0  # this many seconds after each write, its file's mtime moves again


def _mask(ops: str) -> int:
    names = OPS if ops == "all" else {name.strip() for name in ops.split(",")}
    return sum(1 << OPS.index(name) for name in names)


def needed_tools() -> list[str]:
    return ["fusermount3"] if _PREBUILT.exists() else ["cc", "pkg-config", "fusermount3"]


@functools.cache
def _server() -> Path:
    """The server's program, compiled once for each user and each state of its source."""
    if _PREBUILT.exists():
        return _PREBUILT
    sources = sorted(Path(__file__).parent.glob("slow*.[ch]"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = Path(tempfile.gettempdir(), f"cachefs-rig-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    program = folder / f"slowfs-{digest[:16]}"
    if not program.exists():
        fuse = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
        draft = program.with_suffix(f".{os.getpid()}")
        code = [path for path in sources if path.suffix == ".c"]
        compiler = ["cc", "-std=gnu2x", "-O2", "-Wall", "-pthread"]
        subprocess.run([*compiler, "-o", draft, *code, *fuse.split()], check=True)
        draft.replace(program)
    return program


class SlowSource:
    """Serves `backing` at `path`.

    Each request that a NAS client would send takes `latency` seconds, and all data shares one link
    of `bandwidth` bytes a second (0: no cap). Started by root, it is open to all users, and serves
    each request with its caller's identity. Every open drops the file's pages, so the counters show
    what crossed the link.

    In faults, `ops` is "all" or names from OPS with commas between them, and `match` is a part of
    the path from the source's root, such as "/train/a.h5". `traits` are fields of Traits. The mount
    table shows it as fuse.`kind`, which is how cachefs tells what it cannot see from calls.
    """

    def __init__(
        self,
        backing: Path,
        path: Path,
        *,
        latency: float = 0.0,
        bandwidth: float = 0.0,
        attr_timeout: float = 0.0,
        squash_root: bool = False,
        kind: str = "slowfs",
        **traits: float,
    ):
        self.backing, self.path = backing, path
        self.latency, self.bandwidth = latency, bandwidth
        switches = " ".join(f"{value:g}" for value in astuple(Traits(**traits)))
        self._settings = [str(attr_timeout), str(int(squash_root)), switches, f"-osubtype={kind}"]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> "SlowSource":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> "SlowSource":
        self.path.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [_server(), self.backing, self.path, *self._settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.set_link()
        device = self.path.stat().st_dev
        # Only root can raise the kernel's 128 KiB a read to the 1 MiB that NFS mounts use.
        with contextlib.suppress(OSError):
            settings = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}")
            (settings / "read_ahead_kb").write_text("1024")
        self.reset()
        return self

    def kill(self) -> None:
        """The server dies and leaves an empty folder. start() brings it back."""
        if process := self._process:
            self._process = None
            with process:
                process.kill()
            unmount = ["fusermount3", "-uz"] if os.geteuid() else ["umount", "-lc"]
            subprocess.run([*unmount, self.path], capture_output=True)

    # The server holds no state that an orderly end would save.
    stop = kill

    def set_link(self, latency: float | None = None, bandwidth: float | None = None) -> None:
        self.latency = self.latency if latency is None else latency
        self.bandwidth = self.bandwidth if bandwidth is None else bandwidth
        self._ask(f"link {round(self.latency * 1e9)} {round(self.bandwidth)}")

    def counters(self) -> Counters:
        return self._ask("count")

    def reset(self) -> None:
        """Zero the counters, except open_files."""
        self._ask("reset")

    def hang(self, ops: str = "all", match: str = "") -> None:
        """Such requests wait until heal(), or until their caller is killed."""
        self._add(_Rule.HANG, ops, match)

    def fail(
        self,
        errno: int,
        ops: str = "all",
        match: str = "",
        times: int | None = None,
        after: bool = False,
        offset: int = 0,
    ) -> None:
        """Such requests fail: `after` they were applied, and reads only if they reach `offset`.

        The kernel itself retries a failed read-ahead, so one failed read() can use several `times`.
        """
        self._add(_Rule.FAIL_AFTER if after else _Rule.FAIL, ops, match, errno, times, offset)

    def short_reads(self, times: int | None = None) -> None:
        """Files opened from now on return half of the bytes that a read asks for."""
        self._add(_Rule.SHORT, "read", "", times=times)

    def deny(self, uid: int, match: str) -> None:
        """Refuse this user whatever the mode says. As with mode 000, stat still works."""
        self._add(_Rule.DENY, ",".join(set(OPS) - _NEED_NO_RIGHTS), match, uid)

    def allow(self, uid: int, match: str) -> None:
        """Let this user in whatever the mode says."""
        self._add(_Rule.ALLOW, "all", match, uid)

    def heal(self, ops: str = "all") -> None:
        """End all faults, denials and allowances of such requests."""
        self._ask(f"heal {_mask(ops)}")

    def _add(
        self,
        rule: _Rule,
        ops: str,
        match: str,
        value: int = 0,
        times: int | None = None,
        offset: int = 0,
    ) -> None:
        turns = -1 if times is None else times
        self._ask(f"rule {rule.value} {_mask(ops)} {value} {turns} {offset} {match}")

    def _ask(self, command: str) -> Counters:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise RuntimeError("the slow source is not running")
        with self._lock:
            process.stdin.write(os.fsencode(command) + b"\0")
            answer = process.stdout.readline()
        if not answer:
            raise RuntimeError(f"the slow source at {self.path} exited with {process.wait()}")
        return Counters(*map(int, answer.split()))
