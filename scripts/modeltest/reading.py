"""A user's steps that change nothing. They claim nothing either, so they race with every change."""

import os
from collections import Counter
from collections.abc import Callable

from modeltest.actor import Skip
from modeltest.content import LARGEST
from modeltest.handles import Mapping
from modeltest.holding import FLAGS, Holding
from modeltest.layout import BRANCHES, FILE_NAMES, LEAVES, ROOT, log_at, names_in
from modeltest.verdicts import View, Violation, error_name


class Reading(Holding):
    def read_whole(self) -> None:
        self.read_by_name(*self.some_place(), self.random.choice(["r", "r", "r", "r+"]))

    def read_often(self) -> None:
        """All users pick the same file at the same time, as the workers of one job do."""
        turn = int(self.moment().now - self.stage.clock.zero)
        name = self.random.choice(["status", "m1"])
        for _ in range(6):
            mode = "r+" if self.random.random() < 0.2 else "r"
            self.read_by_name(LEAVES[turn % len(LEAVES)], name, mode)

    def read_by_name(self, folder: str, name: str, mode: str) -> None:
        route = self.route(folder, name)
        file = self.world.latest("name", folder, name)
        self.say(f"open {self.describe(route)} {file} {mode}, read it whole")
        with self.following(route) as since:
            opened = open(os.open(route.path, FLAGS[mode]), "rb", buffering=0)  # noqa: SIM115
        views = [View(self.world, file, since) for file in self.leads_to(since, route) if file]
        span = self.new_change()
        self.world.begin(span, [(("open", view.file), mode != "r") for view in views])
        try:
            with opened:
                found = read_fully(opened.fileno(), 0, LARGEST)
        except OSError as error:
            self.accept_error(error, views)
            raise Violation(f"{error_name(error)} from a read", str(error)) from error
        finally:
            self.world.finish(span)
        _for_one_of(views, lambda view: view.check_data(since, 0, LARGEST, found))
        self.counts["bytes checked"] += len(found)

    def stat(self) -> None:
        route = self.route(self.some_folder(), self.random.choice(FILE_NAMES))
        self.say(f"stat {self.describe(route)}")
        with self.following(route) as since:
            found = os.stat(route.path)
        views = [View(self.world, file, since) for file in self.leads_to(since, route) if file]
        _for_one_of(views, lambda view: view.check_attributes(since, found))

    def list_folder(self) -> None:
        folder = self.random.choice([ROOT, *BRANCHES, *(self.some_folder() for _ in range(6))])
        route = self.route(folder)
        self.say(f"list {folder} as {self.describe(route)}")
        with self.following(route) as since:
            found = Counter(os.listdir(route.path))
        if not self.leads_only_to(since, route, folder):
            raise Skip
        for name in {*found, *names_in(folder)}:
            children = self.world.allowed(since, "name", folder, name) or [None]
            if len(children) == 1 and found[name] != bool(children[0]):
                raise Violation("wrong listing", f"{name} shows {found[name]} times in {[*found]}")

    def read(self) -> None:
        handle = self.some_handle()
        size = self.world.latest("data", handle.file).size
        start, length = self._some_range(size)
        if self.random.random() < 0.3:
            start, length = max(0, size - 8000), 20_000
        with self.using(handle, f"read {length} bytes from {start} of") as since:
            if self.random.random() < 0.3:
                os.posix_fadvise(handle.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            found = read_fully(handle.descriptor, start, length)
            handle.view.check_data(since, start, length, found)
        self.counts["bytes checked"] += len(found)

    def follow(self) -> None:
        """As `tail -f` does, on the file that another machine appends to."""
        self.open_name(*log_at(self.moment().now - self.stage.clock.zero))
        handle = self.handles[-1]
        start = max(0, self.world.latest("data", handle.file).size - 8000)
        with self.using(handle, f"follow from {start}"):
            for _ in range(200):
                since, found = self.moment(), read_fully(handle.descriptor, start, 100_000)
                handle.view.check_data(since, start, 100_000, found)
                self.counts["bytes checked"] += len(found)

    def fstat(self) -> None:
        handle = self.some_handle()
        with self.using(handle, "fstat") as since:
            found = os.fstat(handle.descriptor)
            handle.view.check_attributes(since, found)
            if found.st_ino != handle.inode and not handle.view.breaks():
                raise Violation("st_ino changed", f"from {handle.inode} to {found.st_ino}")

    def compare_inodes(self) -> None:
        """An open file has the same number under each of its names."""
        handle = self.some_handle()
        places = [(folder, name) for folder in LEAVES for name in FILE_NAMES]
        places = [place for place in places if self.world.latest("name", *place) == handle.file]
        if not places:
            raise Skip
        route = self.route(*self.random.choice(places))
        self.say(f"stat {self.describe(route)}, which is {handle}")
        with self.following(route) as since:
            inode = os.stat(route.path).st_ino
        if not self.leads_only_to(since, route, handle.file) or handle.view.breaks():
            raise Skip
        if inode != handle.inode:
            with self.using(handle, f"stat {self.describe(route)}, which is"):
                raise Violation("st_ino changed", f"from {handle.inode} to {inode}")

    def compare_cwd(self) -> None:
        if not self.cwd:
            raise Skip
        route = self.full_route(self.cwd)
        self.say(f"stat {self.describe(route)} and the cwd, {self.cwd}")
        with self.following(route) as since:
            inode = os.stat(route.path).st_ino
        if inode != (own := os.stat(".").st_ino) and self.leads_only_to(since, route, self.cwd):
            raise Violation("st_ino of a working directory changed", f"from {own} to {inode}")

    def map(self) -> None:
        handle = self.some_handle(lambda handle: not handle.mapping)
        closes = not handle.lock and self.random.random() < 0.3
        with self.using(handle, "map, and close the descriptor of" if closes else "map") as since:
            fd = handle.descriptor
            found = os.fstat(fd)
            handle.view.check_attributes(since, found)
            if not found.st_size:
                raise Skip
            handle.mapping = Mapping(fd, found.st_size, handle.writable)
            if closes:
                handle.fd = None
                os.close(fd)

    def read_mapping(self) -> None:
        handle = self.pick([handle for handle in self.handles if handle.mapping])
        assert handle.mapping
        size = min(handle.mapping.length, *handle.view.sizes(self.moment()))
        start, length = self._some_range(size)
        length = min(length, size - start)
        with self.using(handle, f"read {length} bytes from {start} of the mapping of") as since:
            # A limit in docs/semantics.md: this one may be passed through, and stop following.
            if handle.fd is None and not handle.writable:
                since = handle.view.opened
            try:
                found = handle.mapping.read(start, length)
            finally:
                # Past the end of its file, a mapping has zeros or SIGBUS on any file system.
                if min(handle.view.sizes(since)) < start + length:
                    raise Skip
            handle.view.check_data(since, start, length, found)
        self.counts["bytes checked"] += len(found)

    def _some_range(self, size: int) -> tuple[int, int]:
        length = self.random.randint(1, self.random.choice([5000, 200_000, 1_500_000]))
        return self.random.randint(0, size), length


def read_fully(fd: int, start: int, length: int) -> bytes:
    """A read that meets an error midway returns what it has, and the next one fails."""
    found = os.pread(fd, length, start)
    if found and len(found) < length:
        os.pread(fd, 1, start + len(found))
    return found


def _for_one_of(views: list[View], check: Callable[[View], None]) -> None:
    violations = []
    for view in sorted(views, key=lambda view: view.file):
        try:
            return check(view)
        except Violation as violation:
            violations.append(violation)
    raise Violation(violations[0].kind, "; ".join(violation.detail for violation in violations))
