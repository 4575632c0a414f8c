"""Open files on the source. All methods but `share` and `close` block, and belong in a thread."""

import concurrent.futures
import contextlib
import errno
import os
import queue
import threading
from collections.abc import Callable, Iterator

from cachefs.errors import SourceChanged, os_error
from cachefs.model import Attrs
from cachefs.storage.source_tree import SAFE_OPEN, SourceTree


class Descriptors:
    """Counts the open source files, and closes them off the event loop: a close can hang."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: set[int] = set()
        self._closing: set[concurrent.futures.Future[None]] = set()
        self._pool = concurrent.futures.ThreadPoolExecutor(16, "cachefs-close")
        self._abandoned: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._sweep, name="cachefs-sweep", daemon=True).start()

    def add(self, open_file: Callable[[], int]) -> int:
        if len(self._open) >= self._most:
            self.await_closes()
        if len(self._open) >= self._most:
            raise os_error(errno.EMFILE)
        self._open.add(fd := open_file())
        return fd

    def close_soon(self, fd: int) -> None:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            future = self._pool.submit(self._close, fd)
            self._closing.add(future)
            future.add_done_callback(self._closing.discard)

    def abandon(self, fd: int) -> None:
        """`close_soon` for a finalizer, which may run while its thread holds the pool's lock."""
        self._abandoned.put(fd)

    def await_closes(self) -> None:
        """NFS renames an open file rather than unlink it, which then blocks rmdir."""
        concurrent.futures.wait(list(self._closing), timeout=2)

    def _sweep(self) -> None:
        while True:
            self.close_soon(self._abandoned.get())

    def _close(self, fd: int) -> None:
        self._open.discard(fd)
        with contextlib.suppress(OSError):
            os.close(fd)


class SourceFile:
    """A descriptor that outlives a remount of the source, and is never closed under a call."""

    _fd = -1

    def __init__(
        self,
        tree: SourceTree,
        descriptors: Descriptors,
        locate: Callable[[], bytes],
        flags: int,
        mode: int = 0,
    ) -> None:
        self._tree, self._descriptors = tree, descriptors
        self.locate = locate
        self.flags = flags & (os.O_ACCMODE | os.O_APPEND)
        self._lock = threading.Lock()
        self._owners = self._users = 1
        self._suspect = False
        self._first: Attrs | None = None
        self._fd = descriptors.add(lambda: tree.open(locate(), flags | SAFE_OPEN, mode))
        self._prepare(self._fd)

    def share(self) -> "SourceFile":
        """Add an owner, who must close it too."""
        self._owners += 1
        return self

    def close(self) -> None:
        self._owners -= 1
        if not self._owners:
            self._leave()

    def __del__(self) -> None:
        # Only a file that was opened for a caller who had left is still open here.
        if self._fd >= 0 and self._owners > 0:
            self._descriptors.abandon(self._fd)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[int]:
        with self._lock:
            if not self._users:
                raise os_error(errno.EBADF)
            self._users += 1
        try:
            gone = self._suspect and not self._reopen()
            try:
                yield self._fd
            except OSError as error:
                self._suspect = error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENODATA)
                if gone and error.errno in (errno.ESTALE, errno.ENOTCONN):
                    raise SourceChanged from None
                raise
        finally:
            self._leave()

    def stat(self, sync: bool) -> Attrs:
        with self.borrowed() as fd:
            attrs = self._tree.fstat(fd, sync)
        self._first = self._first or attrs
        return attrs

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        with self.borrowed() as fd:
            return read_fully(fd, offset, size)

    def read_present(self, offset: int, size: int) -> bytes:
        """What the server holds now, not what its client remembers."""
        self.stat(sync=True)
        with self.borrowed() as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return self.read(offset, size)

    def read_version(self, offset: int, size: int, expected: Attrs) -> bytes:
        """Exactly these bytes of exactly this version."""
        data = self.read(offset, size)
        if not self._tree.same_bytes(self.stat(sync=True), expected):
            raise SourceChanged
        with self.borrowed() as fd:
            # The cache holds these bytes now, or a retry must not find the same short pages.
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
            if len(data) < size:
                raise os_error(errno.EIO)
        return data

    def flush(self) -> None:
        """Raise what the source would report at close."""
        with self.borrowed() as fd:
            os.close(os.dup(fd))

    def _prepare(self, fd: int) -> None:
        # The source's own read-ahead would fetch chunks that another thread is fetching.
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)

    def _reopen(self) -> bool:
        """Put a fresh descriptor in place of one that failed. False if the file has no name."""
        if self.flags & os.O_ACCMODE != os.O_RDONLY and self._is_alive():
            return True  # closing it could swallow the error of a delayed write
        try:
            with self._tree.opened(self.locate(), self.flags | SAFE_OPEN) as fd:
                if self._first and not self._tree.same_file(self._tree.fstat(fd), self._first):
                    return False
                self._prepare(fd)
                os.dup2(fd, self._fd, inheritable=False)
        except (FileNotFoundError, PermissionError, SourceChanged):
            return False
        self._suspect = False
        return True

    def _is_alive(self) -> bool:
        try:
            self._tree.fstat(self._fd, sync=True)
        except OSError as error:
            return error.errno not in (errno.ESTALE, errno.ENOTCONN)
        self._suspect = False
        return True

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        self._descriptors.close_soon(self._fd)


def read_fully(fd: int, offset: int, size: int) -> bytes:
    data = os.pread(fd, size, offset)
    while 0 < len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data
