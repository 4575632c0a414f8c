"""Open descriptors on the source. Calls on them block, unless they say otherwise."""

import concurrent.futures
import contextlib
import errno
import fcntl
import itertools
import os
import queue
import stat
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cachefs.errors import SOURCE_FAULTS, SourceChanged, os_error, tolerate
from cachefs.journal import FdStore, Journal, Kind
from cachefs.model import may_read, may_write
from cachefs.source.paths import SAFE_OPEN, Paths, Place, closing
from cachefs.system.syscalls import descriptor_path

# What a descriptor keeps of the flags of an open.
DESCRIPTOR_FLAGS = os.O_ACCMODE | os.O_APPEND
_DEAD = (errno.ESTALE, errno.ENOTCONN)
_DOUBTFUL = (*_DEAD, errno.EIO, errno.ECONNABORTED)
_GATHER_SECONDS = 0.02


class Descriptors:
    """Owns the count of open source files, and closes them in threads: a close can hang."""

    def __init__(self, most: int, journal: Journal, fd_store: FdStore) -> None:
        self._most, self._journal, self._fd_store = most, journal, fd_store
        self._serials = itertools.count((journal.generation << 40) + 1)
        self._held: dict[int, int] = {}  # the serial of each that the keepers hold
        self._open: set[int] = set()
        self._closing: set[concurrent.futures.Future[None]] = set()
        self._expected: dict[int, concurrent.futures.Future[None]] = {}  # among those
        self._pool = concurrent.futures.ThreadPoolExecutor(16, "cachefs-close")
        self._pool.submit(int)  # one thread stays, for a time when no more can be started
        # Those that the next batch of closes takes. `_gathering` guards the list.
        self._gathered: list[int] = []
        self._gathering = threading.Condition()
        self._abandoned: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._sweep, name="cachefs-sweep", daemon=True).start()

    def add(self, open_file: Callable[[], int]) -> int:
        if len(self._open) >= self._most:
            self.await_closes()
        if len(self._open) >= self._most:
            raise os_error(errno.EMFILE)
        self._open.add(fd := open_file())
        return fd

    def has_spare(self) -> bool:
        """Whether there are so many left that `add` will not wait."""
        return len(self._open) < self._most // 2

    def hold(self, fd: int, record: object) -> int:
        """Have it outlive this daemon. Returns its serial. This does not block."""
        self._held[fd] = serial = next(self._serials)
        self._fd_store.hold(_name(serial), fd)
        self._journal.save(Kind.DESCRIPTOR, serial, record)
        return serial

    def hold_anew(self, fd: int) -> None:
        """Its number stands for another open file now, and the keepers must close the old one."""
        if serial := self._held.get(fd):
            self._fd_store.let_go(_name(serial))
            self._fd_store.hold(_name(serial), fd)

    def inherit(self) -> Iterator[tuple[int, int, Any]]:
        """The serial, number and record of each that an earlier daemon had held."""
        for serial, record in self._journal.load_all(Kind.DESCRIPTOR):
            if (fd := self._fd_store.inherit(_name(serial))) is None:
                self._journal.drop(Kind.DESCRIPTOR, serial)
            else:
                self._held[fd] = serial
                yield serial, fd, record

    def close_unclaimed(self) -> None:
        """Those that an earlier daemon was about to close, once all others are inherited."""
        self._submit(self._fd_store.drop_unclaimed)

    def expect_close(self, fd: int) -> None:
        """It has no owner left, only a call under way. `await_closes` waits for that too."""
        self._expected[fd] = done = concurrent.futures.Future[None]()
        self._closing.add(done)

    def close_soon(self, fd: int) -> None:
        self._submit(lambda: self._close([fd]))

    def close_with_others(self, fd: int) -> None:
        """A moment later. The keepers then hear once for many, which spares both sides a trip."""
        with self._gathering:
            self._gathered.append(fd)
            if len(self._gathered) == 1:
                self._submit(self._close_gathered)

    def abandon(self, fd: int) -> None:
        """`close_soon` for a finalizer, which may run while its thread holds the pool's lock."""
        self._abandoned.put(fd)

    def await_closes(self) -> None:
        """A server refuses some changes while a file is open: see file/letting_go.py."""
        with self._gathering:
            self._gathering.notify()
        concurrent.futures.wait(list(self._closing), timeout=2)

    def _sweep(self) -> None:
        while True:
            self.close_soon(self._abandoned.get())

    def _submit(self, close: Callable[[], None]) -> None:
        def close_and_tell() -> None:
            try:
                close()
            finally:
                self._finish(done)

        # The pool returns no future for a call that it queues for lack of a thread.
        self._closing.add(done := concurrent.futures.Future[None]())
        with contextlib.suppress(RuntimeError):  # it is queued, or the interpreter is exiting
            self._pool.submit(close_and_tell)

    def _close_gathered(self) -> None:
        with self._gathering:
            self._gathering.wait(_GATHER_SECONDS)
            fds, self._gathered = self._gathered, []
        self._close(fds)

    def _close(self, fds: list[int]) -> None:
        self._open.difference_update(fds)
        if serials := [serial for fd in fds if (serial := self._held.pop(fd, 0))]:
            for serial in serials:
                self._journal.drop(Kind.DESCRIPTOR, serial)
            self._fd_store.let_go(*map(_name, serials))
        for fd in fds:
            done = self._expected.pop(fd, None)
            with tolerate(SOURCE_FAULTS):  # a writer has had its errors at its own close
                os.close(fd)
            if done:
                self._finish(done)

    def _finish(self, close: concurrent.futures.Future[None]) -> None:
        self._closing.discard(close)
        close.set_result(None)


class Descriptor:
    """Owns one descriptor, which outlives a remount and is never closed under a call.

    A writer's can be *set aside*: it then only names its file, until a call needs more.
    """

    number = -1

    def __init__(
        self,
        paths: Paths,
        descriptors: Descriptors,
        flags: int,
        open_file: Callable[[], int],
        serial: int = 0,
    ) -> None:
        self.serial = serial  # once the keepers hold it
        self._paths, self._descriptors = paths, descriptors
        self.flags = flags & (DESCRIPTOR_FLAGS | os.O_PATH | os.O_DSYNC)
        self.holds_locks = False
        self._locate: Callable[[], Place] | None = None
        self._lock = threading.Lock()
        self._owners = self._users = 1
        self._suspect = False
        self._doubts = self._doubts_met = 0
        self.number = descriptors.add(open_file)
        # O_PATH or O_RDONLY while it is set aside, which an earlier daemon may have done.
        access = fcntl.fcntl(self.number, fcntl.F_GETFL) & (os.O_PATH | os.O_ACCMODE)
        self._aside = access if may_write(flags) and access in (os.O_PATH, os.O_RDONLY) else None
        self._swap = threading.Lock()
        self._transfers = 0  # calls under way that need more than O_PATH
        _prepare(self.number)

    def follow(self, locate: Callable[[], Place]) -> None:
        """`locate` tells where its file is now, should it have to be opened again."""
        self._locate = locate

    def set_holds_locks(self, holds_locks: bool) -> None:
        self.holds_locks = holds_locks

    def share(self) -> None:
        """Add an owner, who must close it too. One that was closed stays so: its number is free."""
        self._owners += self._owners > 0

    def close(self, is_urgent: bool = True) -> None:
        if self._owners:
            self._owners -= 1
            if not self._owners:
                if self._transfers:
                    self._descriptors.expect_close(self.number)
                self._leave(is_urgent)

    def hold(self, record: object) -> None:
        if self._owners and not self.serial:
            self.serial = self._descriptors.hold(self.number, record)

    def await_closes(self) -> None:
        self._descriptors.await_closes()

    def doubt_pages(self) -> None:
        """The file has changed, and some clients drop its old pages only at an open."""
        self._doubts += 1

    def __del__(self) -> None:
        # Only a file that was opened for a caller who had left is still open here.
        if self.number >= 0 and self._owners > 0:
            self._descriptors.abandon(self.number)

    def set_aside(self) -> None:
        """Close it on the source, unless it is in use. Raises what that close reports."""
        with self.borrowed(os.O_PATH) as fd, self._swap:
            with self._lock:
                if self._transfers or self.holds_locks or self._aside == os.O_PATH:
                    return
                before, self._aside = self._aside, os.O_PATH
            try:
                os.close(os.dup(fd))
                self._replace(os.open(descriptor_path(fd), os.O_PATH))
            except OSError:
                self._aside = before
                raise

    @contextlib.contextmanager
    def borrowed(self, access: int = os.O_RDONLY) -> Iterator[int]:
        """`access` is what the call needs: O_PATH, O_RDONLY, or O_RDWR for all that it had."""
        transfers = access != os.O_PATH
        with self._lock:
            if not self._users:
                raise os_error(errno.EBADF)
            self._users += 1
            self._transfers += transfers
        try:
            gone = self._suspect and not self._reopen()
            if (doubts := self._doubts) != self._doubts_met:
                drop_pages(self.number)
                self._doubts_met = doubts
            try:
                if transfers and self._aside is not None:
                    self._take_up(access)
                yield self.number
            except SourceChanged:
                raise
            except OSError as error:
                self._suspect = error.errno in _DOUBTFUL
                if gone and error.errno in _DEAD:
                    raise SourceChanged from None
                raise
        finally:
            with self._lock:
                self._transfers -= transfers
            self._leave()

    def lend(self, access: int = os.O_RDONLY) -> int | None:
        """`borrowed` for the loop, until `take_back`. None if only `borrowed` can make it fit."""
        with self._lock:
            if not self._users:
                raise os_error(errno.EBADF)
            only_reads = access == os.O_RDONLY and may_read(self.flags)
            is_open = self._aside is None or (only_reads and self._aside == os.O_RDONLY)
            if self._suspect or self._doubts != self._doubts_met or not is_open:
                return None
            self._users += 1
            self._transfers += 1
        return self.number

    def take_back(self, error: OSError | None) -> None:
        """This does not block."""
        self._suspect |= bool(error and error.errno in _DOUBTFUL)
        with self._lock:
            self._transfers -= 1
        self._leave()

    def make_fit(self, access: int) -> None:
        """Do what keeps `lend` from lending it. Raises what a call on it would."""
        with self.borrowed(access) as fd:
            if self._suspect:
                self._paths.stat(fd, sync=True)
                self._suspect = False

    def _take_up(self, access: int) -> None:
        with self._swap:
            only_reads = access == os.O_RDONLY and may_read(self.flags)
            if self._aside is not None and not (only_reads and self._aside == os.O_RDONLY):
                self._replace(self._open_again(os.O_RDONLY if only_reads else self.flags))
                self._aside = os.O_RDONLY if only_reads else None
                _prepare(self.number)

    def _open_again(self, flags: int) -> int:
        """Its opener has had this right, and a file's mode does not take it from an owner."""
        path, known = descriptor_path(self.number), self._paths.identify(self.number)
        try:
            fd = os.open(path, flags)
        except PermissionError:
            mode = stat.S_IMODE(os.stat(path).st_mode)
            os.chmod(path, mode | stat.S_IRUSR | stat.S_IWUSR)
            try:
                fd = os.open(path, flags)
            finally:
                os.chmod(path, mode)
        with closing(fd):
            # The SMB client opens by name.
            if not self._paths.devices.same_file(known, self._paths.stat(fd)):
                raise SourceChanged
            return os.dup(fd)

    def _replace(self, fd: int) -> None:
        with closing(fd):
            os.dup2(fd, self.number, inheritable=False)
        self._descriptors.hold_anew(self.number)

    def _reopen(self) -> bool:
        """Put a fresh descriptor in place of one that failed. False if the file is not found."""
        if self._is_alive():
            return True  # closing it would end its locks, and swallow a delayed write's error
        try:
            if not self._locate or self.holds_locks:  # a new one would write without them
                return False
            flags = self.flags if self.flags & os.O_PATH else self.flags | SAFE_OPEN
            with self._paths.at(self._locate(), flags) as fd:
                _prepare(fd)
                os.dup2(fd, self.number, inheritable=False)
        except (PermissionError, SourceChanged):
            return False
        self._suspect, self._aside = False, None
        return True

    def _is_alive(self) -> bool:
        try:
            self._paths.stat(self.number, sync=True)
        except OSError as error:
            if error.errno not in SOURCE_FAULTS:
                raise
            return may_write(self.flags) and error.errno not in _DEAD
        self._suspect = False
        return True

    def _leave(self, is_urgent: bool = True) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        closes = self._descriptors
        (closes.close_soon if is_urgent else closes.close_with_others)(self.number)


def drop_pages(fd: int) -> None:
    """Those that the source's client holds of this file."""
    _advise(fd, os.POSIX_FADV_DONTNEED)


def _name(serial: int) -> str:
    return f"source {serial}"


def _prepare(fd: int) -> None:
    # The source's own read-ahead would fetch chunks that another thread is fetching.
    _advise(fd, os.POSIX_FADV_RANDOM)


def _advise(fd: int, advice: int) -> None:
    with tolerate({errno.EBADF, errno.ESPIPE}):  # it is O_PATH, or a FIFO has taken the name
        os.posix_fadvise(fd, 0, 0, advice)
