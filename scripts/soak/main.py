"""The command line of scripts/stress."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rig.mounts import private_namespace
from soak.audit import CACHE_SIZE
from soak.board import Failure
from soak.run import Run


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="stress",
        description="Run readers and writers on a mount while its daemon, cache disk and source "
        "fail. Exits 1 on a wrong byte, a lost write, a hang, a cache over its limit, leaked "
        "space, or growth in descriptors, threads or memory. Needs root.",
    )
    parser.add_argument("--seconds", type=float, default=60, help="how long (default: 60)")
    parser.add_argument("--seed", type=int, help="repeats a run's choices, but not its timing")
    parser.add_argument("--no-fast-path", action="store_true", help="mount with this flag")
    args = parser.parse_args()
    if not 0 < args.seconds < float("inf"):
        parser.error("--seconds must be a positive number")
    if os.geteuid():
        parser.error("run it as root: it mounts a cache disk in a namespace of its own")
    seed = random.randrange(10**6) if args.seed is None else args.seed

    private_namespace()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="cachefs-stress-"))
    print(f"seed {seed}, {args.seconds:g} s, in {folder}", flush=True)
    run = Run(folder, seed, fast_path=not args.no_fast_path)
    try:
        run.go(args.seconds)
    except (Failure, AssertionError, subprocess.TimeoutExpired) as failure:
        print("The last events:", *run.faults.history[-12:], sep="\n  ", file=sys.stderr)
        print(f"FAILED with seed {seed}: {failure}", file=sys.stderr)
        print(f"The daemon's log and the source are kept in {folder}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        return 130
    shutil.rmtree(folder)
    for what, count in sorted(run.counts.items()):
        print(f"{count:>18,}  {what}")
    print(f"{run.limit.peak / CACHE_SIZE:>18.1%}  of --cache-size taken at most")
    print("passed")
    return 0
