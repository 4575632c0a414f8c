"""From Linux 6.15 a site can have the kernel abort a FUSE mount that leaves one request unanswered.

A server may ask for its own timeout in place of the site's default, but not for one above the
site's maximum, and not for none.
"""

from pathlib import Path
from typing import NamedTuple

from cachefs.errors import GONE, REFUSED, tolerate

_SYSCTLS = Path("/proc/sys")
_LONGEST = 0xFFFF  # seconds; the field has 16 bits


class RequestTimeout(NamedTuple):
    seconds: int  # what a mount asks for, and gets
    setting: str

    @property
    def lock_seconds(self) -> float:
        """When a wait for a lock is given up."""
        return 0.7 * self.seconds

    @property
    def answer_seconds(self) -> float:
        """When any other request is."""
        return 0.8 * self.seconds


def _setting(name: str) -> int:
    with tolerate(GONE | REFUSED):
        return int(_SYSCTLS.joinpath(*name.split(".")).read_text())
    return 0


def of_this_site() -> RequestTimeout | None:
    if most := _setting(name := "fs.fuse.max_request_timeout"):
        return RequestTimeout(most, name)
    if _setting(name := "fs.fuse.default_request_timeout"):
        return RequestTimeout(_LONGEST, name)
    return None
