"""The daemon's life: start-up, signals, the one nursery, and shutdown."""

import contextlib
import functools
import gc
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

import trio

from cachefs import logs, version
from cachefs.admin.leaving import Leaving
from cachefs.assembly import Assembly
from cachefs.config import Config
from cachefs.control import commands
from cachefs.control.protocol import Message
from cachefs.control.request import Request
from cachefs.control.server import ADMINS, ANYONE, Command, Server
from cachefs.errors import (
    CACHE_DISK_FAULTS,
    EXHAUSTED,
    GONE,
    REFUSED,
    UNREACHABLE,
    UserError,
    explain,
    tolerate,
)
from cachefs.idle import Idleness
from cachefs.journal import HANDOVER
from cachefs.model import Spawn
from cachefs.recovery.continuity import Lineage
from cachefs.recovery.keeper.fd_store import Keepers
from cachefs.recovery.keeper.processes import SIGNALS
from cachefs.recovery.keeper.state_file import Phase, StateFile
from cachefs.recovery.succession import Succession
from cachefs.system import fuse_device, mounts, syscalls, ticks
from cachefs.system.threads import in_thread

_LAST_HANDLES_SECONDS = 1.0
_FINISH_WRITES_SECONDS = 20.0
_MAX_SIGNALS = 64


def run(
    config: Config,
    state_file: StateFile,
    inherited: dict[str, int],
    ready: Callable[[Message], None],
    failed: Callable[[UserError], None],
) -> NoReturn:
    """Serve until unmounted, and end the process. `ready` gets the first status."""
    syscalls.tune_allocator()
    try:
        trio.run(_Daemon(config, state_file, Keepers(state_file, inherited), ready, failed).run)
    except BaseException as error:
        logs.log.critical("the daemon crashed", exc_info=error)
        failed(UserError(f"the daemon crashed; see {config.log_file}"))
    # The mount stays. If no keeper takes it on, a job must get errors, not an empty folder.
    _exit(1)


def _exit(status: int) -> NoReturn:
    """Python's own exit would wait for threads that may be stuck on the source."""
    logs.finish()
    os._exit(status)


class _Daemon:
    """Owns the order in which the parts start and stop."""

    def __init__(
        self,
        config: Config,
        state_file: StateFile,
        keepers: Keepers,
        ready: Callable[[Message], None],
        failed: Callable[[UserError], None],
    ) -> None:
        self._config, self._state_file, self._keepers = config, state_file, keepers
        self._ready, self._failed = ready, failed
        self._state = state_file.state()  # as our keeper left it
        self._is_first = not self._state["generation"]
        self._stop, self._signalled = trio.Event(), trio.Event()
        self._mount: mounts.MountInfo | None = None
        self._senders: trio.MemoryReceiveChannel[int]
        self._note_sender, self._senders = trio.open_memory_channel[int](_MAX_SIGNALS)
        self._interrupted: set[bool] = set()

    async def run(self) -> None:
        token = trio.lowlevel.current_trio_token()
        threading.Thread(target=self._take_signals, args=[token], daemon=True).start()
        async with trio.open_nursery() as nursery:
            try:
                server = await self._start(nursery.start_soon)
            except (UserError, OSError) as error:
                if self._is_first:
                    self._state_file.update(phase=Phase.ENDED)
                    self._detach()
                self._failed(error if isinstance(error, UserError) else UserError(explain(error)))
                _exit(1)
            await self._stop.wait()
            await self._shut_down(server)

    async def _start(self, spawn: Spawn) -> Server:
        config, keepers = self._config, self._keepers
        restarts = self._state["restarts"] + (not self._is_first)
        lineage = Lineage(self._state["generation"], restarts, lambda: keepers.pids)
        self._parts = parts = Assembly(config, lineage, keepers, spawn)
        session, admin, cache = parts.session, parts.admin, parts.cache
        if config.metrics:
            from cachefs.control import metrics  # its import would slow every other mount

            with contextlib.suppress(*() if self._is_first else (UserError,)):
                metrics.serve(config, admin.totals, spawn, insist=self._is_first)
        if self._is_first:
            cache.upkeep.start()
        await parts.fuse.connect()
        self._mount = session.mount
        assert session.mount
        session.use_cache(cache.store.data, cache.store.data_on_a_disk, parts.native_descriptors)
        if self._is_first:
            await session.start_notifier()
        else:
            parts.recovery.takeover.restore()
            cache.upkeep.start()  # only now does it know which files are in use
        users = session.fast_path.note_openers(keepers)
        if parts.source.devices.has_mandatory_locks(0):
            parts.source.closer.start()
        leaving = Leaving(
            config, session.mount, users, self._own_processes, self._has_handles, self._stop.set
        )
        spawn(leaving.run, self._senders)
        session.start()
        self._succession = Succession(
            parts.vfs, parts.recovery.intents, admin.continuity, self._state_file, keepers, spawn
        )
        own_commands = {
            "ping": Command(self._is_mounted, ANYONE),
            "unmount": Command(self._await_unmount, ADMINS),
            "stop": Command(self._stop_now, ADMINS),
            "door": Command(self._door, ADMINS),
            "restart": Command(self._restart, ADMINS),
        }
        all_commands = commands.for_admin(admin) | commands.for_jobs(leaving) | own_commands
        all_commands |= commands.for_library(parts.lender, session.mount.device)
        server = Server(session.mount.device, all_commands, config.shared, keepers)
        watchers = parts.source.link.watch, cache.disk.watch
        chores = cache.upkeep.run, parts.vfs.run, self._stop_on_unmount, self._stop_on_signal
        for task in (parts.fuse.run, server.run, *watchers, *chores):
            spawn(task)
        spawn(parts.source.closer.watch)
        spawn(admin.scrubber.run)
        spawn(Idleness(cache, keepers.links).run)
        on_signal = functools.partial(self._on_signal, is_forwarded=True)
        spawn(keepers.run, admin.continuity.checkpoint, on_signal)
        if parts.peers:
            spawn(parts.peers.run)
        self._announce(spawn)
        # The collector would walk all that start-up made, and a million nodes, again and again.
        gc.freeze()
        gc.set_threshold(20_000, 20, 50)
        gc.enable()
        if parts.peers and self._is_first:
            await parts.peers.await_start()
        self._notify_systemd("READY=1")
        self._ready(await admin.totals())
        return server

    def _announce(self, spawn: Spawn) -> None:
        with self._state_file.changing() as state:
            state.update(phase=Phase.SERVING, failed_starts=0, handover=HANDOVER)
            state["restarts"] += not self._is_first
        if self._is_first:
            config = self._config
            places = f"{str(config.source)!r} at {str(config.mountpoint)!r}"
            logs.log.info("started cachefs %s: %s", version.VERSION, places)
            return
        spawn(self._parts.recovery.takeover.finish, state["died_at"])
        self._parts.source.close_unclaimed()
        if state["cause"]:
            logs.log.warning("took over from the last daemon: %s", state["cause"])
        else:
            logs.log.info("restarted as cachefs %s", version.VERSION)

    def _notify_systemd(self, state: str) -> None:
        """In the background the socket is that of some other service, which has run us."""
        if self._state_file.terms["foreground"] and (address := os.environ.get("NOTIFY_SOCKET")):
            address = "\0" + address[1:] if address[0] == "@" else address
            link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with link, tolerate(GONE | REFUSED | UNREACHABLE | EXHAUSTED):
                link.sendto(state.encode(), address)

    async def _await_unmount(self, request: Request) -> None:
        """Tell the client that unmounts us when we begin to stop. It sees us end by itself."""
        request.progress["stopping"] = False
        await self._stop.wait()
        request.progress["stopping"] = True
        await trio.sleep_forever()

    async def _is_mounted(self, request: Request) -> bool:
        return self._parts.session.is_mounted()

    async def _restart(self, request: Request) -> int:
        return await self._succession.restart(request.options.get("settings", {}))

    async def _door(self, request: Request) -> str:
        return self._keepers.door

    async def _stop_now(self, request: Request) -> None:
        self._stop.set()

    async def _stop_on_unmount(self) -> None:
        await self._parts.session.wait_until_unmounted()
        self._stop.set()

    def _take_signals(self, token: trio.lowlevel.TrioToken) -> None:
        while caught := signal.sigwaitinfo(SIGNALS):
            token.run_sync_soon(self._on_signal, caught.si_signo, caught.si_pid)

    def _on_signal(self, number: int, sender: int, is_forwarded: bool = False) -> None:
        """One that the whole job got comes again from each keeper."""
        if self._state_file.terms["foreground"] and self._is_urgent(number, sender, is_forwarded):
            self._state_file.update(signalled=[number, sender])
            self._signalled.set()
        else:
            with contextlib.suppress(trio.WouldBlock):
                self._note_sender.send_nowait(sender)

    def _is_urgent(self, number: int, sender: int, is_forwarded: bool) -> bool:
        """`systemctl stop` and a second Ctrl-C do not wait for the mount's users."""
        if number == signal.SIGINT and not sender:
            is_second = is_forwarded in self._interrupted
            self._interrupted.add(is_forwarded)
            return is_second
        is_service = os.environ.get("SYSTEMD_EXEC_PID", "") in map(str, self._keepers.pids)
        return number == signal.SIGTERM and (is_service or "NOTIFY_SOCKET" in os.environ)

    def _own_processes(self) -> set[int]:
        helpers = self._parts.session.notifier.process.pid, *self._parts.source.closer.pids
        return {os.getpid(), *self._keepers.pids, *helpers}

    def _has_handles(self) -> bool:
        return bool(len(self._parts.vfs.files.handles) or self._parts.cache.index.open_files())

    async def _stop_on_signal(self) -> None:
        if "signalled" not in self._state:
            await self._signalled.wait()
        await in_thread(self._detach)
        # Handles that are still open keep the mount alive. They get errors from here on.
        await trio.sleep(_LAST_HANDLES_SECONDS)
        self._stop.set()

    def _detach(self) -> None:
        ours, found = self._mount, mounts.holding(bytes(self._config.mountpoint))
        if ours and found and found.device == ours.device:
            try:
                fuse_device.detach(found, lazy=True)
            except (OSError, UserError) as error:
                logs.fault(found.path, f"cannot unmount: {explain(error)}")

    async def _shut_down(self, server: Server) -> NoReturn:
        parts = self._parts
        ticks.stir()
        self._state_file.update(phase=Phase.ENDED, status=0)
        self._keepers.retire()
        self._notify_systemd("STOPPING=1")
        parts.lender.close()
        if parts.peers:
            parts.peers.stop()
        with tolerate(CACHE_DISK_FAULTS):
            await parts.cache.disk.run(parts.cache.store.announce_closing)
        with trio.move_on_after(_FINISH_WRITES_SECONDS):
            await parts.vfs.finish_writes()
        parts.session.close()
        await parts.admin.scrubber.stop()
        await parts.cache.upkeep.close()
        logs.log.info("stopped serving %r", str(self._config.mountpoint))
        server.leave_clients_to_keepers()
        _exit(0)
