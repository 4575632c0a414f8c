"""One disk of a cache that has several. All calls block, but none for long if the disk hangs."""

import contextlib
import errno
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import trio

from cachefs.cache.store import Store
from cachefs.errors import (
    CACHE_DISK_FAULTS,
    EXHAUSTED,
    CacheInUse,
    UserError,
    cause,
    os_error,
    tolerate,
)
from cachefs.journal import FdStore
from cachefs.system import expected_mounts, mounts

T = TypeVar("T")

# A hang is counted in looks, not on the clock, so that a stopped daemon finds none when it goes on.
_LOOK_SECONDS = 0.5
_LOOKS_TO_HANG = 30
_HANGS = "it is not answering"
_PROBE_SECONDS = 2.0
_PROBE_BYTES = 4096
_SPARE_INODES = 8


class Member:
    """Owns a disk's cache folder, and what is known of its health.

    A disk that cannot be read is *lost*: its files count as deleted, and it comes back empty. One
    that only cannot be written keeps them.
    """

    def __init__(self, folder: Path, number: int, fd_store: FdStore) -> None:
        self.folder, self._number, self._fd_store = folder, number, fd_store
        self.loss: str | None = None
        self.refusal: str | None = None  # why it cannot be written
        self.space: os.statvfs_result | None = None
        self.device = -1 - number
        self._store: Store | None = None
        self._stuck: list[threading.Event] = []
        self._probing, self._probed_at = threading.Lock(), time.monotonic()

    @property
    def problem(self) -> str | None:
        space = self.space
        lacks_inodes = space and space.f_files and space.f_favail < _SPARE_INODES
        return self.loss or self.refusal or ("it has no free inodes" if lacks_inodes else None)

    @property
    def hangs(self) -> bool:
        return self.loss == _HANGS

    @property
    def store(self) -> Store:
        assert self._store
        return self._store

    @property
    def mount_point(self) -> str:
        mount = mounts.holding(bytes(self.folder))
        return os.fsdecode(mount.path) if mount else "/"

    def open(self, was_on: str, is_takeover: bool) -> None:
        """Raises CacheInUse. For any other fault it stays out for the life of the mount."""

        def claim() -> Store:
            store = Store(self.folder, self._fd_store, tag=f" {self._number}")
            self.device = os.fstat(store.data).st_dev
            return store

        try:
            self.loss = self._absence(was_on)
            self._store = self.call(claim)
        except (OSError, UserError) as error:
            if isinstance(error, CacheInUse) and not is_takeover:
                raise
            self.loss = self.loss or cause(error)

    def close(self) -> None:
        if self._store:
            self._store.close()

    def announce_closing(self) -> None:
        if self._store:
            self._store.announce_closing()

    def call(self, work: Callable[[], T], timeouts: int = 1) -> T:
        """On a disk that is lost, or is found to hang, every file is missing."""
        if self.loss:
            raise os_error(errno.ENOENT)
        return self._wait_for(work, timeouts)

    def shards(self) -> dict[int, os.stat_result]:
        """But for the first, which holds only the file that tries the disk."""
        found: dict[int, os.stat_result] = {}
        return {shard: stat for shard, stat in self.vital(Store.shards, found).items() if shard}

    def vital(self, work: Callable[[Store], T], otherwise: T) -> T:
        """A call whose failure shows that the disk is lost."""
        try:
            return self.call(lambda: work(self.store))
        except OSError as error:
            if error.errno in EXHAUSTED or error.errno not in CACHE_DISK_FAULTS:
                raise
            if error.errno != errno.ENOENT:  # `check` makes again what a cleaner has deleted
                self.loss = self.loss or cause(error)
            return otherwise

    def check(self, is_urgent: bool = False) -> None:
        """Try the disk, if that is due. Take it back if it was lost and now works."""
        is_due = is_urgent or time.monotonic() - self._probed_at > _PROBE_SECONDS
        if self._store and is_due and self._probing.acquire(blocking=False):
            try:
                self._revive() if self.loss else self._probe()
            finally:
                self._probed_at = time.monotonic()
                self._probing.release()

    def _probe(self) -> None:
        try:
            self.call(self._try_storing)
            self.refusal = None
        except (OSError, UserError) as error:
            if not self.loss:
                self.refusal = cause(error)
                self.vital(Store.probe, None)

    def _try_storing(self) -> None:
        if not self.store.is_intact():
            if self._has_left():
                self.loss = "it was unmounted"
                return
            self.store.repair()
        self.store.try_storing(_PROBE_BYTES)

    def _has_left(self) -> bool:
        above = (path for path in (self.folder, *self.folder.parents) if os.path.exists(path))
        return next(above).stat().st_dev != self.device

    def _revive(self) -> None:
        self._stuck = [call for call in self._stuck if not call.is_set()]
        with tolerate(CACHE_DISK_FAULTS), contextlib.suppress(UserError):  # the disk stays lost
            if not self._stuck and not self._wait_for(self._has_left):
                self._wait_for(self._try_storing)
                for shard in self._wait_for(self.store.shards):
                    self._wait_for(functools.partial(self.store.empty_shard, shard), timeouts=6)
                self.loss = self.refusal = None

    def _absence(self, was_on: str) -> str | None:
        """Its folder must not be made anew in the bare mount point."""
        if absent := expected_mounts.missing(bytes(self.folder)):
            return str(absent)
        if len(was_on) > len(self.mount_point):
            return f"nothing is mounted on {was_on} any more"
        return None

    def _wait_for(self, work: Callable[[], T], timeouts: int = 1) -> T:
        result, done, was_lost = Future[T](), threading.Event(), self.loss

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        try:
            trio.lowlevel.start_thread_soon(run, lambda _: done.set())
        except RuntimeError:  # no thread can be started, so a hang would count against all disks
            return work()
        for _ in range(timeouts * _LOOKS_TO_HANG):
            if done.wait(_LOOK_SECONDS):
                return result.result()
            if self.hangs and not was_lost:
                break
        self.loss = _HANGS
        self._stuck.append(done)
        raise os_error(errno.ENOENT)
