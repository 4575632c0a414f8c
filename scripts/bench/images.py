"""A PyTorch DataLoader over small images"""

import io
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from bench.contenders import BARE, DISK, PLAIN, RCLONE, Contender, lined_up, race
from bench.results import Figure, Result
from bench.stage import Stage, expect, finish_writeback
from bench.timing import Lap
from rig.datasets import SmallFiles, shuffled

SIDE, KINDS, BATCH, WORKERS = 64, 256, 64, 2


def _tree(stage: Stage) -> SmallFiles:
    return SmallFiles(stage.pick(100_000, 500), 0, 500)


def _jpeg(kind: int) -> bytes:
    pixels = np.random.default_rng(kind).integers(0, 256, (SIDE // 4, SIDE // 4, 3), np.uint8)
    Image.fromarray(pixels).resize((SIDE, SIDE)).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


def decode(file: io.BufferedIOBase) -> np.ndarray:
    """As torchvision's ImageFolder and ToTensor do."""
    return np.asarray(Image.open(file).convert("RGB"), np.float32).transpose(2, 0, 1) / 255


class _Folder:
    def __init__(self, root: Path, tree: SmallFiles):
        self.root, self.tree = root, tree

    def __getitem__(self, number: int) -> np.ndarray:
        with open(f"{self.root}/{self.tree.name(number)}", "rb") as file:
            return decode(file)


def write(root: Path, tree: SmallFiles) -> None:
    kinds = list(map(_jpeg, range(KINDS)))
    for number in range(tree.count):
        path = root / tree.name(number)
        if number % tree.per_folder == 0:
            path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(kinds[number % KINDS])


def prepare(stage: Stage) -> None:
    write(stage.data, _tree(stage))


def measure(stage: Stage) -> Iterator[Result]:
    # It takes seconds to import, and few groups need it.
    from torch.utils.data import DataLoader

    tree = _tree(stage)
    order = shuffled(tree.count)
    corners = np.array([decode(io.BytesIO(_jpeg(kind)))[:, -1, -1] for kind in range(KINDS)])

    def epoch(root: Path, most: int = tree.count) -> Lap:
        loader = DataLoader(_Folder(root, tree), BATCH, sampler=order[:most], num_workers=WORKERS)
        start = time.monotonic()
        seen = [batch.numpy()[:, :, -1, -1].copy() for batch in loader]
        lap = Lap(most, start, time.monotonic(), sampled=most < tree.count)
        expect(np.array_equal(np.concatenate(seen), corners[np.array(order[:most]) % KINDS]), root)
        return lap

    # Readers may be closed out of this Python's folders, so all that an epoch imports is loaded.
    epoch(stage.data, BATCH)
    with lined_up(stage, PLAIN, BARE, RCLONE) as contenders:
        plain, rclone = contenders[PLAIN], contenders.pop(RCLONE, None)
        assert plain.mount
        with stage.fast_link():
            plain.mount.run("warm", plain.root, timeout=3600)
        plain.mount.remount()
        finish_writeback(stage.folder)
        first = plain.run(epoch)
        contenders[BARE].run(epoch)
        found = race(stage, "an epoch", "images/s", contenders, epoch, runs=2)
        if rclone:
            found.runs[RCLONE] = [_sample(stage, rclone, epoch, tree.count // 100).rate]
            found.sampled.append(RCLONE)
    yield found
    yield found.time(PLAIN, DISK, 1.2)
    yield found.time(BARE, DISK)
    name = "the first epoch after a remount against later ones"
    yield Figure(name, first.rate / found.median(PLAIN), "x speed", at_least=0.5)
    yield f"{tree.count:,} JPEG files of {SIDE} by {SIDE} pixels, {tree.per_folder} in a folder."


def _sample(stage: Stage, contender: Contender, epoch: Callable[..., Lap], count: int) -> Lap:
    with stage.fast_link():
        contender.run(lambda root: epoch(root, count))
    return contender.run(lambda root: epoch(root, count))
