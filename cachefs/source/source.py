"""The source, put together."""

import functools
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

from cachefs.config import Config
from cachefs.journal import FdStore, Journal
from cachefs.model import Page, Who
from cachefs.native.fast_path import list_folder, start_closer
from cachefs.source import queries, scans, search
from cachefs.source.clocks import Clocks
from cachefs.source.closer import Closer
from cachefs.source.descriptors import Descriptors
from cachefs.source.link import Link
from cachefs.source.mutations import Mutations
from cachefs.source.opening import Opener
from cachefs.source.paths import Paths, Place
from cachefs.source.protected import Protector
from cachefs.source.scans import Cursor
from cachefs.source.small_files import SmallReader
from cachefs.source.targets import path_of
from cachefs.system import mounts

P = ParamSpec("P")
T = TypeVar("T")

_MAX_ANCHORS = 4096


class Source:
    """Owns the way to the source. Each call takes its caller's identity, and runs in a thread.

    A call on a `Place` raises `Moved`, before it does anything, unless the right file is there.
    """

    def __init__(
        self,
        config: Config,
        most_descriptors: int,
        journal: Journal = Journal(),  # noqa: B008
        fd_store: FdStore = FdStore(),  # noqa: B008
    ) -> None:
        """It blocks. Unless an earlier daemon had the mount, it asks the source."""
        anchors = min(_MAX_ANCHORS, most_descriptors // 16)
        self._paths = paths = Paths(bytes(config.source), anchors, journal, fd_store)
        self.path, self.devices, self.anchors = paths.path, paths.devices, paths.anchors
        self.first_attrs, self.first_statvfs = paths.first_attrs, paths.first_statvfs
        self.link = Link(paths, config, journal)
        self.small = SmallReader(paths, self.link, config.shared)
        self.clocks, self.closer = Clocks(journal), Closer(start_closer, fd_store)
        self._lister = list_folder if config.fast_path else scans.list_unexamined
        descriptors = Descriptors(most_descriptors - anchors, journal, fd_store)
        self.has_spare_descriptors = descriptors.has_spare
        self.close_unclaimed = descriptors.close_unclaimed
        protector = Protector(paths, config.protect_count, config.protect_age)

        self.look_up = self._query(queries.look_up)
        self.ask_server = self._query(queries.ask_server)
        self.stat = self._query(queries.stat_place)
        self.stat_paths = self._query(queries.stat_paths)
        self.exists = self._query(queries.exists)
        self.check_place = self._query(queries.check_place)
        self.read_link = self._query(queries.read_link)
        self.get_xattr = self._query(queries.get_xattr)
        self.list_xattrs = self._query(queries.list_xattrs)
        self.check_access = self._query(queries.check_access)
        self.check_open = self._query(queries.check_open)
        self.check_list = self._query(queries.check_list)
        self.statvfs = self._query(queries.statvfs)
        self.names_if_changed = self._query(queries.names_if_changed)
        self.path_of_anchor = self._query(queries.path_of_anchor)
        self.search = self._query(search.search)
        # A symlink's absolute target may pass through other folders of this machine.
        self.resolve = self._retried(mounts.resolve)
        self.find_kept = self._retried(protector.find)
        self.prune_kept = self._retried(protector.prune_all)

        opener = Opener(paths, self.link, descriptors, self.clocks)
        self.open = opener.open
        self.open_name = opener.open_name
        self.create = opener.create
        self.adopt = opener.adopt
        self.hold = opener.hold
        self.inherit = opener.inherit

        mutations = Mutations(paths, descriptors, protector)
        self.make = self._once(mutations.make)
        self.add_link = self._once(mutations.add_link)
        self.remove = self._once(mutations.remove)
        self.rename = self._once(mutations.rename)
        self.sync_folder = self._once(mutations.sync_folder)
        self.set_attrs = self._once(mutations.set_attrs)
        self.set_xattr = self._once(mutations.set_xattr)
        self.keep_copy = self._once(mutations.keep_copy)
        self.restore = self._once(mutations.restore)

    @property
    def root(self) -> int:
        """A descriptor of its root, which keeps its number when the source is mounted anew."""
        return self._paths.root

    @property
    def mount(self) -> mounts.MountInfo | None:
        return self._paths.mount

    async def scan(self, who: Who, folder: Place, cursor: Cursor) -> Page:
        """The next entries of a folder."""
        lister = None if cursor.names_only else self._lister
        start = functools.partial(scans.scan, self._paths, lister, folder)
        return await cursor.advance(self.link, who, start, folder.path)

    def _query(
        self, call: Callable[Concatenate[Paths, P], T]
    ) -> Callable[Concatenate[Who, P], Awaitable[T]]:
        return self._retried(functools.partial(call, self._paths))

    def _retried(self, call: Callable[P, T]) -> Callable[Concatenate[Who, P], Awaitable[T]]:
        """Turns a blocking call that changes nothing into one that waits for a thread."""

        async def ask(who: Who, /, *args: P.args, **options: P.kwargs) -> T:
            about = path_of(args[0]) if args else b""
            return await self.link.ask(who, functools.partial(call, *args, **options), about)

        return ask

    def _once(self, call: Callable[P, T]) -> Callable[Concatenate[Who, P], Awaitable[T]]:
        """The same for a change, which runs once and to its end."""

        async def change(who: Who, /, *args: P.args, **options: P.kwargs) -> T:
            return await self.link.change(who, functools.partial(call, *args, **options))

        return change
