"""A user of the mount: its working directory, and how it gets, uses and gives up handles."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from modeltest.actor import Skip
from modeltest.clock import Moment
from modeltest.content import LARGEST
from modeltest.handles import Handle, set_lock
from modeltest.layout import CACHE_SIZE, FILE_NAMES, LEAVES, ROOT, WANDERER
from modeltest.naming import Naming
from modeltest.stage import Stage
from modeltest.verdicts import View, Violation, error_name

_MOST_HANDLES = 5
FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a+": os.O_RDWR | os.O_APPEND}


class Route(NamedTuple):
    """A path as it is given to the kernel, and as names from a folder of the model."""

    path: str
    start: str
    names: list[str]


class Holding(Naming):
    def __init__(self, name: str, number: int, stage: Stage):
        super().__init__(name, number, stage)
        self.cwd: str | None = None
        self.handles: list[Handle] = []

    def leave(self) -> None:
        while self.handles:
            self.take("close")

    def some_folder(self) -> str:
        return self.cwd if self.cwd and self.random.random() < 0.6 else super().some_folder()

    def route(self, folder: str, *names: str) -> Route:
        if folder == self.cwd and self.random.random() < 0.8:
            return Route(os.path.join(".", *names), folder, list(names))
        return self.full_route(folder, *names)

    def full_route(self, folder: str, *names: str) -> Route:
        path = [*self.world.path_of(folder), *names]
        return Route(os.path.join(self.stage.top, *path), ROOT, path)

    def describe(self, route: Route) -> str:
        start = "" if route.start == ROOT else f"(cwd {route.start})"
        return "/".join([start, *route.names])

    def leads_to(self, since: Moment, route: Route) -> set[str | None]:
        return self.world.resolve(since, route.start, route.names)

    def leads_only_to(self, since: Moment, route: Route, child: str) -> bool:
        return self.leads_to(since, route) == {child}

    @contextlib.contextmanager
    def following(self, route: Route) -> Iterator[Moment]:
        """Around a call that takes a path. A failure that is allowed skips the step."""
        since = self.moment()
        try:
            yield since
        except OSError as error:
            found = self.leads_to(since, route)
            if error.errno == errno.ENOENT and None in found:
                raise Skip from error
            # The kernel itself answers ESTALE if it finds a folder under a new parent while it is
            # busy with a rename, as it does on NFS.
            on_the_way = self.world.resolve(since, route.start, route.names[:2])
            if error.errno == errno.ESTALE and route.start == ROOT and WANDERER in on_the_way:
                raise Skip from error
            self.accept_refusal(error, since, [file for file in found if file])
            raise
        if self.leads_to(since, route) == {None}:
            raise Violation("a name that is gone still shows", self.describe(route))

    def accept_refusal(self, error: OSError, since: Moment, files: list[str]) -> None:
        """Skip the step if a passed-through reader may be why a writer was refused."""
        locks = (lock for file in files for lock in self.world.lasting(since.horizon, "lock", file))
        locked = error.errno == errno.ETXTBSY and any(not lock.value for lock in locks)
        if locked or (error.errno == errno.ENOSPC and self.cache_may_be_full(since)):
            self.counts[f"allowed: {error_name(error)} for a writer"] += 1
            raise Skip from error

    def cache_may_be_full(self, since: Moment) -> bool:
        """Only open files cannot be evicted, and the daemon hears late that one is closed."""
        lately, world = since.horizon - 1, self.world
        held = [file for file in world.files() if world.lasting(lately, "open", file)]
        return sum(world.latest("data", file).size for file in held) > CACHE_SIZE - LARGEST

    def descriptor(self, folder: str) -> int | None:
        return None if folder == self.cwd else self.reach(folder)

    def reach(self, folder: str) -> int:
        route = self.full_route(folder)
        self.say(f"reach {folder} as {self.describe(route)}")
        with self.following(route) as since:
            fd = self.closing(os.open(route.path, os.O_PATH))
        if not self.leads_only_to(since, route, folder):
            raise Skip
        return fd

    def chdir(self) -> None:
        folder = self.random.choice(LEAVES)
        fd = self.reach(folder)
        self.say(f"chdir to {folder}")
        os.fchdir(fd)
        self.cwd = folder

    def open(self) -> None:
        self.open_name(self.some_folder(), self.random.choice(FILE_NAMES))

    def open_name(self, folder: str, name: str) -> None:
        if len(self.handles) >= _MOST_HANDLES:
            self.close()
        mode = self.random.choice(["r", "r", "r", "r+", "r+", "a+"])
        route, file = self.route(folder, name), self.world.latest("name", folder, name)
        self.say(f"open {self.describe(route)} {file} {mode}")
        with contextlib.ExitStack() as stack:
            with self.following(route) as since:
                fd = os.open(route.path, FLAGS[mode])
                stack.callback(os.close, fd)
            with contextlib.suppress(FileNotFoundError):
                witness = self.stage.open(folder, name)
                stack.callback(os.close, witness)
                place = Route(name, folder, [name])
                if all(self.leads_only_to(since, way, file) for way in (route, place)):
                    stack.pop_all()
                    return self.keep(View(self.world, file, since), fd, FLAGS[mode], witness)
        raise Skip

    def keep(self, view: View, fd: int, flags: int, witness: int) -> None:
        handle = Handle(view, fd, flags, witness, self.new_change())
        view.is_writable = handle.writable
        self.world.begin(handle.span, [(("open", view.file), handle.writable)])
        self.handles.append(handle)
        with self.using(handle, "fstat") as since:
            found = os.fstat(fd)
            view.check_attributes(since, found)
            handle.inode = found.st_ino

    def some_handle(self, suits: Callable[[Handle], object] = lambda _: True) -> Handle:
        """One that still has its descriptor."""
        return self.pick([held for held in self.handles if held.fd is not None and suits(held)])

    def pick(self, handles: list[Handle]) -> Handle:
        if not handles:
            raise Skip
        return self.random.choice(handles)

    @contextlib.contextmanager
    def using(self, handle: Handle, what: str) -> Iterator[Moment]:
        """Around calls on a handle. One that has failed is given up, so it is reported once."""
        self.say(f"{what} {handle}")
        since = self.moment()
        try:
            yield since
        except (OSError, Violation) as error:
            with contextlib.suppress(OSError):
                self._release(handle)
            if isinstance(error, OSError):
                self.accept_refusal(error, since, [handle.file])
                self.accept_error(error, [handle.view])
            raise

    def accept_error(self, error: OSError, views: list[View]) -> None:
        """Skip the step if the file was taken from under its handle."""
        if any(view.excuses(error) for view in views):
            self.counts["allowed: error after a change from outside"] += 1
            raise Skip from error
        if error.errno == errno.EIO and any(map(self._may_have_missed_an_append, views)):
            self.counts["allowed: EIO after an append from outside found the cache full"] += 1
            raise Skip from error
        if error.errno in (errno.ESTALE, errno.EIO, errno.EFAULT):
            if any(view.breaks() for view in views):
                kind = f"{error_name(error)} on a handle opened just after a change from outside"
                raise Violation(kind, str(error)) from error

    def _may_have_missed_an_append(self, view: View) -> bool:
        """A limit of passthrough in docs/semantics.md."""
        changes = self.world.pending(view.opened, "data", view.file)
        if not any(change.lags for change in changes) or not self.cache_may_be_full(view.opened):
            return False
        return "changed it, and there is no room" in (self.stage.folder / "cache.log").read_text()

    def close(self) -> None:
        """Mostly the newest, so that some handles live for many seconds."""
        newest = self.random.random() < 0.8
        handle = self.pick(self.handles[-1:] if newest else self.handles)
        with self.using(handle, "close"):
            self._release(handle)

    def drop_lock(self, handle: Handle) -> None:
        if lock := handle.lock:
            handle.lock = None
            if lock.twin:
                lock.twin.close()
            set_lock(handle.descriptor, lock.kind, None)
            self.world.finish(lock.span)

    def _release(self, handle: Handle) -> None:
        if handle not in self.handles:
            return
        self.handles.remove(handle)
        with contextlib.ExitStack() as stack:
            stack.callback(self.world.finish, handle.span)
            stack.callback(os.close, handle.witness)
            if handle.fd is not None:
                stack.callback(os.close, handle.fd)
            if handle.mapping:
                stack.callback(handle.mapping.close)
            self.drop_lock(handle)
