"""What cachefs cannot do without. It is tried, since vendors add calls and containers deny them."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cachefs.background import HOW_TO_GET_THREADS
from cachefs.errors import cause
from cachefs.model import Identity
from cachefs.system import syscalls

_NOBODY = Identity(65534, 65534, ())
_TASKS = 60  # the processes and threads of a mount at its start, on 16 cores or more
_STACK_BYTES = 256 << 10


def lack(read_only: bool = False, shared: bool = False) -> str | None:
    """Why such a mount would fail its calls here, if it would."""
    if not _can_start(_TASKS):
        return (
            f"a mount needs {_TASKS} processes and threads, and no more can be started; "
            f"{HOW_TO_GET_THREADS}"
        )
    if reason := _refusal(_stat_root):
        return (
            f"the statx system call fails ({reason}); cachefs needs Linux 4.18, glibc 2.28, "
            "and a container profile that allows the call"
        )
    if not read_only and (reason := _refusal(lambda: syscalls.set_thread_umask(0o077))):
        return (
            f"the unshare system call fails ({reason}), so new files cannot get their maker's "
            "umask; allow it in the container's profile, or mount with --read-only"
        )
    if shared and (reason := _refusal(lambda: syscalls.switch_identity(_NOBODY))):
        return (
            f"--shared cannot act as other users ({reason}); it needs CAP_SETUID and CAP_SETGID, "
            "and a user namespace that maps those users"
        )
    return None


def _can_start(count: int) -> bool:
    """A mount that met the limit halfway could not even run fusermount3 to undo itself."""
    syscalls.tune_allocator()  # or each thread would reserve 64 MiB of address space
    enough, threads, usual = threading.Event(), [], threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(RuntimeError):
        for _ in range(count):
            (thread := threading.Thread(target=enough.wait)).start()
            threads.append(thread)
    threading.stack_size(usual)
    enough.set()
    for thread in threads:
        thread.join()
    return len(threads) == count


def _stat_root() -> None:
    fd = os.open("/", os.O_PATH)
    try:
        # glibc stands in for a missing statx, but not with this flag.
        syscalls.stat_at(fd, b"", syscalls.AT_HAND)
    finally:
        os.close(fd)


def _refusal(call: Callable[[], None]) -> str | None:
    """In a thread of its own, which the call may leave changed."""
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(call).exception()
    return None if error is None else cause(error)
