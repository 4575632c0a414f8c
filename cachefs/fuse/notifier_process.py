"""python -m cachefs.fuse.notifier_process LINK DEVICE: the process that sends notifications.

A notification waits for the pages or the folder that a request has locked, and no signal ends that
wait. In the daemon, such a thread would keep /dev/fuse open after a kill. The request would then
never fail, and neither the daemon nor the job could ever exit. This process has only a clone of the
device, so the kernel fails what the daemon had read once the daemon and its keepers are gone.

It serves all daemons of a mount, so new messages need a new name for its link. It imports little,
to stay small.
"""

import contextlib
import errno
import mmap
import os
import sys
import time

from cachefs.background import Background
from cachefs.errors import tolerate
from cachefs.fuse.notifications import ANSWER, MAX_ORDER, NOT_WANTED, STORE, TOKEN_BYTES
from cachefs.native.wire import IN_HEADER, MAX_REQUEST, OUT_HEADER, to_kernel

_LOOK_SECONDS = 0.002
_UNREADABLE_BYTE = mmap.mmap(-1, 1, prot=0)


class _Orders:
    """Owns the orders under way. Each has a thread, so that one which waits holds up no other."""

    def __init__(self, link: int, device: int) -> None:
        self._link, self._device = link, device
        self.under_way: set[bytes] = set()
        self._background = Background()

    def start(self, order: bytes) -> None:
        self.under_way.add(order)
        if len(order) == TOKEN_BYTES:  # the daemon asks whether we are there
            self._carry_out(order)
        else:
            self._background.start(lambda: self._carry_out(order))

    def _carry_out(self, order: bytes) -> None:
        """It is a token and some notifications. Its answer has the first error that matters."""
        at, code = TOKEN_BYTES, 0
        try:
            while at < len(order):
                length, kind, _ = OUT_HEADER.unpack_from(order, at)
                with tolerate(NOT_WANTED):
                    self._send(kind, order[at : at + length])
                at += length
        except OSError as error:
            code = error.errno or errno.EIO
        with contextlib.suppress(ConnectionError):
            os.write(self._link, ANSWER.pack(order[:TOKEN_BYTES], code))
        self.under_way.discard(order)

    def _send(self, kind: int, notification: bytes) -> None:
        if kind == STORE:  # see `notifications.extend`
            with tolerate({errno.EFAULT}):
                os.writev(self._device, [notification[:-1], _UNREADABLE_BYTE])
        else:
            os.write(self._device, notification)


def _refuse_a_request(device: int) -> None:
    with tolerate({errno.EAGAIN, errno.EINVAL, *NOT_WANTED}):  # none, or none that takes a reply
        unique = IN_HEADER.unpack_from(os.read(device, MAX_REQUEST))[2]
        os.write(device, to_kernel(-errno.ENOTCONN, unique))
        return
    time.sleep(_LOOK_SECONDS)


def _serve(link: int, device: int) -> None:
    """The link ends with the last keeper."""
    os.chdir("/")
    orders = _Orders(link, device)
    with contextlib.suppress(ConnectionError):
        while order := os.read(link, MAX_ORDER):
            orders.start(order)
    # Our clone keeps the mount alive, and an order may wait for a request that nobody has read.
    os.set_blocking(device, False)
    while orders.under_way:
        _refuse_a_request(device)


if __name__ == "__main__":
    try:
        _serve(*map(int, sys.argv[1:]))
    finally:
        os._exit(0)
