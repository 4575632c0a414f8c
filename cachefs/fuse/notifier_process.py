"""python -m cachefs.fuse.notifier_process LINK DEVICE: the process that sends notifications.

A notification waits for the pages or the folder that a request has locked, and no signal ends that
wait. In the daemon, such a thread would keep /dev/fuse open after a kill. The request would then
never fail, and neither the daemon nor the job could ever exit. This process has only a clone of the
device, so the kernel fails what the daemon had read once the daemon and its keepers are gone.

It serves all daemons of a mount, so its messages cannot change. It imports little, to stay small.
"""

import contextlib
import errno
import os
import sys
import threading

from cachefs.errors import tolerate
from cachefs.fuse.notifications import ANSWER, MAX_ORDER, NOT_WANTED, TOKEN_BYTES
from cachefs.native.wire import IN_HEADER, OUT_HEADER

_MAX_REQUEST = (1 << 20) + 4096


def _carry_out(link: int, device: int, order: bytes) -> None:
    """An order is a token and some notifications. Its answer has the first error that matters."""
    at, code = TOKEN_BYTES, 0
    try:
        while at < len(order):
            start, at = at, at + OUT_HEADER.unpack_from(order, at)[0]
            with tolerate(NOT_WANTED):
                os.write(device, order[start:at])
    except OSError as error:
        code = error.errno or errno.EIO
    with contextlib.suppress(ConnectionError):
        os.write(link, ANSWER.pack(order[:TOKEN_BYTES], code))


def _refuse_requests(device: int) -> None:
    """Our clone keeps the mount alive, and a notification may wait for a request nobody read."""
    with tolerate(NOT_WANTED):
        while True:
            unique = IN_HEADER.unpack_from(os.read(device, _MAX_REQUEST))[2]
            with tolerate({errno.ENOENT, errno.EINVAL}):  # it takes no reply
                os.write(device, OUT_HEADER.pack(OUT_HEADER.size, -errno.ENOTCONN, unique))


def _serve(link: int, device: int) -> None:
    """The link ends with the last keeper. The interpreter then waits for the orders under way."""
    os.chdir("/")
    with contextlib.suppress(ConnectionError):
        while order := os.read(link, MAX_ORDER):
            try:
                threading.Thread(target=_carry_out, args=(link, device, order)).start()
            except RuntimeError:  # the user may start no more threads
                _carry_out(link, device, order)
    if threading.active_count() > 1:
        threading.Thread(target=_refuse_requests, args=(device,), daemon=True).start()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
