"""Protected files. One that is deleted, replaced or overwritten is *kept* on the source.

All calls block. docs/formats.md describes the layout.
"""

import contextlib
import errno
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from cachefs.errors import SOURCE_FAULTS, os_error, tolerate
from cachefs.model import join, relative_to
from cachefs.source.copying import copy_file
from cachefs.source.paths import Paths, closing
from cachefs.system import syscalls

PREFIX = b".cachefs-kept-"
FORMAT = 1
MAX_FILES = 10_000  # in one store
OVERWRITTEN = "overwritten"

_STORE = re.compile(re.escape(PREFIX) + rb"\d+")
_RECORD = re.compile(r"v1-([0-9a-f]{16})-(\d{1,19})\.json")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PART = ".part"  # a copy that is not whole yet
_ABANDONED_SECONDS = 86400
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)


class Kept(NamedTuple):
    store: bytes
    id: str
    path: bytes
    size: int
    kept_at: float
    reason: str


def is_store(name: bytes) -> bool:
    return name.startswith(PREFIX) and _STORE.fullmatch(name) is not None


def files_in_store(path: str) -> list[os.stat_result]:
    stems = (name.removesuffix(".json") for name in filter(_RECORD.fullmatch, os.listdir(path)))
    files = (os.path.join(path, stem) for stem in stems)
    return [os.lstat(file) for file in files if os.path.lexists(file)]


def remove_store(path: str) -> None:
    store = os.open(path, _FOLDER)
    try:
        for name in filter(_RECORD.fullmatch, os.listdir(store)):
            _remove(store, name.removesuffix(".json"))
    finally:
        os.close(store)
    with tolerate({errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT}):  # it holds something else too
        os.rmdir(path)


def _folders_above(path: bytes) -> list[bytes]:
    parts = path.split(b"/") if path else []
    return [b"/".join(parts[:depth]) for depth in range(len(parts))]


class Protector:
    """Owns the folders of kept files, and how long they keep each."""

    def __init__(self, paths: Paths, count: int, age: float) -> None:
        self._paths, self._count, self._age = paths, count, age
        self._used: set[bytes] = set()

    @contextlib.contextmanager
    def keeping(self, folder: int, path: bytes, reason: str) -> Iterator[bool]:
        """Keep a file that the block is about to remove. Yields whether its name is still there.

        `folder` holds it. If it cannot be kept, this raises and the block does not run.
        """
        name = path.rpartition(b"/")[2]
        device = self._paths.stat(folder).dev
        # SMB can refuse to replace a file that was just linked, and its client then deletes it.
        link = reason == "replaced" and not self._paths.devices.is_smb(device)
        with self._store_for(path, device) as (top, store):
            stem, record = _new_record(path, top, reason)
            moved = False
            try:
                _write_record(store, stem, record)
                moved = _link_or_move(folder, name, store, stem, link)
                yield not moved
            except OSError:
                # A rename that reports an error may still have removed or replaced the name.
                if not self._links(folder, name):
                    with contextlib.suppress(FileNotFoundError):
                        os.rename(stem, name, src_dir_fd=store, dst_dir_fd=folder)
                links = self._links(store, stem.encode())
                if links == 0 or (links > 1 and not moved):
                    _remove(store, stem)
                raise
            with tolerate(SOURCE_FAULTS):
                self._prune(store)

    def keep_copy(self, original: int, path: bytes) -> None:
        """Keep a file that is about to be changed in place. The copy gets its name once whole."""
        with self._store_for(path, self._paths.stat(original).dev) as (top, store):
            stem, record = _new_record(path, top, OVERWRITTEN)
            try:
                _write_record(store, stem, record)
                how = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with closing(os.open(stem + _PART, how, 0o600, dir_fd=store)) as copy:
                    copy_file(original, copy)
                os.rename(stem + _PART, stem, src_dir_fd=store, dst_dir_fd=store)
            except OSError:
                _remove(store, stem)
                raise
            with tolerate(SOURCE_FAULTS):
                self._prune(store)

    def find(self, path: bytes) -> list[Kept]:
        """What is kept from at or under a path, newest first, as far as the caller may see."""
        found = [
            kept
            for store in self._stores_for(path)
            for kept in self._read_store(store)
            if relative_to(kept.path, path) is not None
        ]
        return sorted(found, key=lambda kept: -kept.kept_at)

    def restore(self, kept: Kept) -> None:
        """Put a file back, with the folders it was in. Raises FileExistsError, never replaces."""
        for folder_path in _folders_above(kept.path)[1:]:
            with (
                self._paths.parent(folder_path) as (folder, name),
                contextlib.suppress(FileExistsError),
            ):
                syscalls.set_thread_umask(0o022)
                os.mkdir(name, dir_fd=folder)
        with (
            self._paths.opened(kept.store, _FOLDER) as store,
            self._paths.parent(kept.path) as (folder, name),
        ):
            try:
                os.link(kept.id, name, src_dir_fd=store, dst_dir_fd=folder, follow_symlinks=False)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                # Claim the name first: few network file systems rename without replacing.
                os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
                os.rename(kept.id, name, src_dir_fd=store, dst_dir_fd=folder)
            _remove(store, kept.id)

    def restore_over(self, kept: Kept) -> None:
        """Put a file back in place of the regular file that has its name, which is kept in turn."""
        with (
            self._paths.opened(kept.store, _FOLDER) as store,
            self._paths.parent(kept.path) as (folder, name),
        ):
            if not stat.S_ISREG(self._paths.stat(folder, name).mode):
                raise os_error(errno.EEXIST)
            with self.keeping(folder, kept.path, "replaced"):
                os.rename(kept.id, name, src_dir_fd=store, dst_dir_fd=folder)
            _remove(store, kept.id)

    def prune_all(self) -> None:
        for path in self._stores_for(b""):
            with tolerate(SOURCE_FAULTS), self._paths.opened(path, _FOLDER) as store:
                self._prune(store)

    def _links(self, folder: int, name: bytes) -> int:
        """The server's own count, never the client's memory of it. 0 if the name is free."""
        try:
            return max(1, self._paths.stat(folder, name, sync=True).nlink)
        except FileNotFoundError:
            return 0

    def _stores_for(self, path: bytes) -> set[bytes]:
        stores = set(self._used)
        own = b"%b%d" % (PREFIX, os.geteuid())
        for top in [*_folders_above(path), path]:
            stores.add(join(top, own))
            if os.geteuid() == 0:
                with tolerate(SOURCE_FAULTS), self._paths.opened(top, _FOLDER) as fd:
                    names = map(os.fsencode, os.listdir(fd))
                    stores.update(join(top, name) for name in names if is_store(name))
        return stores

    @contextlib.contextmanager
    def _store_for(self, path: bytes, device: int) -> Iterator[tuple[bytes, int]]:
        """The caller's store in the highest folder that takes it, so that `rm -r` works below."""
        failure: OSError = os_error(errno.EXDEV)
        for top in _folders_above(path):
            store = join(top, b"%b%d" % (PREFIX, os.geteuid()))
            try:
                with self._paths.parent(store) as (folder, name):
                    if self._paths.stat(folder).dev != device:
                        continue
                    with contextlib.suppress(FileExistsError):
                        syscalls.set_thread_umask(0o077)
                        os.mkdir(name, 0o700, dir_fd=folder)
                    fd = os.open(name, _FOLDER, dir_fd=folder)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
                    raise
                failure = error
                continue
            try:
                self._used.add(store)
                yield top, fd
            finally:
                os.close(fd)
            return
        raise failure

    def _read_store(self, path: bytes) -> Iterator[Kept]:
        top = path.rpartition(b"/")[0]
        hidden = contextlib.suppress(FileNotFoundError, PermissionError)
        with hidden, self._paths.opened(path, _FOLDER) as store:
            for match in filter(None, map(_RECORD.fullmatch, os.listdir(store))):
                stem = match[0].removesuffix(".json")
                with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                    record = json.loads(_read_record(store, stem))
                    inner = os.fsencode(record["path"])
                    size = os.lstat(stem, dir_fd=store).st_size
                    if record["format"] == FORMAT and not {b"", b".."} & set(inner.split(b"/")):
                        when = int(match[2]) / 1e9
                        yield Kept(path, stem, join(top, inner), size, when, record["reason"])

    def _prune(self, store: int) -> None:
        names = set(os.listdir(store))
        matches = filter(None, map(_RECORD.fullmatch, names))
        seen: dict[str, int] = {}
        for rank, match in enumerate(sorted(matches, key=lambda match: -int(match[2]))):
            stem, age = match[0].removesuffix(".json"), time.time() - int(match[2]) / 1e9
            if stem in names:
                seen[match[1]] = seen.get(match[1], 0) + 1
                is_due = age > self._age or seen[match[1]] > self._count or rank >= MAX_FILES
            else:  # another machine may be copying it now
                is_due = age > _ABANDONED_SECONDS
            if is_due:
                _remove(store, stem)


def _new_record(path: bytes, top: bytes, reason: str) -> tuple[str, bytes]:
    """The name that a file gets in the store under `top`, and the text that describes it."""
    inner = relative_to(path, top) or b""
    record = {"format": FORMAT, "path": os.fsdecode(inner), "reason": reason}
    return f"v1-{xxhash.xxh3_64_hexdigest(inner)}-{time.time_ns()}", json.dumps(record).encode()


def _write_record(store: int, stem: str, record: bytes) -> None:
    fd = os.open(f"{stem}.json", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=store)
    with open(fd, "wb") as file:
        # The source may map our uid to another, so a file of our own tells whose the store is.
        if os.fstat(fd).st_uid != os.fstat(store).st_uid:
            raise os_error(errno.EACCES)
        file.write(record)


def _read_record(store: int, stem: str) -> bytes:
    fd = os.open(f"{stem}.json", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=store)
    with open(fd, "rb") as file:
        return file.read(1 << 16) if stat.S_ISREG(os.fstat(fd).st_mode) else b""


def _link_or_move(folder: int, name: bytes, store: int, stem: str, link: bool) -> bool:
    """A link keeps the name in place until the rename replaces it. Returns whether it moved."""
    if link:
        try:
            os.link(name, stem, src_dir_fd=folder, dst_dir_fd=store, follow_symlinks=False)
            return False
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
    os.rename(name, stem, src_dir_fd=folder, dst_dir_fd=store)
    return True


def _remove(store: int, stem: str) -> None:
    for name in (stem, stem + _PART, f"{stem}.json"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=store)
