"""Passing an order of byte ranges to range_reader.py.

That runs as a process of its own, because a close in the job's would end its fcntl locks.
"""

import collections
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading

from cachefs.announce.feed import LEAD
from cachefs.errors import EXHAUSTED, tolerate

_TICK_SECONDS = 0.005
_RANGES_A_MESSAGE = 256


class Ranges:
    """Owns that process, and the thread that talks to it. The caller writes `taken`."""

    def __init__(self, size: int) -> None:
        self.taken = 0  # the job has been given the positions before this
        self._new = collections.deque[tuple[int, bytes, int, int]](maxlen=LEAD)
        self._is_complete, self._stopped = False, threading.Event()
        threading.Thread(target=self._run, args=[size], name="cachefs-ranges", daemon=True).start()

    def put(self, position: int, path: bytes, offset: int, length: int) -> None:
        self._new.append((position, path, offset, length))

    def finish(self) -> None:
        self._is_complete = True

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, size: int) -> None:
        command = sys.executable, "-m", "cachefs.announce.range_reader", str(size)
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with tolerate(EXHAUSTED):
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:  # In a session of its own, it gets no Ctrl-C.
                    reader = subprocess.Popen(
                        command, stdin=theirs.fileno(), env=env, start_new_session=True
                    )
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    self._talk(ours, reader)
                reader.kill()
                reader.wait()

    def _talk(self, connection: socket.socket, reader: "subprocess.Popen[bytes]") -> None:
        said = None
        while reader.poll() is None and not self._stopped.wait(_TICK_SECONDS):
            is_complete = self._is_complete
            ranges = [self._new.popleft() for _ in range(min(len(self._new), _RANGES_A_MESSAGE))]
            state = self.taken, is_complete and not self._new
            if ranges or state != said:
                connection.sendall(pickle.dumps((ranges, *state)), socket.MSG_NOSIGNAL)
                said = state
