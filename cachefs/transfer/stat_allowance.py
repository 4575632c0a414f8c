"""Which writes are *watched*: a stat before and after tells them from changes made elsewhere.

A write that is not watched costs the file its cached copy: see file/provisional.py. But on a
network the stats triple the trips. So they get a small share of a writer's time, and about what
it would take to fetch the copy again.
"""

import trio

from cachefs.file.open_file import OpenFile
from cachefs.source.devices import Devices

_SHARE = 0.03
_SECONDS_A_BYTE = 1e-9
_FOR_ANY_FILE = 0.01
# At a stat, NFS and SMB clients send the writes that they were gathering, and an NFS server then
# waits for its disk. That is worth it only for a copy of a megabyte or more.
_FOR_GATHERED_WRITES = -0.001


class StatAllowance:
    """Owns how much time one file's writes may yet spend on stats."""

    def __init__(self, file: OpenFile, devices: Devices) -> None:
        self._file, self._devices = file, devices
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """None while the copy is provisional, since no stat could save it."""
        return max(0, self._seconds) if self._file.provisional.expires is None else 0

    def earn(self) -> None:
        """For the time since the last change."""
        file, device = self._file, self._file.attrs.dev
        gathers = self._devices.is_nfs(device) or self._devices.is_smb(device)
        most = _FOR_GATHERED_WRITES if gathers else _FOR_ANY_FILE
        most += file.cached.held() * _SECONDS_A_BYTE if file.cached else 0
        earned = _SHARE * min(trio.current_time() - file.writes.latest, 1)
        self._seconds = min(most, self._seconds + earned) if file.writes.any else most

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds
