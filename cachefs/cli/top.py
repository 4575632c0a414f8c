"""cachefs top."""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING

import click

from cachefs.cli import output, peer_report
from cachefs.cli.status import fetch_status, problems
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.model import relative_to
from cachefs.system import processes
from cachefs.system.mounts import MountInfo
from cachefs.units import show_size

if TYPE_CHECKING:
    from rich.console import Group

_INTERVAL_SECONDS = 1.0
_COUNTERS = (
    "hit_bytes",
    "miss_bytes",
    "source_bytes",
    "written_bytes",
    "peer_bytes",
    "served_bytes",
    "passthrough_opens",
    "evictions",
    *("preload_opens", "preload_open_bytes", "direct_opens", "direct_open_bytes"),
)


@click.command()
@click.argument("mountpoint", type=output.PATH, required=False)
@click.option("--once", is_flag=True, help="Print one sample and exit.")
@output.json_option
def top(mountpoint: str | None, once: bool, as_json: bool) -> None:
    """Watch throughput, hit rate, space and open files. Ctrl-C ends it.

    \b
    Example:
      cachefs top /mnt/imagenet
    """
    locator = client.Locator()
    if not mountpoint and len(locator.mounts) != 1:
        raise UserError(f"there are {len(locator.mounts)} cachefs mounts; name one")
    mount = locator.locate(mountpoint, or_source=True)[0] if mountpoint else locator.mounts[0]
    sample = _sample(mount, None)
    if as_json or once or not sys.stdout.isatty():
        time.sleep(_INTERVAL_SECONDS)
        sample = _sample(mount, sample)
        if as_json:
            return output.print_json(sample)
        from rich import print as show

        return show(_view(sample))
    from rich.live import Live

    with (
        Live(_view(sample), screen=True, auto_refresh=False) as live,
        contextlib.suppress(KeyboardInterrupt),
    ):
        while True:
            live.update(_view(sample), refresh=True)
            time.sleep(_INTERVAL_SECONDS)
            sample = _sample(mount, sample)


def _sample(mount: MountInfo, last: Message | None) -> Message:
    status, now = fetch_status(mount), time.time()
    before, seconds = (last["status"], now - last["time"]) if last else (status, 1)
    return {
        "time": now,
        "status": status,
        "per_second": {
            key: (status.get(key, 0) - before.get(key, 0)) / seconds for key in _COUNTERS
        },
        # From /proc, which shows each user their own processes and root all.
        "open_files": [
            {"path": _shown(mount, use.path), "pid": use.pid, "command": use.command}
            for use in processes.users_of(mount.device)
            if use.is_open and not (mount.is_of_a_job and use.path == mount.path)  # `run` holds it
        ]
        + _lent_files(mount, status),
    }


def _shown(mount: MountInfo, path: bytes) -> str:
    inner = relative_to(path, mount.path) if mount.is_of_a_job else None
    return os.fsdecode(path) if inner is None else client.shown(mount, os.fsdecode(inner))


def _lent_files(mount: MountInfo, status: Message) -> list[Message]:
    """A job has the cache file itself open."""
    if not (status.get("preload_opens") and "cache_dirs" in status):
        return []
    paths, folders = client.ask(mount, "lent"), list(map(os.fsencode, status["cache_dirs"]))
    return [
        {"path": path, "pid": use.pid, "command": use.command}
        for use in (processes.users_under(folders) if paths else ())
        if use.pid != status["pid"] and (path := paths.get(os.path.basename(os.fsdecode(use.path))))
    ]


def _hit_rate(counts: Message) -> str:
    """A file that the library has opened counts whole."""
    hits = counts["hit_bytes"] + counts.get("preload_open_bytes", 0)
    misses = counts["miss_bytes"] + counts.get("direct_open_bytes", 0)
    return f"{hits / (hits + misses):.0%}" if hits + misses else "-"


def _view(sample: Message) -> "Group":
    from rich.console import Group
    from rich.progress_bar import ProgressBar

    status, rates = sample["status"], sample["per_second"]
    speed = {key: f"{show_size(rate)}/s" for key, rate in rates.items()}
    cached, capacity, pinned = (status[f"{key}_bytes"] for key in ("cached", "capacity", "pinned"))
    rows = [
        ("Mount", f"{status['mountpoint']} from {status['source']}"),
        (
            "Hits",
            f"{speed['hit_bytes']}, and {rates['passthrough_opens']:.0f} "
            "passed-through opens/s (reads not counted)",
        ),
        (
            "Library",
            f"{rates['preload_opens']:.0f} opens/s from the cache ({speed['preload_open_bytes']} "
            f"of files), {rates['direct_opens']:.0f} past it ({speed['direct_open_bytes']})",
        ),
        ("Misses", speed["miss_bytes"]),
        ("Hit rate", f"{_hit_rate(rates)} now, {_hit_rate(status)} since the mount"),
        ("Source", f"{speed['source_bytes']} read, {speed['written_bytes']} written"),
        *peer_report.rows(status, rates, "/s"),
        *problems(status),
        (
            "Space",
            f"{show_size(cached)} of {show_size(capacity)}, {show_size(pinned)} pinned, "
            f"{rates['evictions']:.0f} evictions/s",
        ),
    ]
    files = [(use["pid"], use["command"], use["path"]) for use in sample["open_files"]]
    return Group(
        output.table(["", ""], rows),
        ProgressBar(total=capacity, completed=cached),
        "",
        output.table(
            [">PID", "Command", "Open file"],
            files,
        ),
    )
