"""A mount that was signalled, or made by `cachefs run`, goes away once nobody is left to use it.

A batch system signals every process of a job at once, and the job then saves its work. Were the
mount gone by then, the checkpoint would land in the bare mount point.
"""

import errno
from collections.abc import AsyncIterable, Callable

import trio

from cachefs import logs
from cachefs.config import Config
from cachefs.errors import UserError, explain
from cachefs.system import fuse_device, mounts, processes, users
from cachefs.system.mounts import MountInfo
from cachefs.system.threads import in_thread
from cachefs.system.users import Process, Users

_LOOK_SECONDS = 0.25
_BUSY_SECONDS = 1.0
_LINGER_SECONDS = 2.0  # a script that we do not wait for may have an exit trap


class Leaving:
    """Owns the decision that a mount has no users left, and ends it then."""

    def __init__(
        self,
        config: Config,
        mount: MountInfo,
        table: Users,
        own_processes: Callable[[], set[int]],
        has_handles: Callable[[], bool],
        stop: Callable[[], None],
    ) -> None:
        self._config, self._mount, self._users = config, mount, table
        self._own, self._has_handles, self._stop = own_processes, has_handles, stop
        self._wished, self._turn = trio.Event(), trio.Lock()
        self._awaited: list[Process] = []
        (table.add if config.transient else table.claim)(config.maker)

    async def visit(self, pid: int) -> int:
        """A process means to use the mount. The count tells a job whether another came or went."""
        self._users.add(pid)
        return self._users.count_visit()

    async def claim(self, pid: int) -> bool:
        """`cachefs mount` has found the mount there. Returns whether a job made it."""
        self._users.claim(pid)
        self._users.note_second_mount()
        return bool(self._config.job_group)

    async def other_claimants(self, pid: int) -> list[str]:
        return list(map(str, await in_thread(self._users.other_claimants, pid)))

    async def leave(self, pid: int) -> bool:
        """A process is done with the mount. Returns whether the mount has gone with it."""
        self._users.excuse(pid)
        return await self._try()

    async def run(self, senders: AsyncIterable[int]) -> None:
        """`senders` gives the pid behind each signal."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch)
            async for sender in senders:
                if not self._config.transient:
                    arguments = sender, self._config.job_group, self._own()
                    async with self._turn:
                        await in_thread(self._users.note_signal, *arguments)
                    self._wished.set()

    async def _watch(self) -> None:
        while True:
            self._wished = trio.Event()
            if self._is_wished:
                await self._see_off()
            await self._wished.wait()

    @property
    def _is_wished(self) -> bool:
        return self._config.transient or self._users.was_signalled

    async def _see_off(self) -> None:
        is_told = self._config.transient
        while self._is_wished and not await self._try():
            if not is_told:
                whom = ", ".join(map(str, self._awaited[:5])) or "those who have it open"
                logs.log.info("signalled: the mount stays until its users are done: %s", whom)
                is_told = True
            if not self._awaited:
                await trio.sleep(_BUSY_SECONDS)
                continue
            while await in_thread(self._is_still_awaited):
                await trio.sleep(_LOOK_SECONDS)
            await trio.sleep(0 if self._config.transient else _LINGER_SECONDS)

    def _is_still_awaited(self) -> bool:
        for then in self._awaited:
            if (now := users.find(then.pid)) and now.started == then.started:
                if self._users.counts(now):
                    return True
        return False

    async def _try(self) -> bool:
        async with self._turn:
            self._awaited = await in_thread(self._find_users, self._own())
            if self._awaited or self._has_handles() or not self._is_wished:
                return False
            if has_left := await in_thread(self._detach):
                # Other jobs' namespaces have idle copies of the mount, which would keep us.
                self._stop()
            return has_left

    def _find_users(self, own: set[int]) -> list[Process]:
        if self._config.transient:
            # They may outlive `run`, and save to a mount that they have not touched yet.
            for pid in processes.of_jobs_on(self._mount):
                self._users.add(pid)
        return [
            each for each in users.everyone() if each.pid not in own and self._users.counts(each)
        ]

    def _detach(self) -> bool:
        """The kernel refuses while anyone has a file, a mapping or a working directory in it."""
        found = mounts.holding(bytes(self._config.mountpoint))
        try:
            if found and found.device == self._mount.device:
                fuse_device.detach(found)
        except (OSError, UserError) as error:
            if getattr(error, "errno", None) != errno.EBUSY:
                logs.fault(bytes(self._config.mountpoint), f"cannot unmount: {explain(error)}")
            return False
        return True
