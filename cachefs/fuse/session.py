"""The connection to the kernel: the opening handshake, the request loop and notifications."""

import errno
import functools
import os
import select
import socket
import struct
import subprocess

import pyfuse3
import trio

from cachefs.config import Config
from cachefs.errors import EXHAUSTED, GONE, REFUSED, UserError, os_error, tolerate
from cachefs.fuse import notifications
from cachefs.fuse.notifications import MOST_IN_AN_ORDER, NOT_WANTED
from cachefs.fuse.notifier import Notifier
from cachefs.journal import DEVICE, FdStore, Journal, Kind, Note
from cachefs.model import Spawn, Who
from cachefs.native.fast_path import FastPath
from cachefs.native.index import Index
from cachefs.native.wire import IN_HEADER, MAX_REQUEST, MAX_WRITE, OUT_HEADER, to_kernel
from cachefs.system import allotment, fuse_device, mounts, request_timeout
from cachefs.system.mounts import MountInfo
from cachefs.system.threads import retrying

_INIT_IN = struct.Struct("=IIIII")
_INIT_OUT = struct.Struct("=IIIIHHIIHHIIH22x")
_INIT = 26
_PROTOCOL_MINOR = 40
_INTERRUPT_BIT, _MINOR_WITH_PROBE = 1, 29
_MINOR_WITH_EXPIRY = 38

_ASYNC_READ, _ATOMIC_O_TRUNC, _BIG_WRITES, _DONT_MASK = 1, 1 << 3, 1 << 5, 1 << 6
_POSIX_LOCKS, _FLOCK_LOCKS = 1 << 1, 1 << 10
_READDIRPLUS, _PARALLEL_DIROPS = 1 << 13, 1 << 18
_HANDLE_KILLPRIV, _MAX_PAGES, _INIT_EXT = 1 << 19, 1 << 22, 1 << 30
_DIRECT_IO_ALLOW_MMAP, _PASSTHROUGH, _REQUEST_TIMEOUT = 1 << 4, 1 << 5, 1 << 10  # in flags2
# Not AUTO_INVAL_DATA: it drops a file's pages at our own writes too. See file/pages.py.
_WANTED = (
    _ASYNC_READ
    | _ATOMIC_O_TRUNC
    | _BIG_WRITES
    | _DONT_MASK
    | _READDIRPLUS
    | _PARALLEL_DIROPS
    | _HANDLE_KILLPRIV
    | _MAX_PAGES
    | _INIT_EXT
)
# At the default of 12, reads that are stuck on the source would hold up warm ones.
_MAX_BACKGROUND = 4096
_MAX_TASKS = 16384
_IDLE_TASKS = 16
_AFTER_REPLY_SECONDS = 0.005
# From minor 14 on libfuse splices requests in, which costs it a megabyte of pages for each.
_MINOR_FOR_LIBFUSE = 13


class Session:
    """Owns the descriptor of /dev/fuse, and what the kernel has offered. It is the `Kernel`."""

    def __init__(
        self,
        config: Config,
        index: Index,
        journal: Journal,
        fd_store: FdStore,
        spawn: Spawn,
    ) -> None:
        self._config, self.fast_path, self._index = config, FastPath(), index
        self._journal, self._fd_store, self._minor = journal, fd_store, 0
        self.maps_direct_files = self.expires_folders = False
        self.mount: MountInfo | None = None
        self._device, self._is_closed = -1, False
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        # The requests that pyfuse3 has no handlers for arrive here.
        self._to_extras, self.extras = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._kernel_has_passthrough = False
        self.request_timeout = request_timeout.of_this_site()
        self.notifier, self._spawn = Notifier(journal, fd_store), spawn
        self._turn_of_names = trio.Semaphore(1)

    @property
    def read_path(self) -> tuple[str, str | None]:
        """Who answers warm reads, and why if that is not the kernel itself."""
        if not self._config.fast_path:
            return "python", "--no-fast-path was given"
        if not self._config.passthrough:
            return "fast", "--no-passthrough was given"
        if not self._kernel_has_passthrough:
            return "fast", "passthrough needs Linux 6.9 with CONFIG_FUSE_PASSTHROUGH"
        if self._index.passthrough:
            return "passthrough", None
        if self._index.refusal == errno.ELOOP:
            return (
                "fast",
                "passthrough cannot use a cache on a stacked file system such as overlayfs",
            )
        return "fast", "passthrough needs root (CAP_SYS_ADMIN)"

    @property
    def problem(self) -> str | None:
        return self.notifier.problem

    @property
    def _may_pass_through(self) -> bool:
        return self._kernel_has_passthrough and self._config.fast_path and self._config.passthrough

    async def connect(self, operations: pyfuse3.Operations) -> None:
        """Mount and shake hands, unless an earlier daemon has."""
        # pyfuse3 takes the socket for /dev/fuse, and so mounts nothing itself.
        pyfuse3.init(operations, f"/dev/fd/{self._theirs.fileno()}", set())
        await self._greet_libfuse()
        if (device := self._fd_store.inherit(DEVICE)) is not None:
            mount, *offered = self._journal.load(Kind.NOTE, Note.CONNECTION)
            self._device, self.mount = device, MountInfo(*mount)
            self._minor, self._kernel_has_passthrough, self.maps_direct_files = offered
            self.expires_folders = self._minor >= _MINOR_WITH_EXPIRY
            return
        self._device = fuse_device.attach(self._config)
        self.mount = mounts.holding(bytes(self._config.mountpoint))
        self._greet_kernel()
        offered = [self._minor, self._kernel_has_passthrough, self.maps_direct_files]
        self._journal.save(Kind.NOTE, Note.CONNECTION, (tuple(self.mount or ()), *offered))
        self._journal.save(Kind.NOTE, Note.TTL, self._config.ttl)
        self._fd_store.hold(DEVICE, self._device)

    def use_cache(self, data_folder: int, on_a_disk: int, descriptors: int) -> None:
        if self._may_pass_through:
            self._try_passthrough(self._index, on_a_disk)
        if self._config.fast_path and not self._index.passthrough:
            self._index.keep_one_copy()
            descriptors //= 2  # a file may also be open with O_DIRECT
        self.fast_path.attach(self._device, descriptors)

    async def start_notifier(self) -> None:
        await self.notifier.start(self._device)

    def start(self) -> None:
        self.fast_path.start(
            self._device, self._ours.fileno(), self._to_extras.fileno(), allotment.processors()
        )

    def is_awaited(self, unique: int) -> bool:
        """Whether a request that was read is still unanswered. Before Linux 5.1 each may be.

        This answers the request's interrupt, which also has the kernel send a lost one again.
        """
        try:
            if self._minor >= _MINOR_WITH_PROBE:
                os.write(self._device, to_kernel(-errno.EAGAIN, unique | _INTERRUPT_BIT))
        except OSError as error:
            if error.errno not in {errno.EINVAL, *NOT_WANTED}:
                raise
            return error.errno == errno.EINVAL  # it has no interrupt
        return True

    async def serve(self) -> None:
        self._spawn(self.notifier.run, self._device)
        await pyfuse3.main(_IDLE_TASKS, _MAX_TASKS)

    def is_mounted(self) -> bool:
        watcher = select.poll()
        watcher.register(self._device, 0)
        return not self._is_closed and not watcher.poll(0)

    async def wait_until_unmounted(self) -> None:
        await self.fast_path.wait_until_ended()

    def close(self) -> None:
        """Fail whatever still waits. A thread that is stuck on the source could outlive us."""
        self._is_closed = True
        self.fast_path.stop()
        self.notifier.close()
        self._fd_store.let_go(DEVICE)
        with open(os.devnull, "r+b") as null:  # calls that end from now on still send a reply
            for fd in (self._device, self._theirs.fileno()):
                os.dup2(null.fileno(), fd, inheritable=False)

    def expire_attrs(self, node: int) -> None:
        self._notify_at_once(notifications.expire_attrs(node))

    def drop_idle_pages(self, node: int) -> None:
        self._notify_at_once(notifications.drop_pages(node, 0, 0))

    async def drop_pages(self, node: int, offset: int = 0, length: int = 0) -> None:
        await self._notify(notifications.drop_pages(node, offset, length))

    async def extend(self, node: int, size: int) -> None:
        await self._notify(notifications.extend(node, size))

    async def expire_names(self, names: list[tuple[int, bytes]]) -> None:
        """The kernel locks the folder for this, so it can wait behind any request."""

        async def send() -> None:
            for start in range(0, len(names), MOST_IN_AN_ORDER):
                batch = names[start : start + MOST_IN_AN_ORDER]
                await self._notify(b"".join(notifications.expire_name(*at) for at in batch))
            self._turn_of_names.release()
            done.set()

        done = trio.Event()
        await self._turn_of_names.acquire()
        self._spawn(send)  # it goes on if the caller gives up
        await done.wait()

    async def look_up(self, path: bytes, who: Who = None) -> None:
        await trio.sleep(_AFTER_REPLY_SECONDS)
        # In another process: a thread of ours that waited on our own mount could never be killed.
        stat = functools.partial(
            trio.run_process,
            ["stat", "--", os.path.join(bytes(self._config.mountpoint), path)],
            check=False,
            env={"PATH": os.defpath},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            user=who and who.uid,
            group=who and who.gid,
            extra_groups=who and who.groups,
        )
        with tolerate(GONE | REFUSED | EXHAUSTED):
            await retrying(stat)

    def reply(self, unique: int, error: int = 0, body: bytes = b"") -> None:
        """Answer a request that came through `extras`."""
        self._write(to_kernel(-error, unique, body))
        self.fast_path.end_request(unique)

    def fail_early(self, unique: int, error: int) -> None:
        """Answer a request whose handler runs on, and so still needs its record."""
        self._write(to_kernel(-error, unique))

    def _try_passthrough(self, index: Index, data_folder: int) -> None:
        """The first daemon's finding stands: a cleaner may have taken the file to try it on."""
        if (refusal := self._journal.load(Kind.NOTE, Note.PASSTHROUGH)) is None:
            with open(os.open("../format", os.O_RDONLY, dir_fd=data_folder), "rb") as probe:
                refusal = self.fast_path.try_passthrough(self._device, probe.fileno())
            self._journal.save(Kind.NOTE, Note.PASSTHROUGH, refusal)
        index.note_passthrough(refusal)

    async def _notify(self, messages: bytes) -> None:
        if code := await self.notifier.send(messages):
            self._raise_unless_ended(os_error(code))

    def _notify_at_once(self, message: bytes) -> None:
        """Only for one that cannot block."""
        try:
            self._write(message)
        except OSError as error:
            self._raise_unless_ended(error)

    def _raise_unless_ended(self, error: OSError) -> None:
        if error.errno != errno.EINVAL or self.is_mounted():  # newer kernels, once it has ended
            raise error

    def _write(self, message: bytes) -> None:
        with tolerate(NOT_WANTED):
            os.write(self._device, message)

    async def _greet_libfuse(self) -> None:
        """libfuse cannot ask for what we need, so it gets a handshake of its own."""
        body = _INIT_IN.pack(7, _MINOR_FOR_LIBFUSE, 0, _WANTED & ~_INIT_EXT, 0).ljust(64, b"\0")
        self._ours.send(IN_HEADER.pack(IN_HEADER.size + len(body), _INIT, 2, 0, 0, 0, 0, 0) + body)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pyfuse3.main)
            await trio.lowlevel.wait_readable(self._ours)
            nursery.cancel_scope.cancel()
        if error := OUT_HEADER.unpack_from(self._ours.recv(4096))[1]:
            raise UserError(f"libfuse refused to start: {os.strerror(-error)}")

    def _greet_kernel(self) -> None:
        request = os.read(self._device, MAX_REQUEST).ljust(128, b"\0")
        unique = IN_HEADER.unpack_from(request)[2]
        _, minor, readahead, offered, offered2 = _INIT_IN.unpack_from(request, IN_HEADER.size)
        self._minor, self.expires_folders = minor, minor >= _MINOR_WITH_EXPIRY
        offered2 = offered2 if offered & _INIT_EXT else 0
        self._kernel_has_passthrough = bool(offered2 & _PASSTHROUGH)
        self.maps_direct_files = bool(offered2 & _DIRECT_IO_ALLOW_MMAP)
        passthrough = self._may_pass_through
        flags = (_WANTED | _POSIX_LOCKS | _FLOCK_LOCKS) & offered
        seconds = self.request_timeout.seconds if self.request_timeout else 0
        flags2 = _DIRECT_IO_ALLOW_MMAP | _PASSTHROUGH * passthrough
        flags2 |= _REQUEST_TIMEOUT * bool(seconds)
        reply = _INIT_OUT.pack(
            *(7, min(minor, _PROTOCOL_MINOR), readahead, flags, _MAX_BACKGROUND, _MAX_BACKGROUND),
            *(MAX_WRITE, 1, MAX_WRITE // os.sysconf("SC_PAGESIZE"), 0),
            *(flags2 & offered2, passthrough, seconds),
        )
        os.write(self._device, to_kernel(0, unique, reply))
