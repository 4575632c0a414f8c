"""An announced order, over four times more data than cache"""

import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

import cachefs
from bench.results import Figure, Race, Result
from bench.stage import BANDWIDTH, Stage, expect
from rig.datasets import HDF5, SmallFiles, records, shuffled
from rig.jobs import apart
from rig.mounts import CACHEFS, MIB, drop_pages
from rig.plain_user import NOBODY, become

ITEM_BYTES = 100_000
COMPUTE_SECONDS = NAS_SECONDS = 0.005
EPOCHS = 3
NOTHING, COMMAND, PYTHON = "no order", "warm --ahead", "cachefs.ahead"

# It is given the data's root, the order, and how to announce that. It yields after each read.
Reader = Callable[[Path, list[int], str], Iterator[None]]


def _files(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(2400, 800), ITEM_BYTES, 200)


def prepare(stage: Stage) -> None:
    files = _files(stage)
    files.write(stage.data / "files")
    HDF5.write(stage.data / HDF5.name, records(files.count, ITEM_BYTES))


def _busy_share(reads: Iterator[None]) -> float:
    """The accelerator computes, so the reader sleeps. Its clock runs from the first open."""
    busy, start = 0.0, time.monotonic()
    for _ in reads:
        before = time.monotonic()
        time.sleep(COMPUTE_SECONDS)
        busy += time.monotonic() - before
    return busy / (time.monotonic() - start)


def measure(stage: Stage) -> Iterator[Result]:
    files, size = _files(stage), f"{stage.pick(8, 4)}M"
    total = files.count * ITEM_BYTES
    row_ends = [row.tobytes() for row in records(files.count, ITEM_BYTES)[:, -16:]]
    file_ends = [files.content(number)[-16:] for number in range(files.count)]

    def read_files(root: Path, order: list[int], how: str) -> Iterator[None]:
        def path(number: int) -> str:
            return f"{root}/files/{files.name(number)}"

        for number in cachefs.ahead(order, path, size) if how == PYTHON else order:
            with open(path(number), "rb", buffering=0) as file:
                expect(file.read()[-16:] == file_ends[number], path(number))
            yield

    def read_rows(root: Path, order: list[int], how: str) -> Iterator[None]:
        drop_pages(path := root / HDF5.name)
        with h5py.File(path) as file:
            rows = file["records"]
            first = rows.id.get_offset()

            def place(number: int) -> tuple[Path, int, int]:
                return path, first + number * ITEM_BYTES, ITEM_BYTES

            for number in cachefs.ahead(order, place, size) if how == PYTHON else order:
                expect(rows[number][-16:].tobytes() == row_ends[number], path)
                yield

    def epoch(root: Path, reader: Reader, order: list[int], how: str) -> float:
        def job() -> float:
            become(NOBODY)
            return _busy_share(reader(root, order, how))

        if how != COMMAND:
            return apart(job, seconds=600)
        listing = stage.folder / "order.txt"
        listing.write_text("".join(f"{root}/files/{files.name(n)}\n" for n in order))
        command = [*CACHEFS, "warm", "--from-file", listing, "--ahead", size]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as warm:
            busy = apart(job, seconds=600)
            if warm.wait(120):
                raise AssertionError("cachefs warm --ahead failed")
        return busy

    stage.nas.set_link(NAS_SECONDS, BANDWIDTH)
    cache = ["--cache-size", f"{total // 4 // MIB}M"]
    for work, reader, ways in (
        ("100 KB files", read_files, (NOTHING, COMMAND, PYTHON)),
        ("100 KB rows of HDF5", read_rows, (NOTHING, PYTHON)),
    ):
        race, sent = Race(f"{work}: busy", "of the time", {}), dict[str, list[float]]()
        for how in ways:
            with stage.cachefs(*cache, plain=True) as mount:
                for seed in range(1 if how == NOTHING else stage.pick(EPOCHS, 2)):
                    stage.say(f"{work}: {how}, epoch {seed + 1}")
                    stage.nas.reset()
                    busy = epoch(mount.path, reader, shuffled(files.count, seed), how)
                    race.runs.setdefault(how, []).append(busy)
                    sent.setdefault(how, []).append(stage.fetched() / total)
        yield race
        for how in ways[1:]:
            name = f"{work}, {how}"
            yield Figure(f"{name}: busy, worst epoch", min(race.runs[how]), "", at_least=0.85)
            yield Figure(f"{name}: sent, worst epoch", max(sent[how]), "copies", at_most=1.05)
            yield Figure(f"{name}: sent, last epoch", sent[how][-1], "copies")
