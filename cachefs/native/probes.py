"""The fast path's own stats of names on the source: see src/fuse/probes.c."""

import contextlib
import os
from collections.abc import Iterator

import trio

from cachefs.native import _native

# A folder's id, a name in it, its packed attributes, when they were asked for, and whether the
# server itself gave them.
Finding = tuple[int, bytes, bytes, float, bool]


class Probes:
    """Owns the bell that rings for findings. No probe is made until `allow`."""

    allow = staticmethod(_native.allow_probes)
    hand_over = staticmethod(_native.hand_over_probes)
    take_times = staticmethod(_native.take_probe_times)

    def __init__(self, source_root: int, source_path: bytes) -> None:
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        _native.attach_probes(source_root, os.path.dirname(source_path) + b"/.", self._bell)

    async def wait_for_findings(self) -> None:
        await trio.lowlevel.wait_readable(self._bell)

    @contextlib.contextmanager
    def findings(self) -> Iterator[list[Finding]]:
        """Afterwards their lookups are answered from the table, or else relayed."""
        try:
            yield _native.take_findings()
        finally:
            _native.resume_probes()
