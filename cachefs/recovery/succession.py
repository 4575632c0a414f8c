"""A planned restart, on the side of the daemon that leaves."""

import functools
import json
import os
import subprocess
from typing import Any, NoReturn

import trio

from cachefs import logs
from cachefs.errors import UserError, cause
from cachefs.model import Spawn
from cachefs.recovery.continuity import Continuity
from cachefs.recovery.intents import Intents
from cachefs.recovery.keeper.fd_store import Keepers
from cachefs.recovery.keeper.processes import DAEMON_MODULE
from cachefs.recovery.keeper.state_file import Phase, StateFile
from cachefs.system import processes
from cachefs.system.threads import in_thread, retrying
from cachefs.vfs.vfs import Vfs

_CHECK_SECONDS = 120
# Changes are held back for this long at a time, until those under way have all ended.
_HOLD_SECONDS, _REST_SECONDS, _QUIET_SECONDS = 0.5, 1.0, 60
_REPLY_SECONDS = 0.02
_SAVE_SECONDS = 0.3
_SETTINGS = {"cache_size", "ttl", "bandwidth"}
_ON = "the old daemon serves on"


class Succession:
    """Checks the installed code, waits for a quiet moment, and ends this daemon."""

    def __init__(
        self,
        vfs: Vfs,
        intents: Intents,
        continuity: Continuity,
        state_file: StateFile,
        keepers: Keepers,
        spawn: Spawn,
    ) -> None:
        self._vfs, self._intents, self._continuity = vfs, intents, continuity
        self._state_file, self._keepers, self._spawn = state_file, keepers, spawn
        self._turn = trio.Semaphore(1)

    async def restart(self, new: object) -> int:
        """With these settings. Returns our pid, just before we end."""
        terms, state = self._state_file.terms, self._state_file.state()
        if terms["obstacle"]:
            raise UserError(f"this daemon cannot be restarted: {terms['obstacle']}")
        if not isinstance(new, dict) or new.keys() - _SETTINGS:
            raise UserError("a restart can change only --cache-size, --ttl and --bandwidth")
        if "cache_size" in new:
            new["budget"] = ""  # as with `mount`, a cache that is given a size has it to itself
        async with self._turn:
            settings = state["settings"] | new
            await self._check({**terms, "handover": state["handover"], "settings": settings})
            with trio.move_on_after(_QUIET_SECONDS) as patience:
                while not await self._hold_changes():
                    await trio.sleep(_REST_SECONDS)
            if patience.cancelled_caught:
                why = "a change has been waiting for the source" if self._keepers.pids else ""
                raise UserError(
                    f"{why or 'there has been no keeper'} for {_QUIET_SECONDS} s; {_ON}"
                )
            self._state_file.update(settings=settings, phase=Phase.HANDED_OVER, reason="")
            self._spawn(self._leave)
            return os.getpid()

    async def _check(self, given: dict[str, Any]) -> None:
        install, reason = self._state_file.install, f"it took more than {_CHECK_SECONDS} s"
        rehearse = functools.partial(
            trio.run_process,
            install.command(DAEMON_MODULE, "--check"),
            stdin=json.dumps(given).encode(),
            stdout=subprocess.DEVNULL,
            capture_stderr=True,
            check=False,
            cwd=install.folder,
            group=processes.group_for_child(),
            deliver_cancel=_kill,
        )
        with trio.move_on_after(_CHECK_SECONDS):
            try:
                done = await retrying(rehearse)
                if not done.returncode:
                    return
                lines = done.stderr.decode(errors="replace").strip().splitlines()
                reason = lines[-1] if lines else f"it ended with status {done.returncode}"
            except OSError as error:
                reason = f"{install.python}: {cause(error)}"
        raise UserError(f"the installed code cannot start: {reason}; {_ON}")

    async def _hold_changes(self) -> bool:
        """If this returns True, none is under way, and none will begin."""
        is_quiet = False
        self._intents.pause()
        try:
            with trio.move_on_after(_HOLD_SECONDS):
                while self._is_changing():
                    await trio.sleep(0.005)
                is_quiet = self._keepers.are_up_to_date
        finally:
            if not is_quiet:
                self._intents.go_on()
        return is_quiet

    def _is_changing(self) -> bool:
        is_creating, files = self._vfs.bulk.end(), self._vfs.files.table.all()
        return bool(is_creating or self._intents.under_way or any(f.writes.appends for f in files))

    async def _leave(self) -> NoReturn:
        """To the next daemon this is a crash at a good moment, with the ledger saved."""
        cache = self._vfs.cache

        def save_and_exit() -> None:
            cache.records.hand_over()
            os._exit(0)

        await trio.sleep(_REPLY_SECONDS)
        self._vfs.source.closer.replace_if_dead()
        self._continuity.checkpoint()
        await in_thread(logs.finish)
        cache.catalog.save_active()
        try:
            with trio.move_on_after(_SAVE_SECONDS):
                await cache.records.call(save_and_exit, may_leave=True)
        finally:
            os._exit(0)


async def _kill(process: trio.Process) -> None:
    process.kill()
