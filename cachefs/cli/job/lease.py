"""A job's hold on a mount. The first job makes the mount, others join it, and the last ends it."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

from cachefs.cli import launch, mount_point, places, unmount
from cachefs.cli.job.points import MountPoints
from cachefs.cli.mount import cache_warnings
from cachefs.config import Config
from cachefs.control import client, protocol
from cachefs.errors import CACHE_DISK_FAULTS, SOCKET_FAULTS, CacheInUse, UserError, tolerate
from cachefs.system.mounts import MountInfo

# A job that joins a mount takes these as it finds them. All others must be equal.
ADOPTED = ("cache_size", "min_free", "bandwidth", "metrics", "log_file")

_MAX_CACHES = 64
_JOIN_TRIES = 5
_PAUSE_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # a command's helpers end a moment after it
# The daemon, or another job, may be at work on the same mount point. EINVAL: it is unmounted.
_CLEARING_FAULTS = (
    CACHE_DISK_FAULTS | SOCKET_FAULTS | {errno.EBUSY, errno.ENOTEMPTY, errno.EINVAL, errno.ESRCH}
)


class Lease:
    """Owns a job's hold on one mount, and the keeper that the job added to it.

    It holds the mount's top folder open, so the kernel itself refuses to unmount.
    """

    def __init__(
        self,
        config: Config,
        typed: Collection[str],
        points: MountPoints,
        warn: Callable[[str], None],
    ) -> None:
        self.config, self._typed, self._points, self._warn = config, typed, points, warn
        self.has_joined, self._is_transient = False, True
        self._keeper = 0
        with points.lock(config.mountpoint):
            self.mount, self._top = self._join_if_alive() or self._make()

    def release(self) -> None:
        os.close(self._top)
        if self._is_transient:
            # With no answer to be had, the daemon goes by itself once it finds no users.
            with (
                contextlib.suppress(UserError, TimeoutError),
                tolerate(_CLEARING_FAULTS),
                self._points.lock(self.config.mountpoint),
            ):
                self._leave()

    def _join_if_alive(self) -> tuple[MountInfo, int] | None:
        """The job that has the mount may end, or be killed, at any step."""
        for _ in range(_JOIN_TRIES - 1):
            with contextlib.suppress(client.NoDaemon):
                return self._join()
            time.sleep(_PAUSE_SECONDS)
        return self._join()

    def _hold(self) -> tuple[MountInfo, int] | None:
        path = self.config.mountpoint
        with contextlib.suppress(FileNotFoundError):
            top = os.open(path, os.O_PATH)
            if mount := mount_point.mounted_at(path):
                return mount, top
            os.close(top)
        return None

    def _join(self) -> tuple[MountInfo, int] | None:
        mount_point.clear_dead(self.config.mountpoint)
        if not (held := self._hold()):
            return None
        try:
            self._agree(mount_point.differences(held[0], self.config))
            if self._is_transient:
                self._add_keeper(held[0])
            if self.config.peers:
                self._tell_if_alone(client.ask(held[0], "status"))
        except BaseException:
            os.close(held[1])
            raise
        self.has_joined = True
        return held

    def _agree(self, other: Collection[str]) -> None:
        """`other` names the settings in which the mount differs from ours."""
        self._is_transient = "transient" not in other
        free = {*ADOPTED, "transient", "budget"}
        if "cache_dir" not in self._typed or self._is_transient:  # it may be a second cache
            free.add("cache_dir")
        kept = {*ADOPTED} & {*self._typed}
        if self.config.mountpoint.parent == self._points.folder:  # only `restart` can change it
            free.add("ttl")
            kept.add("ttl")
        if clashes := [name for name in other if name not in free]:
            flags = mount_point.as_flags(clashes)
            raise UserError(f"{self.config.mountpoint} is already mounted, with another {flags}")
        if ignored := [name for name in other if name in kept]:
            flags = mount_point.as_flags(ignored)
            self._warn(f"joining a mount of {self.config.source}, which keeps its own {flags}")

    def _add_keeper(self, mount: MountInfo) -> None:
        """A batch system kills all processes of the other job, the daemon among them."""
        self._keeper = launch.add_keeper(mount)
        deadline = time.monotonic() + client.ANSWER_SECONDS
        while self._keeper not in launch.keepers(mount):
            if os.waitpid(self._keeper, os.WNOHANG)[0] or time.monotonic() > deadline:
                raise client.NoDaemon(f"no keeper could join the mount of {self.config.source}")
            time.sleep(_PAUSE_SECONDS)

    def _make(self) -> tuple[MountInfo, int]:
        self._is_transient, self._keeper = True, 0
        mount_point.prepare(self.config)
        try:
            self._start()
        except BaseException:
            _remove(self._points, self.config.mountpoint)
            raise
        if not (held := self._hold()):
            raise UserError(f"the mount of {self.config.source} ended as it started")
        return held

    def _start(self) -> None:
        first = self.config.cache_folders[0]
        for number in range(1, _MAX_CACHES + 1):
            config = places.with_further_cache(self.config, number)
            try:
                status = launch.start(config)
            except CacheInUse:
                continue
            if number > 1:
                self._warn(
                    f"using a second cache, {config.cache_folders[0]}: {first} serves a mount "
                    "that has other flags, or that this job cannot see"
                )
            for warning in cache_warnings(status):
                self._warn(warning)
            return self._tell_if_alone(status)
        raise UserError(f"{self.config.source} has {_MAX_CACHES} caches in use, which is the limit")

    def _tell_if_alone(self, status: protocol.Message) -> None:
        if problem := status["peer_problem"]:
            self._warn(f"no peers for now: {problem}")

    def _leave(self) -> None:
        point, deadline = self.config.mountpoint, time.monotonic() + _GRACE_SECONDS
        mount_point.clear_dead(point)
        if mount_point.mounted_at(point) == self.mount:
            with client.connect(self.mount) as daemon:
                daemon.sendall(protocol.encode({"op": "unmount"}))
                while not self._has_gone():
                    if time.monotonic() > deadline:
                        return self._retire_keeper()
                    time.sleep(_PAUSE_SECONDS)
                unmount.await_end(daemon)
        _remove(self._points, point)

    def _has_gone(self) -> bool:
        with contextlib.suppress(client.NoDaemon):
            client.ask(self.mount, "leave", pid=os.getpid())
        return mount_point.mounted_at(self.config.mountpoint) != self.mount

    def _retire_keeper(self) -> None:
        """Else a long job would collect one from each short job beside it."""
        if self._keeper and self._keeper in (pids := launch.keepers(self.mount)) and len(pids) > 1:
            os.kill(self._keeper, signal.SIGKILL)


def _remove(points: MountPoints, point: Path) -> None:
    if point.parent == points.folder:
        with tolerate(_CLEARING_FAULTS):
            point.rmdir()


def clear_leftovers(points: MountPoints) -> None:
    """A job that was killed with all of its processes leaves a dead mount."""
    for mount in points.in_use():
        if not client.has_daemon(mount):
            point = Path(os.fsdecode(mount.path))
            with contextlib.suppress(UserError), tolerate(_CLEARING_FAULTS), points.lock(point):
                mount_point.clear_dead(point)
                _remove(points, point)
