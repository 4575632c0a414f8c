"""cachefs flush: drop cached data, and what is remembered about names."""

import functools
import os

import trio

from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.ledger import PINNED, Row
from cachefs.errors import PathError, cause
from cachefs.model import Who, relative_to
from cachefs.vfs.vfs import Vfs


class Flusher:
    """Evicts what nobody uses under some paths, and reports what it had to spare."""

    def __init__(self, vfs: Vfs) -> None:
        self._inodes, self._paths, self._files = vfs.inodes, vfs.inodes.paths, vfs.files
        self._namespace, self._link = vfs.namespace, vfs.source.link
        self._records, self._catalog = vfs.cache.records, vfs.cache.catalog

    async def flush(self, typed: list[bytes], who: Who) -> Report:
        records = self._records
        counts = "freed_bytes", "freed_files", "spared_bytes", "spared_files"
        report: Report = {**dict.fromkeys(counts, 0), "spared": []}
        paths = {await self._real_path(path, who) for path in typed}
        for path in sorted(paths):
            names = path.split(b"/") if path else []
            if any(b"/".join(names[:depth]) in paths for depth in range(len(names))):
                continue
            key = self._paths.key_of(path)
            await self._close_idle(key, report)
            async for page in records.pages_under(key):
                await records.call(functools.partial(self._evict, page, report))
            await self._expire(path)
        await records.call(records.delete_unlisted)
        await records.call(records.ledger.commit)
        return report

    async def _close_idle(self, key: bytes, report: Report) -> None:
        for file in self._files.table.all():
            path, entry = self._paths.key(file.node), file.cached
            if not entry or relative_to(path or entry.path, key) is None:
                continue
            if not file.handles.count:
                with self._files.holding(file.node):
                    await self._link.unless_away(file.writes.finish)
                await trio.lowlevel.checkpoint()
                self._files.closer.close(file)
            self._catalog.save(entry)
            if not entry.gone and not entry.row and entry.held():
                self._spare(report, path or entry.path, entry.held(), "open")

    def _evict(self, page: list[Row], report: Report) -> None:
        """Blocks. It takes each row as it is now: others evict and fill while a flush pauses."""
        records = self._records
        for row in filter(None, (records.ledger.by_id(row.id) for row in page)):
            if reason := "pinned" if row.priority == PINNED else records.reason_to_stay(row):
                self._spare(report, row.path, row.held, reason)
            else:
                records.evict(row)
                report["freed_bytes"] += row.held
                report["freed_files"] += 1

    def _spare(self, report: Report, key: bytes, size: int, reason: str) -> None:
        report["spared_bytes"] += size
        report["spared_files"] += 1
        if len(report["spared"]) < MAX_LISTED:
            path = relative_to(key, self._paths.key_of(b"")) or b""
            report["spared"].append({"path": os.fsdecode(path), "reason": reason})

    async def _real_path(self, path: bytes, who: Who) -> bytes:
        """The path without symlinks. While the source is away, it is taken as typed."""
        real, ledger, key = path, self._records.ledger, self._paths.key_of(path)

        async def resolve() -> None:
            nonlocal real
            try:
                node = await self._namespace.links.resolve(path, who)
            except FileNotFoundError:  # an old listing may have said so
                self._inodes.kernel.expire_attrs(self._inodes.invalidator.expect_new(path)[0].id)
                node = await self._namespace.links.resolve(path, who)
            real = self._inodes.table.path(node)

        try:
            await self._link.unless_away(resolve)
        except (FileNotFoundError, NotADirectoryError) as error:
            if not await self._records.call(lambda: next(ledger.under(key), None)):
                raise PathError(path, cause(error)) from None
        except PermissionError:
            pass  # the source may squash root, who still owns the cache
        return real

    async def _expire(self, path: bytes) -> None:
        """Have the source asked again."""
        await self._inodes.table.until_restored()
        self._inodes.expiry.note_flush()
        self._records.index.shared.doubt_paths()
        if (top := self._inodes.table.find(path)) and not self._link.problem:
            await self._inodes.invalidator.flush(top, self._namespace.negatives.take_lent)
