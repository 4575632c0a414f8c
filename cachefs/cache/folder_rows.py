"""What the ledger has of one folder's small files, so that each need not be asked for.

Nothing is claimed, so a file may have left the cache or changed since. Its hash tells.
"""

import itertools
import struct

from cachefs.cache.entry import only_hash
from cachefs.cache.records import Records

_ROWS_A_CALL = 1024
# The first fields of its packed attributes, its cache file and its hash. There may be a million.
_STORED = struct.Struct("<32sQQ")
_INODE_BYTES = 8


class FolderRows:
    """Owns a record for each name that had a row, until it is taken."""

    def __init__(self) -> None:
        self._by_name: dict[bytes, bytes] = {}
        self._taken = 0  # since the dictionary was made
        self.ends_after = b""  # the last name that was read, if there may be more

    def __contains__(self, name: bytes) -> bool:
        return name in self._by_name

    def lacks(self, name: bytes) -> bool:
        return name not in self._by_name and (not self.ends_after or name < self.ends_after)

    async def read(self, records: Records, folder: bytes, most: int) -> None:
        """About that many. Raises `DiskHung`."""
        start, after = len(folder.rstrip(b"/")) + 1, b""

        def read_on() -> bytes:
            rows = list(itertools.islice(records.ledger.in_folder(folder, after), _ROWS_A_CALL))
            for row in rows:
                digest = only_hash(row)
                record = b"" if digest is None else _STORED.pack(row.attrs, row.id, digest)
                self._by_name[row.path[start:]] = record
            return rows[-1].path if len(rows) == _ROWS_A_CALL else b""

        while (after := await records.call(read_on)) and len(self._by_name) < most:
            pass
        self.ends_after = after[start:]

    def take(self, name: bytes, packed: bytes, has_real_inode: bool) -> tuple[int, int] | None:
        """Its cache file and hash, if that was all of the version with these attributes."""
        if not (record := self._by_name.pop(name, None)):
            return None
        self._taken += 1
        if self._taken > 2 * len(self._by_name):  # a dictionary never gives room back
            self._by_name, self._taken = dict(self._by_name.items()), 0
        version, file, digest = _STORED.unpack(record)
        skipped = 0 if has_real_inode else _INODE_BYTES
        return (file, digest) if packed.startswith(version[skipped:], skipped) else None
