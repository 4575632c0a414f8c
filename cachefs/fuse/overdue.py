"""Failing a request before the site's timeout makes the kernel abort the whole mount for it."""

import errno

import trio

from cachefs import logs, meters
from cachefs.fuse.session import Session
from cachefs.journal import Journal, Kind
from cachefs.native.wire import IN_HEADER
from cachefs.system.request_timeout import RequestTimeout

_LOOKS_A_TIMEOUT = 20


def report(code: int, timeout: RequestTimeout) -> None:
    reason = f"its wait would have aborted the mount, under this machine's {timeout.setting}"
    meters.errors.note_own(code, reason)
    logs.fault(b"kernel", f"a call failed with {errno.errorcode[code]}, because {reason}")


async def watch(timeout: RequestTimeout, journal: Journal, session: Session) -> None:
    """The handler runs on, as a change cannot be called back, and the kernel ignores its reply."""
    due: dict[int, float] = {}
    failed: dict[int, int] = {}  # the node of each request
    async with trio.open_nursery() as nursery:
        while True:
            now, waiting = trio.current_time(), journal.keys(Kind.REQUEST)
            due = {unique: due.get(unique, now + timeout.answer_seconds) for unique in waiting}
            for unique in failed.keys() - due.keys():
                # A write may have landed after all, behind the kernel's pages.
                nursery.start_soon(session.drop_pages, failed.pop(unique))
            for unique in due.keys() - failed.keys():
                if due[unique] <= now and (request := journal.get(Kind.REQUEST, unique)):
                    failed[unique] = IN_HEADER.unpack_from(request)[3]
                    meters.errors.note(errno.ETIMEDOUT)
                    report(errno.ETIMEDOUT, timeout)
                    session.fail_early(unique, errno.ETIMEDOUT)
            await trio.sleep(min(1, timeout.seconds / _LOOKS_A_TIMEOUT))
