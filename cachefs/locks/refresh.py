"""Whoever gets a lock reads what its last holder wrote."""

from collections.abc import Iterable

import trio

from cachefs.errors import CACHE_DISK_FAULTS, SourceChanged, tolerate
from cachefs.file.files import Files
from cachefs.file.open_file import OpenFile
from cachefs.inodes.states import CACHING, Event
from cachefs.model import PASSTHROUGH_MIN_SIZE, Attrs
from cachefs.quirks import formats


async def after_lock(files: Files, file: OpenFile) -> None:
    await file.copy.load()
    await file.source.connected()
    async with file.writes.restamping():
        found = await file.source.stat(sync=True)
        await file.check.wait()
        is_same = file.state in CACHING and found.stamps == file.attrs.stamps
        if is_same and not _may_hide_a_write(files, file, found):
            return
        if file.handles.are_passed_through() or await _is_mapped(files, file):
            if is_same and await _has_the_same_bytes(file):
                return
            await _fetch_in_place(file, found)
        else:
            files.revalidator.follow_source(file.node, Event.LOCKED, found)
        file.check.note_stamped(trio.current_time())
    files.inodes.kernel.expire_attrs(file.node.id)
    await file.pages.make_current()


async def before_unlock(files: Files, nodes: Iterable[int], with_pages: bool) -> None:
    """Stamps that were learnt later could be the next holder's, and would pass for ours."""
    for file in filter(None, map(files.table.by_node.get, nodes)):
        with file.holding():
            if with_pages:
                await file.pages.write_back()
            await file.writes.stamp()


def _may_hide_a_write(files: Files, file: OpenFile, found: Attrs) -> bool:
    """Two holders can write within one tick of the server's clock."""
    if file.cached and file.cached.is_unconfirmed:
        return True
    return found.size > 0 and (file.writes.any or files.revalidator.is_recent(found))


async def _is_mapped(files: Files, file: OpenFile) -> bool:
    """By a passed-through handle that has closed."""
    entry = file.cached
    if not entry or not files.cache.index.passthrough or file.state not in CACHING:
        return False
    if entry.attrs.size < PASSTHROUGH_MIN_SIZE or formats.of(entry.head).is_written_while_read:
        return False
    with tolerate(CACHE_DISK_FAULTS):
        return await file.copy.is_mapped()
    return False


async def _has_the_same_bytes(file: OpenFile) -> bool:
    if file.cached:
        file.cached.doubt_all()
    return await file.comparer.all_match()


async def _fetch_in_place(file: OpenFile, found: Attrs) -> None:
    """Passed-through handles can read nothing but the cache file that they have."""
    entry = file.cached
    try:
        if entry:
            await file.source.connect()
            await file.updater.resize(min(found.size, file.attrs.size))
            await file.updater.refetch(0, found.size)
        if not entry or entry is not file.cached:
            raise SourceChanged
    except OSError:
        file.copy.drop()
        raise
    entry.confirm_all()
    file.copy.note_new_bytes()
    file.comparer.forget_witnesses()
    file.apply(Event.STAMPED, found)
    file.apply(Event.DISTRUSTED)
