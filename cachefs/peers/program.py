"""The nginx that is installed: where it is, and what its build can do."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cachefs.errors import UserError, cause

HOW_TO_INSTALL = (
    "`sudo apt install nginx-light`, or with no root `conda install -c conda-forge nginx`"
)
_ANSWER_SECONDS = 30
# nginx frees its buffers after each reply. glibc would give them back, and fault them in anew.
_KEEP_BUFFERS = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(16 << 20))


class Features(NamedTuple):
    """What the configuration may use."""

    tls: bool
    threads: bool


def find_nginx() -> Path | None:
    """A user's PATH lacks sbin, and a service's lacks the environment that we are installed in."""
    folders = [*os.get_exec_path(), f"{sys.prefix}/bin", "/usr/sbin", "/usr/local/sbin"]
    found = shutil.which("nginx", path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def examine(nginx: Path, tls: bool) -> Features:
    """Raises UserError if it cannot serve a group that has, or lacks, TLS. Blocks."""
    options = run(nginx, "-V").split()
    if tls and "--with-http_ssl_module" not in options:
        raise UserError(
            f"{nginx} was built without TLS (http_ssl_module). Install another with "
            f"{HOW_TO_INSTALL}, or give --no-peer-tls to send paths and data in clear"
        )
    return Features(tls, "--with-threads" in options)


def run(nginx: Path, *arguments: str, folder: Path | None = None) -> str:
    """What it says, which is all on stderr. Raises UserError if it fails."""
    try:
        done = subprocess.run(
            [nginx, *arguments],
            cwd=folder,
            env=environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{nginx} does not answer") from None
    except OSError as error:
        raise UserError(f"cannot run {nginx}: {cause(error)}") from None
    if done.returncode:
        reason = last_words(done.stderr.splitlines()) or f"status {done.returncode}"
        raise UserError(f"{nginx} fails: {reason}")
    return done.stderr.decode(errors="replace")


def environment() -> dict[str, str]:
    """nginx would take a variable of its own name for a list of sockets."""
    return _KEEP_BUFFERS | {name: value for name, value in os.environ.items() if name != "NGINX"}


def last_words(lines: Iterable[bytes]) -> str:
    """Why it ended: its last emergency, or else the last line that is no mere warning."""
    emergency = other = b""
    for line in lines:
        if b"[emerg]" in line:
            emergency = line
        elif not re.search(rb"\[(alert|crit|warn)\]", line):
            other = line
    return (emergency or other).decode(errors="replace").strip()
