"""Descriptors of folders in recent use. A descriptor follows its folder when that is moved."""

import collections
import os
import threading

Key = tuple[int, int]  # a folder's identity


class Anchors:
    """Owns O_PATH descriptors, which cost the server nothing and close without waiting."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._open: collections.OrderedDict[Key, int] = collections.OrderedDict()
        self._unwanted: list[int] = []

    def __contains__(self, key: Key) -> bool:
        return key in self._open

    def adopt(self, key: Key, fd: int) -> None:
        """Keep a descriptor, or close it if its folder has one."""
        with self._lock:
            if self._open.setdefault(key, fd) != fd:
                self._unwanted.append(fd)
            self._open.move_to_end(key)
            if len(self._open) > self._most:
                self._unwanted.append(self._open.popitem(last=False)[1])
        self.close_unwanted()

    def copy(self, key: Key) -> int | None:
        """A descriptor that the caller must close."""
        with self._lock:
            if key not in self._open:
                return None
            self._open.move_to_end(key)
            return os.dup(self._open[key])

    def drop(self, *keys: Key) -> None:
        """This closes nothing, so the event loop may call it."""
        with self._lock:
            self._unwanted += [self._open.pop(key) for key in keys if key in self._open]

    def drop_all(self) -> None:
        self.drop(*self._open.copy())

    def close_unwanted(self) -> None:
        with self._lock:
            unwanted, self._unwanted = self._unwanted, []
        for fd in unwanted:
            os.close(fd)
