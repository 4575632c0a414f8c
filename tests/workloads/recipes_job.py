"""Runs the scripts of docs/recipes.md: one that it is given, or each that it is sent in a fork."""

import hashlib
import json
import os
import sys
import traceback
import types


def import_torchvision_without_its_operators():
    """PyPI's torchvision has C++ operators that load only beside a CUDA build of torch.

    Its datasets and transforms are Python, and need neither those nor the models that use them.
    """
    for name in "_meta_registrations", "_autograd_registrations", "ops", "models":
        sys.modules[f"torchvision.{name}"] = types.ModuleType(name)
    import torchvision  # noqa: F401


def run(code, pauses=False):
    """Prints a count and a digest of the samples that it trains on, whatever their order."""
    samples = []

    def train(*values):
        if pauses and not samples:
            print("paused", flush=True)
            sys.stdin.readline()
        is_batch = hasattr(values[0], "unbind")
        for sample in zip(*values, strict=True) if is_batch else [values]:
            plain = [each.tolist() if hasattr(each, "tolist") else each for each in sample]
            samples.append(hashlib.sha256(repr(plain).encode()).hexdigest())

    exec(code, {"train": train})
    if samples:
        digest = hashlib.sha256("".join(sorted(samples)).encode()).hexdigest()
        print(len(samples), digest, flush=True)


def serve():
    """The libraries take seconds to import, so that is done once."""
    import_torchvision_without_its_operators()
    import datasets  # noqa: F401
    import webdataset  # noqa: F401

    for line in sys.stdin:
        if not os.fork():
            try:
                run(*json.loads(line))
            except Exception:
                print("failed", traceback.format_exc()[-500:].split(), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    serve()
