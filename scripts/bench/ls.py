"""cachefs ls of one large folder"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from bench.results import Figure, Result
from bench.stage import MB, Stage, memory
from cachefs.cache.entry import READY, Entry
from cachefs.cache.ledger import Ledger, Row
from cachefs.cache.store import SHARD_BITS, Store, file_name
from cachefs.model import Attrs
from rig.mounts import CACHEFS

SIZE = 4096
# A process between us and the command, whose peak would else start at ours.
_NOTE_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], "w"))"""


def _count(stage: Stage) -> int:
    return stage.pick(300_000, 2000)


def _rows(stage: Stage, store: Store) -> Iterator[Row]:
    """Both kinds of file are holes, since nothing reads them."""
    for number in range(_count(stage)):
        path, file = stage.data / f"n{number:08}_{number:05}.JPEG", number + (1 << SHARD_BITS)
        if not number % (1 << SHARD_BITS):
            store.make_shards([file])
        for name in file_name(file), path:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=store.data)
            os.ftruncate(fd, SIZE)
            os.close(fd)
        stat = path.stat()
        attrs = Attrs(stat.st_ino, SIZE, stat.st_mtime_ns, stat.st_ctime_ns, *[0] * 8)
        (entry := Entry(file, bytes(path), attrs, 0)).set(0, READY)
        yield entry.to_row(0)


def prepare(stage: Stage) -> None:
    store = Store(stage.folder / "cache")
    with contextlib.closing(store), contextlib.closing(Ledger(store.path)) as ledger:
        rows = _rows(stage, store)
        while some := list(itertools.islice(rows, 64)):
            ledger.save(*some)


def measure(stage: Stage) -> Iterator[Result]:
    count, listed, peak = _count(stage), stage.folder / "listed", stage.folder / "peak"
    with stage.cachefs(source=stage.data, cache=stage.folder / "cache") as mount:
        before = memory(mount)
        for flags in [], ["--json"]:
            name, began = " ".join(["ls", *flags]), time.monotonic()
            command = [sys.executable, "-c", _NOTE_PEAK, peak, *CACHEFS, "ls", stage.data, *flags]
            with listed.open("w") as file:
                subprocess.run(command, stdout=file, check=True)
            yield Figure(f"{name} of {count:,} files", time.monotonic() - began, "s", at_most=10)
            yield Figure(
                f"{name}: its memory", int(peak.read_text()) * 1024 / MB, "MB", at_most=100
            )
        yield Figure(
            "the daemon's growth", (memory(mount, "VmHWM") - before) / MB, "MB", at_most=50
        )
    assert [entry["cached_bytes"] for entry in json.loads(listed.read_text())] == [SIZE] * count
