"""Symlinks. The mount shows and stores the source's text, unless that would lead elsewhere.

A relative target that climbs out of the source would start from the mount point's parent, and
reach another file or none. The kernel and realpath follow the text that readlink shows, so such a
target is rewritten. With --rewrite-symlinks so is an absolute one into the source, which skips the
cache, and a new one into the mount, which other machines could not follow.
"""

import enum
import errno
import os
import stat
from collections.abc import Hashable
from typing import NoReturn

from cachefs.access.cache import AccessCache
from cachefs.config import Config
from cachefs.errors import SOURCE_FAULTS, os_error, tolerate
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Node
from cachefs.model import Caller, Who, relative_to
from cachefs.namespace.lookups import Lookups
from cachefs.source.source import Source

_MAX_LINKS = 40
_MOST_COUNTED, _MOST_SHOWN = 10_000, 10
# Follows the source's path in a target that was given with the mount's. It changes nothing for
# whoever follows the link, and lets us show its maker the text that they wrote.
_MADE_IN_MOUNT = b"/."


class _Rewrite(enum.Enum):
    NONE = enum.auto()
    OUTWARD = enum.auto()  # relative targets that climb out
    ALL = enum.auto()


def _rewrite_for(config: Config) -> _Rewrite:
    if config.raw_symlinks or config.source == config.mountpoint:
        return _Rewrite.NONE
    if config.rewrite_symlinks:
        return _Rewrite.ALL
    is_beside = config.source.parent == config.mountpoint.parent
    return _Rewrite.NONE if is_beside else _Rewrite.OUTWARD


class Links:
    """Reads and follows symlinks, and owns the count of those that lead past the cache."""

    def __init__(
        self, config: Config, inodes: Inodes, lookups: Lookups, answers: AccessCache, source: Source
    ) -> None:
        self._table, self._paths, self._expiry = inodes.table, inodes.paths, inodes.expiry
        self._lookups, self._answers, self._source = lookups, answers, source
        self._sources = config.source_spellings
        self._mountpoint, self._mountpoints = bytes(config.mountpoint), config.mountpoint_spellings
        self._stored_top = self._sources[0].rstrip(b"/") + _MADE_IN_MOUNT
        self._rewrite = _rewrite_for(config)
        # `cachefs run` asks for raw links when its job sees the mount at the source's path.
        self._counts = not config.raw_symlinks and config.source != config.mountpoint
        self._past_cache: set[bytes] = set()
        self._leading_out: dict[bytes, None] = {}

    @property
    def leading_out(self) -> list[bytes]:
        """Some of the links that were read and lead out of the source, the latest first."""
        return list(reversed(self._leading_out))

    @property
    def past_cache(self) -> int:
        """How many of the links that were read lead to the source's own path."""
        return len(self._past_cache)

    async def read(self, node: Node, caller: Caller) -> bytes:
        target = await self._target(node, caller, self._rewrite)
        if target.startswith((b"/", b"..")):
            self._note_if_leading_out(self._table.path(node), target)
        if self._counts and len(self._past_cache) < _MOST_COUNTED:
            if self._leads_to_source(path := self._table.path(node), target):
                self._past_cache.add(path)
        return target

    def may_rewrite(self, mode: int) -> bool:
        return stat.S_ISLNK(mode) and self._rewrite is not _Rewrite.NONE

    async def size(self, node: Node, caller: Caller) -> int:
        """The length of a link's text, or the source's figure if the text is not to be had."""
        key = self._key(node, self._rewrite)
        with tolerate(SOURCE_FAULTS):
            if not self._answers.knows(caller.who, key):
                await self._source.link.unless_away(lambda: self.read(node, caller))
            if self._answers.knows(caller.who, key):
                return len(await self.read(node, caller))
        return node.attrs.size

    def to_store(self, target: bytes) -> bytes:
        """What the source gets for the target of a new link."""
        for top in self._mountpoints if self._rewrite is _Rewrite.ALL else ():
            inner = relative_to(target, top)
            if inner is not None and _part_outside(0, inner) is None:
                return self._stored_top + target[len(top) :]
        return target

    async def resolve(self, path: bytes, who: Who) -> Node:
        """The node that a path in the source leads to. It must be claimed before the next await."""
        table, caller = self._table, Caller(who)
        node: Node = table.root
        pending, followed = path.split(b"/")[::-1], 0
        while pending:
            name = pending.pop()
            if name in (b"", b"."):
                continue
            if not isinstance(folder := node, Directory):
                raise os_error(errno.ENOTDIR)
            if name == b"..":
                node = folder.parent or _leads_outside()
                continue
            if (found := await self._lookups.lookup(folder, name, caller)) is None:
                raise os_error(errno.ENOENT)
            node = found
            if stat.S_ISLNK(node.attrs.mode):
                if (followed := followed + 1) > _MAX_LINKS:
                    raise os_error(errno.ELOOP)
                target, node = await self._target(node, caller, _Rewrite.ALL), folder
                if target.startswith(b"/"):
                    inner = relative_to(target, self._mountpoint)
                    target, node = _leads_outside() if inner is None else inner, table.root
                pending += target.split(b"/")[::-1]
        return node

    def _note_if_leading_out(self, link: bytes, target: bytes) -> None:
        whole = os.path.normpath(os.path.join(self._sources[0], os.path.dirname(link), target))
        if all(relative_to(whole, top) is None for top in (*self._sources, *self._mountpoints)):
            self._leading_out.pop(link, None)
            self._leading_out[link] = None
            if len(self._leading_out) > _MOST_SHOWN:
                del self._leading_out[next(iter(self._leading_out))]

    def _leads_to_source(self, link: bytes, target: bytes) -> bool:
        if not os.path.isabs(target):
            if (rest := _part_outside(link.count(b"/"), target)) is None:
                return False
            target = os.path.normpath(os.path.join(os.path.dirname(self._mountpoint), rest))
        return any(relative_to(target, top) is not None for top in self._sources)

    def _key(self, node: Node, rewrite: _Rewrite) -> Hashable:
        return "link", self._table.path(node), node.attrs.version, rewrite

    async def _target(self, node: Node, caller: Caller, rewrite: _Rewrite) -> bytes:
        path, who = self._table.path(node), caller.who

        async def read() -> bytes:
            target = await self._paths.reach(
                node, lambda place: self._source.read_link(who, place), caller.insists
            )
            if rewrite is _Rewrite.NONE or (rewrite is _Rewrite.OUTWARD and os.path.isabs(target)):
                return target
            return await self._translate(path, target, who)

        lasts = self._expiry.is_immutable(node)
        return await self._answers.get(who, self._key(node, rewrite), read, lasts)

    async def _translate(self, link: bytes, target: bytes, who: Who) -> bytes:
        source = self._sources[0]
        if source == self._mountpoint:
            return target
        inner = relative_to(target, self._stored_top)
        if inner is not None and _part_outside(0, inner) is None:
            return self._mountpoint + target[len(self._stored_top) :]
        depth, absolute = link.count(b"/"), target
        if not target.startswith(b"/"):
            if (rest := _part_outside(depth, target)) is None:
                return target
            absolute = os.path.join(os.path.dirname(source), rest)
        # Links in /proc would lead to the daemon's own files, not to the caller's.
        stop_at = [*self._sources, self._mountpoint, b"/proc"]
        resolved = await self._source.resolve(who, absolute, stop_at)
        for root in self._sources:
            if (inner := relative_to(resolved, root)) is not None:
                if (rest := _part_outside(0, inner)) is not None:
                    return os.path.join(os.path.dirname(source), rest)
                # A relative target also works where the mount is bound to another path.
                return b"../" * depth + inner or b"."
        return absolute


def _leads_outside() -> NoReturn:
    raise OSError(errno.EXDEV, "it leads out of the source")


def _part_outside(depth: int, target: bytes) -> bytes | None:
    """What is left of a relative target once it climbs out of the source, if it does."""
    names = target.split(b"/")
    for index, name in enumerate(names):
        depth += -1 if name == b".." else name not in (b"", b".")
        if depth < 0:
            return b"/".join(names[index + 1 :])
    return None
