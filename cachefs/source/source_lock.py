"""Taking one lock on the source, and making an earlier daemon's our own. All calls block."""

import contextlib
import errno
import fcntl
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from cachefs import logs
from cachefs.errors import os_error
from cachefs.system import syscalls

T = TypeVar("T")

_FLOCK_KINDS = {
    fcntl.F_RDLCK: fcntl.LOCK_SH,
    fcntl.F_WRLCK: fcntl.LOCK_EX,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


class Step(NamedTuple):
    kind: int
    span: tuple[int, int] | None  # a start and a length, or None for flock

    def take(self, fd: int) -> bool:
        """False if another holds it. The lock belongs to the descriptor."""
        try:
            if self.span:
                syscalls.lock_range(fd, fcntl.F_OFD_SETLK, self.kind, *self.span)
            else:
                fcntl.flock(fd, _FLOCK_KINDS[self.kind] | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True


class InheritedLocks:
    """Owns the locks of one descriptor on SMB, whose client knows which process took each."""

    def __init__(
        self, name: bytes, steps: list[Step], are_lost: bool, on_loss: Callable[[], None]
    ) -> None:
        self._name, self._steps, self._on_loss = name, steps, on_loss
        self._turn = threading.Lock()
        self.are_ours, self.are_lost = are_lost or not steps, are_lost

    def take(self, fd: int, step: Step) -> bool:
        with self._turn:
            if (is_taken := step.take(fd)) and not self.are_ours:
                self._steps.append(step)
            return is_taken

    def get_past(self, fd: int, call: Callable[[], T]) -> T:
        """Make one system call that moves bytes, and make it again if these locks refuse it.

        The SMB client keeps us out of them only while no other machine has the file open. So none
        is waiting for the moment in which they are free.
        """
        if self.are_ours:
            return call()
        with contextlib.suppress(PermissionError):
            return call()
        self.renew(fd)
        if self.are_lost:
            raise os_error(errno.ENOLCK)
        return call()

    def renew(self, fd: int) -> None:
        """Give them up and take them again, once."""
        with self._turn:
            if self.are_ours:
                return
            reason = "another machine has taken it"
            try:
                give_up = Step(fcntl.F_UNLCK, self._steps[0].span and (0, 0))
                self.are_lost = not all(step.take(fd) for step in (give_up, *self._steps))
            except OSError as error:
                self.are_lost, reason = True, str(error.strerror)
            self.are_ours = True
            if self.are_lost:
                self._on_loss()
                logs.fault(self._name, f"source: a lock was lost in the restart: {reason}")
