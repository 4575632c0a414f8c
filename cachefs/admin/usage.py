"""status --by-user: whose data is cached, and who holds files open."""

import collections
import functools
import os

from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.cache import Cache
from cachefs.cache.owners import UNKNOWN, Usage
from cachefs.inodes.inodes import Inodes
from cachefs.journal import OPENED, Journal, Kind
from cachefs.model import Who


class UserReport:
    """Counts by user what the cache and the journal know."""

    def __init__(self, inodes: Inodes, cache: Cache, journal: Journal) -> None:
        self._table, self._journal = inodes.table, journal
        self._records, self._catalog = cache.records, cache.catalog

    async def by_user(self, only: Who) -> list[Report]:
        """What others read is not everybody's business, so a user sees `only` their own line."""
        self._catalog.save_active()
        usage, handles = await self._records.call(self._count), self._handles()
        uids = {*usage, *handles} if only is None else {only.uid}
        lines = map(functools.partial(self._line, usage, handles), uids)
        return sorted(lines, key=lambda line: (-line["used_bytes"], line["uid"] or 0))

    def _line(self, usage: dict[int, Usage], handles: dict[int, list[int]], uid: int) -> Report:
        use, held = usage.get(uid, Usage()), handles.get(uid, [])
        nodes = filter(None, map(self._table.known, list(dict.fromkeys(held))[:MAX_LISTED]))
        return {
            "uid": None if uid == UNKNOWN else uid,
            "used_bytes": use.charge,
            "cached_bytes": use.held,
            "cached_files": use.files,
            "open_handles": len(held),
            "open_files": sorted(os.fsdecode(self._table.path(node)) for node in nodes),
        }

    def _handles(self) -> dict[int, list[int]]:
        """The nodes that each user has opened, once for each handle."""
        found = collections.defaultdict(list)
        for fh in self._journal.keys(Kind.OPEN_FILE):
            if record := self._journal.get(Kind.OPEN_FILE, fh):
                _, node, uid, _, _ = OPENED.unpack(record)
                found[uid].append(node)
        return found

    def _count(self) -> dict[int, Usage]:
        """Blocks. A file that is being written has no row yet."""
        records = self._records
        if not records.owners:
            totals = records.ledger.totals()
            return {os.geteuid(): Usage(totals.files, totals.charge, totals.held)}
        usage = records.owners.usage()
        for entry in list(records.claimed.values()):
            if entry.exists and not entry.row:
                files, charge, held = usage.get(entry.owner, Usage())
                usage[entry.owner] = Usage(files + 1, charge + entry.charge, held + entry.held())
        return usage
