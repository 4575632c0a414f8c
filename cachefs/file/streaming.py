"""One check of a file's stamps for many chunks, so that a stream costs the server few calls.

Such a chunk is written to the cache file when it arrives. It becomes ready only once a `stat` that
began after it was read shows the same version.
"""

import trio

from cachefs.cache.entry import Entry
from cachefs.file.changes import Changes
from cachefs.file.open_file import MAX_WINDOW, Load, OpenFile, Window
from cachefs.logs import chore
from cachefs.model import CHUNK

_LONGEST_WAIT_SECONDS = 1.0
# The kernel's reads ahead can overtake each other by this much.
_NEAR_START_BYTES = CHUNK // 4


def note_miss(file: OpenFile, entry: Entry, offset: int) -> int:
    """Returns for how many chunks its reader may wait. It grows while the reader goes in order."""
    fill, (index, start) = file.fill, divmod(offset, CHUNK)
    if not 0 <= fill.last_miss - index <= 1:
        follows = index > 0 and (entry.is_ready(index - 1) or index - 1 in fill.loads)
        in_order = follows and index > fill.last_miss and start < _NEAR_START_BYTES
        fill.patience = min(2 * fill.patience, MAX_WINDOW) if in_order else 1
        fill.last_miss = index
    return fill.patience


def check_if_due(file: OpenFile) -> None:
    fill = file.fill
    if window := fill.window:
        is_full = len(window.loads) >= min(load.patience for load in window.loads)
        if is_full or not fill.fetching:
            window.due.set()


class Streaming:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def check(self, file: OpenFile, load: Load) -> bool:
        """Have the source's stamps noticed after now. The first who waits asks for all."""
        fill = file.fill
        is_first = fill.window is None
        window = fill.window = fill.window or Window()
        window.loads.append(load)
        check_if_due(file)
        if not is_first:
            await window.done.wait()
        else:
            try:
                with trio.move_on_after(_LONGEST_WAIT_SECONDS):
                    await window.due.wait()
                fill.window = None
                with chore("a check of a stream"):  # a fetch with a check of its own reports it
                    await self._ask(file, window)
            finally:
                fill.window = None if fill.window is window else fill.window
                window.done.set()
        fill.checks_each_chunk |= not window.was_checked
        return window.was_checked

    async def _ask(self, file: OpenFile, window: Window) -> None:
        async with file.gate.fetch():
            if file.reader:
                await self._changes.notice(file, await file.reader.stat(True))
                window.was_checked = True
