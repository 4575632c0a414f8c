"""What the ledger has of one folder's small files, so that each need not be asked for.

Nothing is claimed, so a file may have left the cache or changed since. Its hash tells.
"""

import bisect
import itertools
import struct

from cachefs.cache.entry import only_hash
from cachefs.cache.ledger import Row
from cachefs.cache.records import Records

_ROWS_A_CALL, _ROWS_A_BLOCK = 1024, 64
# The first fields of its packed attributes, its cache file or 0 if that is not whole, and its hash.
_STORED = struct.Struct("<32sQQ")
_INODE_BYTES = 8


class _Block:
    """Owns the records of a few names. An object for each would double the daemon's memory."""

    __slots__ = "_names", "_records"

    def __init__(self, rows: dict[bytes, Row]) -> None:
        self._names = bytearray(b"/".join([b"", *rows, b""]))
        self._records = bytearray().join(map(_record_of, rows.values()))

    def __contains__(self, name: bytes) -> bool:
        return b"/%b/" % name in self._names

    def pop(self, name: bytes) -> tuple[bytes, int, int] | None:
        if (at := self._names.find(b"/%b/" % name)) < 0:
            return None
        start = self._names.count(b"/", 0, at) * _STORED.size
        record = _STORED.unpack_from(self._records, start)
        del self._names[at : at + len(name) + 1], self._records[start : start + _STORED.size]
        return record


class FolderRows:
    """Owns a record for each name that had a row, until it is taken."""

    def __init__(self) -> None:
        self._blocks = [_Block({})]
        self._starts: list[bytes] = []  # the first name of each block but the first
        self.ends_after = b""  # the last name that was read, if there may be more

    def __contains__(self, name: bytes) -> bool:
        return name in self._block_for(name)

    def lacks(self, name: bytes) -> bool:
        return name not in self and (not self.ends_after or name < self.ends_after)

    async def read(self, records: Records, folder: bytes, most: int) -> None:
        """About that many. Raises `DiskHung`."""
        start, after = len(folder.rstrip(b"/")) + 1, b""

        def read_on() -> bytes:
            rows = list(itertools.islice(records.ledger.in_folder(folder, after), _ROWS_A_CALL))
            for first in range(0, len(rows), _ROWS_A_BLOCK):
                some = rows[first : first + _ROWS_A_BLOCK]
                self._blocks.append(_Block({row.path[start:]: row for row in some}))
                self._starts.append(some[0].path[start:])
            return rows[-1].path if len(rows) == _ROWS_A_CALL else b""

        while (after := await records.call(read_on)) and len(self._starts) * _ROWS_A_BLOCK < most:
            pass
        self.ends_after = after[start:]

    def take(self, name: bytes, packed: bytes, has_real_inode: bool) -> tuple[int, int] | None:
        """Its cache file and hash, if that was all of the version with these attributes."""
        version, file, digest = self._block_for(name).pop(name) or (b"", 0, 0)
        skipped = 0 if has_real_inode else _INODE_BYTES
        return (file, digest) if file and packed.startswith(version[skipped:], skipped) else None

    def _block_for(self, name: bytes) -> _Block:
        return self._blocks[bisect.bisect(self._starts, name)]


def _record_of(row: Row) -> bytes:
    digest = only_hash(row)
    return bytes(_STORED.size) if digest is None else _STORED.pack(row.attrs, row.id, digest)
