"""cachefs flush: drop cached data, and what is remembered about names."""

import functools
import os
from collections.abc import Iterator

import trio

from cachefs.control.protocol import Message
from cachefs.control.request import PathError, Request
from cachefs.errors import cause
from cachefs.fs.nodes import NEVER, Directory
from cachefs.fs.vfs import Vfs
from cachefs.model import relative_to
from cachefs.storage.ledger import PINNED, Row

_MAX_LISTED = 1000
_BATCH = 256
_NOTIFY_SECONDS = 2.0


async def flush(vfs: Vfs, request: Request) -> Message:
    catalog = vfs.context.catalog
    report: Message = dict.fromkeys(
        ("freed_bytes", "freed_files", "spared_bytes", "spared_files"), 0
    )
    report["spared"] = []

    def spare(key: bytes, size: int, reason: str) -> None:
        report["spared_bytes"] += size
        report["spared_files"] += 1
        if len(report["spared"]) < _MAX_LISTED:
            path = relative_to(key, vfs.context.key(b"")) or b""
            report["spared"].append({"path": os.fsdecode(path), "reason": reason})

    paths = {await _real_path(vfs, path, request) for path in request.paths}
    for path in sorted(paths):
        if any(
            b"/".join(path.split(b"/")[:depth]) in paths
            for depth in range(path.count(b"/") + bool(path))
        ):
            continue
        key = vfs.context.key(path)
        for file in vfs.files.all():
            entry = file.content.entry
            if entry and not entry.gone and relative_to(entry.path, key) is not None:
                if not file.handles and not file.stamping:
                    vfs.files.end_run(file)
                elif not file.handles:
                    await vfs.metadata.answers.briefly(functools.partial(vfs.files.settle, file))
                catalog.save(entry)
                if not entry.gone and not entry.row and entry.held():
                    spare(entry.path, entry.held(), "open")
        for count, row in enumerate(_rows(vfs, key), 1):
            if reason := "pinned" if row.standing == PINNED else catalog.why_kept(row.id, row.size):
                spare(row.path, row.held, reason)
            else:
                catalog.evict(row)
                report["freed_bytes"] += row.held
                report["freed_files"] += 1
            if count % _BATCH == 0:
                await trio.lowlevel.checkpoint()
        await _expire(vfs, path)
    catalog.bury_doomed()
    catalog.ledger.commit()
    return report


def _rows(vfs: Vfs, key: bytes) -> Iterator[Row]:
    """Each row as it is now: others evict and fill while a flush pauses."""
    ledger = vfs.context.catalog.ledger
    return filter(None, (ledger.by_id(row.id) for row in ledger.under(key)))


async def _real_path(vfs: Vfs, path: bytes, request: Request) -> bytes:
    """The path without symlinks. While the source is away, it is taken as typed."""
    real = path

    async def resolve() -> None:
        nonlocal real
        real = vfs.tree.path(await vfs.links.resolve(path, request.who))

    try:
        await vfs.metadata.answers.briefly(resolve)
    except (FileNotFoundError, NotADirectoryError) as error:
        if not next(vfs.context.catalog.ledger.under(vfs.context.key(path)), None):
            raise PathError(path, cause(error)) from None
    except PermissionError:
        pass  # the source may squash root, who still owns the cache
    return real


async def _expire(vfs: Vfs, path: bytes) -> None:
    """Have the source asked again, which is how changes show under --ttl inf."""
    if (top := vfs.tree.find(path)) is None or vfs.context.source.problem:
        return
    vfs.metadata.answers.void()
    names = []
    for count, node in enumerate(vfs.tree.walk(top), 1):
        vfs.tree.expire(node)
        if isinstance(node, Directory):
            node.attrs_checked = NEVER
            node.listed = None if node.listed is None else NEVER
            vfs.kernel.expire_attrs(node.id)
        elif node.lookups:
            names += [(folder.id, name) for folder, name in vfs.tree.names(node)]
        if count % _BATCH == 0:
            await trio.lowlevel.checkpoint()
    for start in range(0, len(names), _BATCH):
        with trio.move_on_after(_NOTIFY_SECONDS) as scope:
            await vfs.kernel.expire_names(names[start : start + _BATCH])
        if scope.cancelled_caught:
            return
