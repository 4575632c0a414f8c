"""cachefs flush: drop cached data, and what is remembered about names."""

import functools
import os

import trio

from cachefs.admin.report import MAX_LISTED, Report
from cachefs.cache.catalog import Catalog
from cachefs.cache.ledger import PINNED, Row
from cachefs.cache.records import Records
from cachefs.errors import PathError, cause
from cachefs.file.closing import Closing
from cachefs.file.node import Directory, Kernel
from cachefs.file.open_file import OpenFiles
from cachefs.file.writing import Writing
from cachefs.fs.absences import Absences
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.links import Links
from cachefs.fs.nodes import Tree
from cachefs.fs.places import Places
from cachefs.model import Who, relative_to
from cachefs.source.link import Link

_BATCH = 256


class Flusher:
    def __init__(
        self,
        tree: Tree,
        places: Places,
        links: Links,
        answers: Answers,
        lifetimes: Lifetimes,
        absences: Absences,
        files: OpenFiles,
        closing: Closing,
        writing: Writing,
        records: Records,
        catalog: Catalog,
        link: Link,
        kernel: Kernel,
    ) -> None:
        self._tree, self._places, self._links, self._answers = tree, places, links, answers
        self._lifetimes, self._absences = lifetimes, absences
        self._files, self._closing, self._writing = files, closing, writing
        self._records, self._catalog, self._link, self._kernel = records, catalog, link, kernel

    async def flush(self, typed: list[bytes], who: Who) -> Report:
        records = self._records
        counts = "freed_bytes", "freed_files", "spared_bytes", "spared_files"
        report: Report = {**dict.fromkeys(counts, 0), "spared": []}
        paths = {await self._real_path(path, who) for path in typed}
        for path in sorted(paths):
            names = path.split(b"/") if path else []
            if any(b"/".join(names[:depth]) in paths for depth in range(len(names))):
                continue
            key = self._places.key_of(path)
            await self._close_idle(key, report)
            async for page in records.pages_under(key):
                await records.call(functools.partial(self._evict, page, report))
            await self._expire(path)
        await records.call(records.delete_unlisted)
        await records.call(records.ledger.commit)
        return report

    async def _close_idle(self, key: bytes, report: Report) -> None:
        for file in self._files.all():
            path, entry = self._places.key(file.node), file.cached
            if not entry or relative_to(path or entry.path, key) is None:
                continue
            if not file.handles:
                with self._files.holding(file.node):
                    await self._link.unless_away(functools.partial(self._writing.finish, file))
                await trio.lowlevel.checkpoint()
                self._closing.close(file)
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
            path = relative_to(key, self._places.key_of(b"")) or b""
            report["spared"].append({"path": os.fsdecode(path), "reason": reason})

    async def _real_path(self, path: bytes, who: Who) -> bytes:
        """The path without symlinks. While the source is away, it is taken as typed."""
        real, ledger, key = path, self._records.ledger, self._places.key_of(path)

        async def resolve() -> None:
            nonlocal real
            try:
                node = await self._links.resolve(path, who)
            except FileNotFoundError:  # an old listing may have said so
                self._kernel.expire_attrs(self._tree.expect_new(path)[0].id)
                node = await self._links.resolve(path, who)
            real = self._places.path(node)

        try:
            await self._link.unless_away(resolve)
        except (FileNotFoundError, NotADirectoryError) as error:
            if not await self._records.call(lambda: next(ledger.under(key), None)):
                raise PathError(path, cause(error)) from None
        except PermissionError:
            pass  # the source may squash root, who still owns the cache
        return real

    async def _expire(self, path: bytes) -> None:
        """Have the source asked again. That is how changes show under --ttl inf or --immutable."""
        await self._tree.until_all_recalled()
        self._lifetimes.note_flush()
        if (top := self._tree.find(path)) is None or self._link.problem:
            return
        self._answers.void()
        names = []
        for count, node in enumerate(self._tree.walk(top), 1):
            self._tree.expire_all_of(node)
            if isinstance(node, Directory):
                self._kernel.expire_attrs(node.id)
            elif node.lookups:
                names += self._tree.names(node)
            if self._lifetimes.is_immutable(node):
                self._lifetimes.let_go(node)
            if count % _BATCH == 0:
                await trio.lowlevel.checkpoint()
        names += [
            (folder, name)
            for folder, name in self._absences.take_lent()
            if not isinstance(folder.children.get(name), Directory)  # it may have mounts on it
        ]
        await self._lifetimes.expire_in_kernel(names)
