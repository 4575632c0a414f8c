"""The cache folder. All calls block. Only files with our own names, in our own subfolder, are ever
deleted.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import signal
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from cachefs.cache.folder import FOLDER, FOLDER_FLAGS, is_closing, try_lock
from cachefs.cache.seals import changing, check_seal, seal
from cachefs.errors import CACHE_DISK_FAULTS, UNSUPPORTED, CacheInUse, UserError, os_error, tolerate
from cachefs.journal import FdStore
from cachefs.native._native import list_names
from cachefs.system import syscalls

FORMAT = 1
SHARD_BITS = 12

# EINVAL is the answer of a file system that has no leases.
NO_LEASE = CACHE_DISK_FAULTS | UNSUPPORTED | {errno.EINVAL}

_LOCK_WAIT_SECONDS = 1.0  # a daemon needs a moment to notice a plain umount
_CLAIM_TRIES = 3
_PROBE_FILE = 0
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
_SHARD_NAME = re.compile(r"[0-9a-f]{1,12}")
_HELD = "cache folder", "cache data"
_FILE_NAME = re.compile(r"([0-9a-f]{1,15})\.chunks")


def _take_lease(fd: int) -> None:
    """Fails with EAGAIN if the file is open or mapped anywhere else."""
    # Whoever opens the file meanwhile has us signalled, and the default, SIGIO, would kill us.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)


def file_name(file: int) -> str:
    return f"{file >> SHARD_BITS:x}/{file:x}.chunks"


class Store:
    """Owns the cache files, by number. Each is a sparse copy of one version of a source file."""

    def __init__(
        self,
        cache_dir: Path,
        fd_store: FdStore = FdStore(),  # noqa: B008
        tag: str = "",
    ) -> None:
        """The keepers hold the folder, so that it stays locked between two daemons.

        `tag` tells it there from the mount's other folders.
        """
        self.cache_dir, self._fd_store = cache_dir, fd_store
        self.path = cache_dir / FOLDER
        self._held = [name + tag for name in _HELD]
        folder, data = map(fd_store.inherit, self._held)
        if folder is None or data is None:
            self._folder, self.data = self._claim(_LOCK_WAIT_SECONDS)
            self._hold()
        else:
            self._folder, self.data = folder, data

    def close(self) -> None:
        fcntl.flock(self._folder, fcntl.LOCK_UN)
        for name, fd in zip(self._held, (self._folder, self.data), strict=True):
            self._fd_store.let_go(name)
            os.close(fd)

    def announce_closing(self) -> None:
        """Let the next mount know that it is worth waiting for the folder."""
        fcntl.flock(self.data, fcntl.LOCK_UN)

    def is_intact(self) -> bool:
        try:
            same = os.path.samestat(os.lstat(self.path / "data"), os.fstat(self.data))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return same and (self.path / "format").exists()

    def repair(self) -> None:
        """Make again what a cleaner deleted. The fast path holds `data`, so it keeps its number."""
        for fd in (self._folder, self.data):
            fcntl.flock(fd, fcntl.LOCK_UN)
        for new, old in zip(self._claim(0), (self._folder, self.data), strict=True):
            os.dup2(new, old, inheritable=False)
            os.close(new)
        self._hold()

    @property
    def disk_count(self) -> int:
        return 1

    @property
    def data_on_a_disk(self) -> int:
        """A `data` that lies on the same kind of file system as the cache files."""
        return self.data

    def choose_disk(self, size: int) -> int:
        """The number of the disk that is to take new files of this size. It does not block."""
        return 0

    def space(self) -> os.statvfs_result:
        return os.statvfs(self.data)

    def create(self, file: int, size: int) -> None:
        with self._created(file) as fd:
            if size:
                os.ftruncate(fd, size)

    def put(self, file: int, data: bytes) -> None:
        """Create a file with all of its bytes."""
        with self._created(file) as fd:
            _write_fully(fd, data, 0)

    def write(self, file: int, offset: int, data: bytes | memoryview) -> None:
        with self._changing(file) as fd:
            _write_fully(fd, data, offset)

    def resize(self, file: int, size: int) -> None:
        with self._changing(file) as fd:
            os.ftruncate(fd, size)

    def read(self, file: int, offset: int, size: int) -> bytes:
        with self._opened(file, os.O_RDONLY) as fd:
            data = os.pread(fd, size, offset)
            check_seal(fd)
        if len(data) < size:
            raise OSError(errno.EIO, "a cache file is too short")
        return data

    def check_seal(self, file: int) -> None:
        with self._opened(file, os.O_RDONLY) as fd:
            check_seal(fd)

    def renew_seal(self, file: int) -> None:
        with self._opened(file, os.O_RDONLY) as fd:
            seal(fd)

    def read_from_disk(self, file: int, offset: int, size: int) -> bytes:
        """What the disk itself holds of a chunk, sealed or not. It takes no room in RAM."""
        with self._opened(file, os.O_RDONLY) as fd:
            # Some file systems have no O_DIRECT, or none for this alignment.
            with tolerate({errno.EINVAL}), mmap.mmap(-1, size + -size % mmap.PAGESIZE) as aligned:
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT | os.O_NOATIME)
                return aligned[: min(size, os.preadv(fd, [aligned], offset))]
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NOATIME)
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
            return os.pread(fd, size, offset)

    def probe(self) -> None:
        """Make the disk itself answer, not the kernel's cache."""
        with open(self.path / "format", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.read()

    def try_storing(self, size: int) -> None:
        self.unlink(_PROBE_FILE)
        self.put(_PROBE_FILE, bytes(size))
        try:
            self.read_from_disk(_PROBE_FILE, 0, size)
        finally:
            self.unlink(_PROBE_FILE)

    def hash(self, file: int, offset: int, size: int) -> int:
        return xxhash.xxh3_64_intdigest(self.read(file, offset, size))

    def stat(self, file: int) -> os.stat_result:
        return os.stat(file_name(file), dir_fd=self.data)

    def extents(self, file: int, size: int) -> list[tuple[int, int]]:
        with self._opened(file, os.O_RDONLY) as fd:
            return list(syscalls.data_extents(fd, size))

    def is_hole(self, file: int, offset: int, size: int) -> bool:
        with self._opened(file, os.O_RDONLY) as fd:
            return next(syscalls.data_extents(fd, offset + size, offset), None) is None

    def is_mapped(self, file: int) -> bool:
        """Whether the kernel still uses a file that was passed through.

        A mapping outlives its handle and ends with no message, but it refuses us a lease.
        """
        with tolerate(NO_LEASE), self._opened(file, os.O_RDONLY) as fd:
            try:
                _take_lease(fd)
            except BlockingIOError:
                return True
        return False

    def is_locked(self, file: int, start: int, length: int) -> bool:
        """Whether anybody has an fcntl lock on one of these bytes."""
        with self._opened(file, os.O_RDONLY) as fd:
            found = syscalls.lock_range(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length)
            return found[0] != fcntl.F_UNLCK

    def punch(self, file: int, spans: Sequence[tuple[int, int]]) -> None:
        """Free spans, each an offset and a length. The lease proves that no mapping sees zeros."""
        with self._changing(file) as fd:
            _take_lease(fd)
            for span in spans:
                syscalls.fallocate(fd, _PUNCH_HOLE, *span)

    def unlink(self, file: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file_name(file), dir_fd=self.data)

    def detach(self, file: int) -> int:
        """Unlink a file and return a descriptor whose close does the slow part: freeing it."""
        fd = os.open(file_name(file), os.O_PATH, dir_fd=self.data)
        try:
            self.unlink(file)
        except OSError:
            os.close(fd)
            raise
        return fd

    def shards(self) -> dict[int, os.stat_result]:
        found = {}
        for name in filter(_SHARD_NAME.fullmatch, os.listdir(self.data)):
            with contextlib.suppress(FileNotFoundError):
                found[int(name, 16)] = os.stat(name, dir_fd=self.data)
        return found

    def files_in(self, shard: int) -> set[int]:
        try:
            names = list_names(bytes(self.path / "data" / f"{shard:x}"))
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {int(match[1], 16) for match in map(_FILE_NAME.fullmatch, names) if match}

    def make_shards(self, files: list[int]) -> None:
        for shard in {file >> SHARD_BITS for file in files}:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{shard:x}", 0o700, dir_fd=self.data)

    def move_shard(self, shard: int, to: int) -> None:
        """Give its files the ids of another, which must be new."""
        if to != shard:
            self.make_shards([to << SHARD_BITS])
            for file in self.files_in(shard):
                name = file_name(file + (to - shard << SHARD_BITS))
                os.rename(file_name(file), name, src_dir_fd=self.data, dst_dir_fd=self.data)
            self.remove_shard(shard)

    def empty_shard(self, shard: int) -> None:
        for file in self.files_in(shard):
            self.unlink(file)
        self.remove_shard(shard)

    def remove_shard(self, shard: int) -> None:
        with tolerate(CACHE_DISK_FAULTS | {errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY}):
            os.rmdir(f"{shard:x}", dir_fd=self.data)

    @contextlib.contextmanager
    def _opened(self, file: int, flags: int) -> Iterator[int]:
        fd = os.open(file_name(file), flags | os.O_NOATIME, dir_fd=self.data)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _changing(self, file: int) -> Iterator[int]:
        with self._opened(file, os.O_WRONLY) as fd, changing(fd):
            yield fd

    def _hold(self) -> None:
        for name, fd in zip(self._held, (self._folder, self.data), strict=True):
            self._fd_store.hold(name, fd)

    @contextlib.contextmanager
    def _created(self, file: int) -> Iterator[int]:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            fd = os.open(file_name(file), flags, 0o600, dir_fd=self.data)
        except FileNotFoundError:
            self.make_shards([file])
            fd = os.open(file_name(file), flags, 0o600, dir_fd=self.data)
        try:
            yield fd
            seal(fd)
        finally:
            os.close(fd)

    def _claim(self, timeout: float) -> tuple[int, int]:
        """`cachefs caches --prune` may remove the folders while we wait for them."""
        for _ in range(_CLAIM_TRIES - 1):
            with contextlib.suppress(FileNotFoundError):
                return self._claim_once(timeout)
        return self._claim_once(timeout)

    def _claim_once(self, timeout: float) -> tuple[int, int]:
        """Make the folders, lock them and check their format."""
        self.cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        outer = self.cache_dir.stat()
        is_ours = outer.st_uid == os.geteuid() and not outer.st_mode & stat.S_ISVTX
        if is_ours and outer.st_mode & 0o077 and not os.listdir(self.cache_dir):
            self.cache_dir.chmod(0o700)
        self.path.mkdir(0o700, exist_ok=True)
        folder = os.open(self.path, FOLDER_FLAGS)
        try:
            if os.fstat(folder).st_uid != os.geteuid():
                raise UserError(f"{self.path} belongs to another user; choose another --cache-dir")
            self._lock(folder, timeout)
            self._check_format()
            if os.fstat(folder).st_mode & 0o077:
                os.fchmod(folder, 0o700)
            (self.path / "data").mkdir(0o700, exist_ok=True)
            data = os.open("data", FOLDER_FLAGS, dir_fd=folder)
        except BaseException:
            os.close(folder)
            raise
        try_lock(data)
        return folder, data

    def _lock(self, folder: int, timeout: float) -> None:
        started = time.monotonic()
        while not try_lock(folder):
            waited = time.monotonic() - started
            if waited >= timeout and (waited >= 60 * timeout or not is_closing(folder)):
                raise CacheInUse(
                    f"the cache folder {self.cache_dir} is in use by another mount; "
                    "give this one its own --cache-dir"
                )
            time.sleep(0.02)

    def _check_format(self) -> None:
        marker = self.path / "format"
        text = marker.read_bytes().strip() if marker.exists() else b""
        found = int(text) if text.isdigit() and len(text) < 10 else 0
        if found > FORMAT:
            raise UserError(
                f"the cache in {self.cache_dir} has format {found}, newer than this cachefs "
                f"knows ({FORMAT}); upgrade cachefs or choose another --cache-dir"
            )
        if found != FORMAT:
            marker.write_text(f"{FORMAT}\n")


def _write_fully(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        if not (written := os.pwrite(fd, view, offset)):
            raise os_error(errno.EIO)
        view, offset = view[written:], offset + written
