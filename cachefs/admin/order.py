"""Where a job is in the order that it announced. Pure bookkeeping; ahead.py acts on it.

    passed   | window                        | queue
    opened   | fetched, and held for the job | announced

A job keeps to its order only roughly: workers overtake each other, a rank skips the files of the
others, and a resumed job starts in the middle. So each item leaves the window by its own open, and
one that the job has left a whole window behind counts as skipped.
"""

import collections
import itertools
import math
import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from cachefs.cache.awaited import Uses

_REMEMBERED = 16_384
# A job that has opened nothing in the window for this long may be beyond it.
_LOST_SECONDS = 1.0
# A loader that drops its last batch never opens the end of the list.
_TAIL_SECONDS = 60.0


@dataclass(eq=False, slots=True)
class Item:
    position: int  # in the list
    path: bytes  # as announced, relative to the source
    key: bytes  # its path in the cache: a guess until it is looked up, since links may lead on
    since: float = 0.0  # only a later use is the job's
    asked: float = 0.0  # when its fetch began
    size: int = 0  # its share of the window
    start: int = 0  # the bytes before it in the list
    was_unread: bool = False  # at some look
    seen: Uses = Uses(0, 0.0, 0.0)  # noqa: RUF009


def sample(items: Collection[Item], most: int) -> list[Item]:
    """Evenly spread, and others each time."""
    stride = len(items) // most + 1
    return list(itertools.islice(items, random.randrange(stride), None, stride))


class Order:
    """Owns one announced list, and the job's progress through it. Times are those of uses."""

    def __init__(self, now: float) -> None:
        self.queue = collections.deque[Item]()
        self.window: dict[bytes, Item] = {}
        self.size = 0  # of the window
        self.is_complete = False  # no more will be announced
        self.progressed = now  # when the job last opened an item
        self.passes = 0
        self._taken = math.inf  # the job has been given the items before this position
        self._announced = self._length = self._front = 0
        self._front_position = self._last_position = -1
        # The latest items to leave the window. Uses from before them were of an earlier epoch.
        self._left = collections.OrderedDict[bytes, float]()
        self._horizon = now

    @property
    def oldest(self) -> int:
        """The position before which nothing is awaited."""
        firsts = itertools.chain(self.window.values(), self.queue)
        return next((item.position for item in firsts), self._announced)

    def announce(self, items: list[Item], taken: float, is_complete: bool) -> None:
        self.queue.extend(items)
        self._announced = items[-1].position + 1 if items else self._announced
        self._taken, self.is_complete = taken, is_complete

    def enter(self, item: Item, now: float) -> bool:
        """Move the first of the queue into the window, unless its file is there already."""
        self.queue.popleft()
        if item.key in self.window:
            return False
        item.since = now if item.key in self._left else self._horizon
        item.start = self._length
        self.window[item.key], self._last_position = item, item.position
        return True

    def has(self, item: Item) -> bool:
        return self.window.get(item.key) is item

    def grow(self, item: Item, size: int) -> None:
        item.size += size
        self.size += size
        self._length += size

    def observe(self, item: Item, seen: Uses, now: float) -> bool:
        """Returns whether the job has opened it."""
        item.seen = seen
        if not self._is_opened(item, seen, item.since):
            item.was_unread = True
            return False
        self.progressed, self.passes = now, self.passes + 1
        self._front_position = max(self._front_position, item.position)
        if item.was_unread:  # or the use may have been another prefetch's
            self._front = max(self._front, item.start)
        return True

    def is_beyond_front(self, item: Item) -> bool:
        return item.position > self._front_position

    def around_front(self, count: int) -> list[Item]:
        """What the job will open next: that many beyond its furthest open, and as many before."""
        before, items = collections.deque[Item](maxlen=count), iter(self.window.values())
        for item in items:
            if self.is_beyond_front(item):
                return [*before, item, *itertools.islice(items, count - 1)]
            before.append(item)
        return list(before)

    def skipped(self, budget: int, before: int) -> list[Item]:
        """What the job will not open any more. It has left all positions `before` behind."""
        while self.queue and self.queue[0].position < before:
            self.queue.popleft()

        def is_behind(item: Item) -> bool:
            return self._front - item.start >= budget or item.position < before

        return list(itertools.takewhile(is_behind, self.window.values()))

    def leave(self, item: Item, now: float) -> None:
        del self.window[item.key]
        self.size -= item.size
        self._left[item.key] = now
        self._left.move_to_end(item.key)
        if len(self._left) > _REMEMBERED:
            self._horizon = self._left.popitem(last=False)[1]

    def is_lost(self, now: float) -> bool:
        return now - self.progressed > _LOST_SECONDS

    def found_in_queue(self, uses: Iterable[tuple[Item, Uses]]) -> Item | None:
        """The furthest item that the job has opened since it was last seen in the window."""
        keys = {
            item.key
            for item, seen in uses
            if item.key not in self._left and item.key not in self.window
            if self._is_opened(item, seen._replace(is_open=False), self.progressed)
        }
        found = None
        for item in self.queue if keys else ():
            if item.key in keys:  # a list of several epochs names it again
                keys.remove(item.key)
                found = item
        return found

    def is_over(self, now: float) -> bool:
        if self.queue or not self.is_complete:
            return False
        is_at_end = self._front_position >= self._last_position
        has_begun = self.passes > 0 or self._taken < math.inf
        seconds = _LOST_SECONDS if is_at_end else _TAIL_SECONDS if has_begun else math.inf
        return not self.window or now - self.progressed > seconds

    def _is_opened(self, item: Item, seen: Uses, since: float) -> bool:
        return item.position < self._taken and (seen.is_open or seen.last_use > since)
