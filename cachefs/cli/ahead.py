"""cachefs warm --ahead: hand a list to the daemons as the job gets through it."""

import functools
import os
import sys
import time
from collections.abc import Iterable

import click

from cachefs.announce.feed import LAG, LEAD, Feed
from cachefs.cli import output, path_lists
from cachefs.cli.mount_flags import cache_size
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.units import Size, show_size

_WAIT_SECONDS = 0.02
_MAX_SHOWN = 20

option = click.option(
    "--ahead",
    "window",
    metavar="SIZE",
    type=cache_size,
    help="Fetch in LIST's order, this far ahead of a job's opens, until it has passed the end.",
)


def warm_ahead(from_file: str | None, size: Size, has_more: bool, as_json: bool) -> None:
    """`has_more` says that there are paths or flags which do not go with an order."""
    if not from_file or has_more:
        raise click.UsageError("--ahead needs --from-file, and takes no PATH and no --share")
    report = _follow(path_lists.read_in_order(from_file), size)
    if as_json:
        output.print_json(report)
    else:
        files = output.count(report["files"], "file")
        output.say(f"Led the job through {show_size(report['total_bytes'])} in {files}")
    for error in report["errors"][:_MAX_SHOWN]:
        output.complain(f"{error['path']}: {error['error']}")
    if report["errors"]:
        sys.exit(1)


def _follow(paths: Iterable[str], size: Size) -> Message:
    """Returns when the job has passed the last path."""
    locator, parent = client.Locator(), os.getppid()
    feed = Feed(functools.partial(locator.locate, or_source=True), size, is_paced=False)

    def goes_on() -> bool:
        is_running = feed.is_running
        if error := feed.failure or feed.stray:
            raise error
        # Left behind by a job that stopped short, it would keep the job's mount for ever.
        if locator.of_this_job and os.getppid() != parent:
            sys.exit(0)
        return is_running

    try:
        for position, path in enumerate(paths):
            # Half a lead is left free for the paths that the feed is moving as they are counted.
            while position % 256 == 0 and goes_on() and feed.backlog > LAG + LEAD // 2:
                time.sleep(_WAIT_SECONDS)
            feed.put(position, os.fsencode(path))
        feed.finish()
        while goes_on():
            time.sleep(_WAIT_SECONDS)
    finally:
        feed.stop()
    results = feed.results
    return {
        "files": sum(result["files"] for result in results.values()),
        "total_bytes": sum(result["total_bytes"] for result in results.values()),
        "errors": [
            error | {"path": client.shown(mount, error["path"])}
            for mount, result in results.items()
            for error in result["errors"]
        ],
    }
