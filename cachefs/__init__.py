"""A FUSE file system that mirrors a NAS tree and caches it on a local SSD."""

from __future__ import annotations

from cachefs.system import backfill

TYPE_CHECKING = False  # `typing` would double the cost of this import
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    from cachefs.announce.sampler import Sampler

    T = TypeVar("T")

backfill.apply()


def ahead(
    items: Iterable[T], where: Callable[[T], object] | None = None, size: str | int = "1G"
) -> Sampler[T]:
    """The same items, whose data cachefs fetches up to `size` before the job gets to it.

    Each item, or `where(item)`, is a path, a `(path, offset, length)` or a list of those.
    Outside cachefs it changes nothing. docs/recipes.md has examples.
    """
    from cachefs.announce.sampler import Sampler

    return Sampler(items, where, size)
