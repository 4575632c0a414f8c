"""The lock table against the kernel's own: random requests go to both, and must end alike."""

import contextlib
import fcntl
import random
import struct
from pathlib import Path

import pytest

from cachefs.locks.table import END, Lock, LockTable

FLOCK = struct.Struct("hhqqi4x")
KINDS = {"READ": fcntl.F_RDLCK, "WRITE": fcntl.F_WRLCK}
OPERATIONS = {
    fcntl.F_RDLCK: fcntl.LOCK_SH,
    fcntl.F_WRLCK: fcntl.LOCK_EX,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


def random_request(rng, owners):
    """Few bytes, so that ranges often touch, nest and split."""
    owner, kind = rng.choice(owners), rng.choice([*OPERATIONS, fcntl.F_RDLCK, fcntl.F_UNLCK])
    if rng.random() < 0.2:
        return Lock(owner, kind, 0, END, True, 0, 0)
    start = rng.randrange(24)
    end = END if rng.random() < 0.1 else start + rng.randrange(8)
    return Lock(owner, kind, start, end, False, 0, 0)


def kernel_grants(lock):
    """Each owner is a descriptor, with open-file-description locks."""
    try:
        if lock.is_flock:
            fcntl.flock(lock.owner, OPERATIONS[lock.kind] | fcntl.LOCK_NB)
        else:
            length = 0 if lock.end == END else lock.end - lock.start + 1
            request = FLOCK.pack(lock.kind, 0, lock.start, length, 0)
            fcntl.fcntl(lock.owner, fcntl.F_OFD_SETLK, request)
    except BlockingIOError:
        return False
    return True


def kernel_locks(owners):
    for owner in owners:
        for line in Path(f"/proc/self/fdinfo/{owner}").read_text().splitlines():
            if line.startswith("lock:"):
                _, _, family, _, kind, _, _, start, end = line.split()
                span = int(start), END if end == "EOF" else int(end)
                yield Lock(owner, KINDS[kind], *span, family == "FLOCK", 0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_random_requests_are_refused_merged_and_split_as_by_the_kernel(tmp_path, seed):
    rng, table, refusals = random.Random(seed), LockTable(), 0
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(tmp_path / "file", "w+b")) for _ in range(2 + seed % 3)]
        owners = [file.fileno() for file in files]
        for _ in range(1000):
            wanted = random_request(rng, owners)
            rival = table.rival(wanted)
            assert (rival is None) == kernel_grants(wanted), (wanted, table.held)
            if rival is None:
                table.set(wanted)
            else:
                refusals += 1
                assert rival in table.held and rival.owner != wanted.owner
                assert rival.overlaps(wanted) and fcntl.F_WRLCK in (rival.kind, wanted.kind)
                if wanted.is_flock:  # flock(2) gives up the old lock before it tries the new
                    table.set(wanted._replace(kind=fcntl.F_UNLCK))
            assert sorted(table.held) == sorted(kernel_locks(owners)), wanted
    assert 50 < refusals < 950
