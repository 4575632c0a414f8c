"""The package, put together."""

import os

import trio

from cachefs import logs
from cachefs.config import Config
from cachefs.errors import EXHAUSTED, PROCESS_UNSEEN, cause
from cachefs.file.invariants import Invariants
from cachefs.fuse import overdue
from cachefs.fuse.creations import Creations
from cachefs.fuse.extras import Extras
from cachefs.fuse.guard import Guard
from cachefs.fuse.operations import Operations
from cachefs.fuse.sent_back import SentBacks
from cachefs.fuse.session import Session
from cachefs.journal import Journal
from cachefs.model import Spawn
from cachefs.native.small_files import ColdOpenQueue, send_open_on
from cachefs.recovery.recovery import Recovery
from cachefs.vfs.cold_opens import ColdOpener
from cachefs.vfs.vfs import Vfs


class Fuse:
    """Owns the handlers of the kernel's requests."""

    def __init__(
        self,
        config: Config,
        session: Session,
        vfs: Vfs,
        recovery: Recovery,
        journal: Journal,
        spawn: Spawn,
    ) -> None:
        self._session, self._journal = session, journal
        self._cold_opener = vfs.cold_opener if config.fast_path else None
        is_checked = os.environ.get("CACHEFS_CHECK_INVARIANTS")
        check = Invariants(vfs.files).check if is_checked else lambda: None
        self._guard = guard = Guard(config, SentBacks(journal, vfs.inodes), check)
        self._operations = Operations(config, vfs, recovery, guard, session.fast_path, spawn)
        self._extras, self._creations = Extras(session, vfs, guard), Creations(vfs, guard)

    async def connect(self) -> None:
        await self._session.connect(self._operations)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for task in (self._session.serve, self._extras.run, self._guard.watch):
                nursery.start_soon(task)
            if self._cold_opener:
                nursery.start_soon(self._take_cold_opens, self._cold_opener)
                nursery.start_soon(self._creations.run)
            if timeout := self._session.request_timeout:
                nursery.start_soon(overdue.watch, timeout, self._journal, self._session)

    async def _take_cold_opens(self, opener: ColdOpener) -> None:
        queue, caller_of = ColdOpenQueue(), self._guard.caller_of
        while True:
            for request, node, pid, uid, gid in await queue.take():
                try:
                    caller = caller_of(pid, uid, gid)
                except OSError as error:
                    if error.errno not in PROCESS_UNSEEN | EXHAUSTED:
                        logs.fault(b"/proc", f"cannot tell who opens a file: {cause(error)}")
                    send_open_on(request)  # the ordinary open meets it again, and has a reply
                else:
                    opener.open(request, node, caller)
