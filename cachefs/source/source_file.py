"""The calls on one open file of the source. Each has the rights of whoever opened it."""

import contextlib
import errno
import fcntl
import functools
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from cachefs.errors import SOURCE_FAULTS, SourceChanged, os_error, tolerate
from cachefs.model import Attrs, Bytes, Who, chunk_count
from cachefs.native import engine, runs, writes
from cachefs.native.writes import Report, Requests, Spool, Terms, WriteDelegation
from cachefs.source.chunks import Arrival, Changed
from cachefs.source.descriptors import Descriptor
from cachefs.source.link import Link
from cachefs.source.paths import Paths
from cachefs.source.source_lock import InheritedLocks, Step
from cachefs.system import syscalls

P = ParamSpec("P")
T = TypeVar("T")

_NO_SEEK = SOURCE_FAULTS | {errno.EINVAL}  # as a file system says that knows no holes


class Watch(NamedTuple):
    """How a change looks out for those of other machines."""

    expected: Attrs | None  # with other stamps than these, it raises `Changed` and does nothing
    stat_after: bool


class Outcome(NamedTuple):
    offset: int  # where the bytes landed
    length: int
    after: Attrs | None
    stat_seconds: float


def _asks(
    call: Callable[Concatenate["SourceFile", int, P], T],
) -> Callable[Concatenate["SourceFile", P], Awaitable[T]]:
    """Turns a blocking method on a descriptor into one that waits for a thread, with retries."""

    async def ask(self: "SourceFile", /, *args: P.args, **options: P.kwargs) -> T:
        with contextlib.closing(self.share()):
            run = functools.partial(self.run, lambda fd: call(self, fd, *args, **options))
            return await self.link.ask(self.who, run, self.name)

    return ask


def _changes(
    call: Callable[Concatenate["SourceFile", int, P], T],
) -> Callable[Concatenate["SourceFile", P], Awaitable[T]]:
    """Like `_asks`, for a call that runs once and to its end."""

    async def change(self: "SourceFile", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._change(
            lambda: self.run(lambda fd: call(self, fd, *args, **options), os.O_RDWR)
        )

    return change


class SourceFile:
    """Owns one open of a source file: its descriptor, and the identity of its opener."""

    def __init__(
        self, link: Link, paths: Paths, descriptor: Descriptor, who: Who, name: bytes
    ) -> None:
        """`name` is the path by which it was opened."""
        self.link, self._paths, self.descriptor = link, paths, descriptor
        self.who, self.name, self.flags = who, name, descriptor.flags
        self.inherited_locks: InheritedLocks | None = None

    def share(self) -> "SourceFile":
        """Add an owner, who must close it too."""
        self.descriptor.share()
        return self

    def close(self) -> None:
        self.descriptor.close()

    async def close_and_wait(self) -> None:
        self.close()
        await self.link.ask(None, self.descriptor.await_closes, self.name)

    async def set_aside(self) -> None:
        """Close it on the source until it is next used."""
        await self._change(self.descriptor.set_aside)

    @_changes
    def take_up(self, fd: int) -> None:
        """Undo `set_aside`, as any change does first."""

    def run(self, call: Callable[[int], T], access: int = os.O_RDONLY) -> T:
        """Blocks, so it is for this package alone."""
        with self.descriptor.borrowed(access) as fd:
            return call(fd)

    async def order(self, submit: Callable[[int, Who], int], access: int = os.O_RDONLY) -> Any:
        """One attempt for the link: `submit` an order on its descriptor, and await the outcome."""
        descriptor = self.descriptor
        while (fd := descriptor.lend(access)) is None:
            await self.link.ask(self.who, lambda: descriptor.make_fit(access), self.name)
        return await engine.outcome(submit(fd, self.who), lambda e, _: descriptor.take_back(e))

    def inherit_locks(self, locks: InheritedLocks) -> None:
        self.inherited_locks = locks

    def insist_on_locks(self) -> None:
        if self.inherited_locks and self.inherited_locks.are_lost:
            raise os_error(errno.ENOLCK)

    async def stat(self, sync: bool) -> Attrs:
        def stat() -> Attrs:
            return self.run(lambda fd: self._paths.stat(fd, sync=sync), os.O_PATH)

        with contextlib.closing(self.share()):
            return await self.link.ask(self.who, stat, self.name)

    @_asks
    def data_extents(self, fd: int, size: int) -> list[tuple[int, int]] | None:
        """The ranges that are not holes. None if the source will not say."""
        with tolerate(_NO_SEEK):
            return list(syscalls.data_extents(fd, size))
        return None

    async def fetch(self, version: Attrs, offset: int, size: int) -> bytes:
        """Exactly these bytes of exactly this version. Raises `Changed` for any other."""

        def fetch(fd: int) -> bytes:
            data = read_fully(fd, offset, size)
            found = self._paths.stat(fd, sync=True)
            # The cache holds these bytes now, or a retry must not find the same short pages.
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
            if found.stamps != version.stamps:
                raise Changed(found)
            if len(data) < size:
                raise os_error(errno.EIO)
            return data

        return await self._move(fetch, size)

    async def read(self, offset: int, size: int, expected: int, sync: bool = False) -> bytes:
        """Whatever is there. With `sync`, that is what the server holds, not what its client does.

        `expected` is the length to count against --bandwidth.
        """

        def read(fd: int) -> bytes:
            if sync:
                self._paths.stat(fd, sync=True)
                os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
            return read_fully(fd, offset, size)

        return await self._move(read, expected)

    async def fetch_run(self, run: runs.Run, version: Attrs | None) -> Arrival:
        """Like `fetch`, by the engine. With no `version`, only the file's size is checked."""
        block = runs.new_block(run.size)

        async def attempt() -> runs.Fetched:
            submit = functools.partial(run.fetch, block, version)
            try:
                fetched = runs.Fetched(*await self.order(submit))
            except PermissionError:
                if not self.inherited_locks or self.inherited_locks.are_ours:
                    raise
                await self.renew_locks()
                self.insist_on_locks()
                fetched = runs.Fetched(*await self.order(submit))
            if fetched.size < run.size and fetched.is_that_version:
                raise os_error(errno.EIO) if version else SourceChanged()
            return fetched

        with contextlib.closing(self.share()):
            fetched = await self.link.fetch_run(attempt, self.name, run.size, chunk_count(run.size))
            arrival = Arrival(block, fetched.digests)
            if fetched.is_that_version:
                return arrival
            raise Changed(await self.stat(True), arrival if fetched.size == run.size else None)

    def permit(self, node: int, seconds: float, version: Attrs) -> bool:
        """Lend its descriptor to the fast path for a `runs.permit`, if that needs no wait."""
        descriptor = self.descriptor
        if not self.link.is_quick or (fd := descriptor.lend()) is None:
            return False
        ticket = runs.permit(node, seconds, version, fd, self.who)
        engine.when_done(ticket, lambda error, _: descriptor.take_back(error))
        return True

    async def read_exactly(self, offset: int, size: int, sync: bool = False) -> bytes:
        if len(data := await self.read(offset, size, size, sync)) < size:
            raise SourceChanged
        return data

    async def write(
        self, offset: int, data: Bytes, terms: Terms, spool: Spool | None = None
    ) -> Report:
        """With O_APPEND the source picks the offset. Raises `Changed` if the terms' check fails."""

        def attempt() -> Awaitable[Any]:
            self.insist_on_locks()
            return self.order(
                lambda fd, who: writes.write_one(fd, who, spool, terms, offset, data), os.O_RDWR
            )

        with contextlib.closing(self.share()):
            may_be_locked_out = self.inherited_locks and not self.inherited_locks.are_ours
            size = (await self.stat(False)).size if may_be_locked_out and terms.appends else None
            try:
                fields = await self.link.change_by_engine(attempt)
            except PermissionError:
                # See `InheritedLocks`. An append may have landed, and then failed in its sync.
                if not may_be_locked_out or size not in (None, (await self.stat(False)).size):
                    raise
                await self.renew_locks()
                terms = terms._replace(checks=False)
                fields = await self.link.change_by_engine(attempt)
        report = Report._make(fields)
        if report.has_changed and (found := report.found):
            raise Changed(found)
        self.link.count_written(report.written)
        return report

    def delegate(
        self,
        spool: Spool | None,
        terms: Terms,
        requests: Requests,
        on_end: Callable[[Report], None],
    ) -> WriteDelegation | None:
        """None if its descriptor needs our care first."""

        def end(report: Report) -> None:
            self.descriptor.take_back(os_error(report.error) if report.error else None)
            self.link.count_written(report.written)
            on_end(report)

        if (fd := self.descriptor.lend(os.O_RDWR)) is None:
            return None
        return WriteDelegation(fd, self.who, spool, terms, requests, end)

    @_changes
    def truncate(self, fd: int, size: int, watch: Watch) -> Outcome:
        def truncate() -> tuple[int, int]:
            self._past_locks(fd, lambda: os.ftruncate(fd, size))
            return size, 0

        return self._watched(fd, watch, truncate)

    @_changes
    def allocate(self, fd: int, mode: int, offset: int, length: int, watch: Watch) -> Outcome:
        def allocate() -> tuple[int, int]:
            self._past_locks(fd, lambda: syscalls.fallocate(fd, mode, offset, length))
            return offset, length

        return self._watched(fd, watch, allocate)

    @_changes
    def copy_from(
        self, fd: int, other: "SourceFile", start: int, offset: int, length: int, watch: Watch
    ) -> Outcome:
        def copy(its: int) -> int:
            call = functools.partial(os.copy_file_range, its, fd, length, start, offset)
            return other._past_locks(its, lambda: self._past_locks(fd, call))

        return self._watched(fd, watch, lambda: (offset, other.run(copy)))

    @_asks
    def seek(self, fd: int, offset: int, whence: int) -> int | None:
        """-1 if nothing of that kind follows. None if the source will not say."""
        try:
            return os.lseek(fd, offset, whence)
        except OSError as error:
            if error.errno not in _NO_SEEK:
                raise
            return -1 if error.errno == errno.ENXIO else None

    async def flush(self) -> None:
        """Raise what the source would report at close."""
        await self._change(lambda: self.run(lambda fd: os.close(os.dup(fd)), os.O_PATH))

    @_changes
    def sync(self, fd: int, data_only: bool) -> None:
        (os.fdatasync if data_only else os.fsync)(fd)

    @_changes
    def lock(self, fd: int, step: Step) -> bool:
        """False if another holds it."""
        if not self.inherited_locks:
            return step.take(fd)
        if step.kind != fcntl.F_UNLCK:
            self.insist_on_locks()
        return self.inherited_locks.take(fd, step)

    @_changes
    def renew_locks(self, fd: int) -> None:
        assert self.inherited_locks
        self.inherited_locks.renew(fd)

    @_asks
    def find_rival(self, fd: int, kind: int, span: tuple[int, int]) -> tuple[int, int, int]:
        """The kind, start and length of a lock that is in the way. F_UNLCK means that none is."""
        return syscalls.lock_range(fd, fcntl.F_OFD_GETLK, kind, *span)

    async def _change(self, call: Callable[[], T]) -> T:
        with contextlib.closing(self.share()):
            return await self.link.change(self.who, call)

    async def _move(self, read: Callable[[int], bytes], size: int) -> bytes:
        def move() -> bytes:
            return self.run(lambda fd: self._past_locks(fd, lambda: read(fd)))

        with contextlib.closing(self.share()):
            return await self.link.fetch(self.who, move, self.name, size)

    def _past_locks(self, fd: int, call: Callable[[], T]) -> T:
        return self.inherited_locks.get_past(fd, call) if self.inherited_locks else call()

    def _watched(self, fd: int, watch: Watch, change: Callable[[], tuple[int, int]]) -> Outcome:
        self.insist_on_locks()
        started, after = time.monotonic(), None
        if watch.expected:
            # The client's cached stamps would hide a change that our own is about to cover.
            if (found := self._paths.stat(fd, sync=True)).stamps != watch.expected.stamps:
                raise Changed(found)
        spent = time.monotonic() - started
        span = change()
        started = time.monotonic()
        if watch.stat_after:
            with tolerate(SOURCE_FAULTS):
                after = self._paths.stat(fd)
        return Outcome(*span, after, spent + time.monotonic() - started)


def read_fully(fd: int, offset: int, size: int) -> bytes:
    """Fewer bytes than asked for only at the end of the file."""
    data = os.pread(fd, size, offset)
    while 0 < len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data
