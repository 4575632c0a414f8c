"""What `cachefs.ahead` returns: the same items, each announced some time before it is given."""

import collections
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from cachefs.announce.feed import LEAD, Feed, locate_for_job
from cachefs.announce.ranges import Ranges
from cachefs.control.client import Locator
from cachefs.model import CHUNK
from cachefs.units import Size, parse_size

T = TypeVar("T")

# The order is read this much faster than the job takes it. By count, so that a run repeats.
_READ_AN_ITEM = 32
_MAX_OFFSET = 1 << 62

Place = tuple[bytes] | tuple[bytes, int, int]


def _places(value: Any) -> Iterator[Place]:
    match value:
        case str() | bytes() | os.PathLike():
            yield (os.fsencode(value),)
        case [path, offset, length] if hasattr(offset, "__index__"):
            offset, length = operator.index(offset), operator.index(length)
            if not (0 <= offset < _MAX_OFFSET and 0 <= length < _MAX_OFFSET):
                raise ValueError(f"{value!r} is no range of a file")
            yield os.fsencode(path), offset, length
        case list() | tuple():
            for each in value:
                yield from _places(each)
        case None:
            pass
        case _:
            raise TypeError(f"{value!r:.80} is neither a path nor (path, offset, length)")


class _Epoch:
    """Owns the threads that serve one pass over the items, and the count of its places."""

    def __init__(self, locator: Locator, where: Callable[[Any], object], size: int) -> None:
        self._locate = functools.partial(locate_for_job, locator)
        self._where, self._size = where, size
        self._feed: Feed | None = None
        self._ranges: Ranges | None = None
        self._pid, self._has_warned = os.getpid(), False
        self.count = 0

    def announce(self, item: object) -> None:
        try:
            for place in _places(self._where(item)) if self._is_ours else ():
                self._put(place)
                self.count += 1
        except Exception as error:  # a hint must never cost the job
            self.count += 1
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"cachefs.ahead skips an item: {error!r}", stacklevel=3)

    def note_taken(self, count: int) -> None:
        for helper in self._helpers():
            helper.taken = count

    def finish(self) -> None:
        for helper in self._helpers():
            helper.finish()

    def stop(self) -> None:
        for helper in self._helpers():
            helper.stop()

    @property
    def _is_ours(self) -> bool:
        """A fork leaves the threads behind."""
        return os.getpid() == self._pid

    def _helpers(self) -> list[Feed | Ranges]:
        return [each for each in (self._feed, self._ranges) if each and self._is_ours]

    def _put(self, place: Place) -> None:
        if len(place) == 1:
            self._feed = self._feed or Feed(self._locate, Size(self._size), is_paced=True)
            self._feed.put(self.count, *place)
        else:
            self._ranges = self._ranges or Ranges(self._size)
            self._ranges.put(self.count, *place)


class Sampler(Generic[T]):
    """Stands in for an iterable, whose length and attributes it has. It owns the current epoch."""

    def __init__(
        self, items: Iterable[T], where: Callable[[T], object] | None, size: str | int
    ) -> None:
        if (fixed := parse_size(str(size)).fixed) < CHUNK:
            raise ValueError(f"the size must be at least 1M, not {size!r}")
        self._items, self._where, self._size = items, where, fixed
        self._epoch: _Epoch | None = None

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._items, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._items, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A trainer that does not see a `DistributedSampler` would split a rank's share again."""
        is_more = hasattr(self._items, "__getitem__") or hasattr(self._items, "__next__")
        return Sampler if is_more else type(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self._items, self._where, self._size)

    def __iter__(self) -> Iterator[T]:
        items = iter(self._items)
        try:
            locator = Locator()
        except (FileNotFoundError, PermissionError):  # no /proc, and so no cachefs
            return items
        if not locator.mounts:
            return items
        if hasattr(self._items, "state_dict") or hasattr(items, "state_dict"):
            # It would save a place that the job has not reached, and a resumed job would skip data.
            warnings.warn("cachefs.ahead cannot read ahead of a state_dict", stacklevel=2)
            return items
        return self._announcing(items, locator)

    def _announcing(self, items: Iterator[T], locator: Locator) -> Iterator[T]:
        """Only the caller's thread touches `items`, so a seeded order stays the same."""
        if self._epoch:
            self._epoch.stop()
        self._epoch = epoch = _Epoch(locator, self._where or (lambda item: item), self._size)
        known = collections.deque[tuple[T, int]]()  # each with the count of places up to it
        end: Exception | None = None  # raised where the job would have met it
        taken = 0
        try:
            while True:
                for _ in range(_READ_AN_ITEM):
                    if end is not None or max(epoch.count - taken, len(known)) >= LEAD:
                        break
                    try:
                        item = next(items)
                    except Exception as error:
                        end = error
                        epoch.finish()
                        break
                    epoch.announce(item)
                    known.append((item, epoch.count))
                if not known:
                    break
                item, taken = known.popleft()
                epoch.note_taken(taken)
                yield item
        except BaseException:  # the job has left the loop
            epoch.stop()
            raise
        if end is not None and not isinstance(end, StopIteration):
            raise end
