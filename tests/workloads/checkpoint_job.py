"""Save and load checkpoints in each folder given, and print what came back from each."""

import hashlib
import sys
from pathlib import Path

import safetensors.torch
import torch

FORMATS = {
    "model.pt": (torch.save, lambda path: torch.load(path, mmap=True)),
    "model.safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}


def weights(epoch):
    torch.manual_seed(epoch)
    return torch.nn.Linear(700, 700).state_dict()


def exercise(folder):
    digest = hashlib.sha256()
    for name, (save, load) in FORMATS.items():
        loaded = []
        for epoch in range(3):
            save(weights(epoch), folder / "next")
            (folder / "next").replace(folder / name)
            loaded.append(load(folder / name))
        # Only now are the mappings read, when two of their three files have been replaced.
        for epoch, tensors in enumerate(loaded):
            torch.testing.assert_close(tensors, weights(epoch), rtol=0, atol=0)
            digest.update(tensors["weight"].numpy().tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(exercise(Path(argument)))
