"""What the system call in which a thread waits for us is going to do. FUSE does not say."""

import os
import time
from pathlib import Path

# The calls that take a name and never open it: those that stat, make, link, rename and remove it,
# or use its attributes. Left out is each number that opens a file in a 32-bit program.
_NEWER = "439 452"
_GENERIC = "6 9 11 12 14 15 33 34 35 36 37 38 43 48 53 54 78 79 88 200 276 291"
_BY_MACHINE = {
    "x86_64": "4 6 21 49 82 83 84 86 87 88 89 90 92 94 132 133 137 188 189 191 192 194 195 197 198 "
    "235 258 259 260 262 263 264 265 266 267 268 269 280 316 332",
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
    "ppc64le": "9 10 14 15 16 33 38 39 40 83 85 106 107 181 209 210 212 213 215 216 218 219 287 "
    "288 289 291 292 293 294 295 296 297 298 304 327 357 383",
}
_NEVER_OPEN = {*map(int, f"{_BY_MACHINE.get(os.uname().machine, '')} {_NEWER}".split())}
_TRIES, _PAUSE_SECONDS = 500, 0.001


def may_open(tid: int) -> bool:
    """False only if the call is known to leave its file unopened. It may block."""
    call = _current_call(tid)
    # A worker of io_uring shows the call of the thread that started it, but no program counter.
    return not (call and call[0] in _NEVER_OPEN and call[-1])


def _current_call(tid: int) -> list[int]:
    for _ in range(_TRIES):
        try:
            fields = Path(f"/proc/{tid}/syscall").read_text().split()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            break
        if fields != ["running"]:
            return [int(field, 0) for field in fields]
        time.sleep(_PAUSE_SECONDS)  # its request can reach us before it has gone to sleep
    return []
