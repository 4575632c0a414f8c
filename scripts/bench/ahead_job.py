"""One epoch of the group `ahead`. It prints its busy share, and a digest of what it read."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import h5py

import cachefs

COMPUTE_SECONDS = 0.005


def read_files(paths: list[str], size: str | None) -> Iterator[bytes]:
    for path in cachefs.ahead(paths, size=size) if size else paths:
        with open(path, "rb", buffering=0) as file:
            yield file.read()


def read_rows(path: str, order: list[int], size: str | None) -> Iterator[bytes]:
    with open(path, "rb") as file:  # the kernel may still have the last epoch
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = h5py.File(path)["records"]
    first, length = rows.id.get_offset(), rows.shape[1]

    def place(number: int) -> tuple[str, int, int]:
        return path, first + number * length, length

    for number in cachefs.ahead(order, place, size) if size else order:
        yield rows[number].tobytes()


def train(samples: Iterator[bytes]) -> None:
    """The accelerator computes, so the reader sleeps. All that it does besides counts as idle."""
    busy, start, digest = 0.0, time.monotonic(), hashlib.sha256()
    for sample in samples:
        before = time.monotonic()
        digest.update(sample)
        time.sleep(max(0, before + COMPUTE_SECONDS - time.monotonic()))
        busy += time.monotonic() - before
    print(busy / (time.monotonic() - start), digest.hexdigest())


def main(order: list, table: str | None, size: str | None, by_command: bool) -> None:
    if table:
        return train(read_rows(table, order, size))
    if not by_command:
        return train(read_files(order, size))
    with open("order.txt", "w") as listing:
        listing.writelines(f"{path}\n" for path in order)
    command = [sys.executable, "-m", "cachefs", "warm", "--from-file", "order.txt", "--ahead", size]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as warm:
        train(read_files(order, None))
    sys.exit(warm.returncode)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
