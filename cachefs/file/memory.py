"""The bytes of a file that stays in memory, as LMDB's lock file does."""

import errno
from typing import TYPE_CHECKING

from cachefs.errors import os_error
from cachefs.file.ports import FileLog
from cachefs.inodes.states import IN_MEMORY
from cachefs.model import Bytes

if TYPE_CHECKING:
    from cachefs.file.open_file import OpenFile

MOST_BYTES = 64 << 20


class Memory:
    """Owns those bytes, which count only in the states of `IN_MEMORY`."""

    def __init__(self, file: "OpenFile", log: FileLog) -> None:
        self._file, self._log = file, log
        self.data = bytearray()

    @property
    def is_used(self) -> bool:
        return self._file.state in IN_MEMORY

    def write(self, offset: int, data: Bytes) -> None:
        self._resize(max(len(self.data), offset + len(data)))
        self.data[offset : offset + len(data)] = data
        self._log.note_memory(self._file.node, self.data)

    def truncate(self, size: int) -> None:
        if size != len(self.data):
            self._resize(size)
            self._log.note_memory(self._file.node, self.data)

    def _resize(self, size: int) -> None:
        if size > MOST_BYTES:
            raise os_error(errno.EFBIG)
        del self.data[size:]
        self.data += bytes(size - len(self.data))
