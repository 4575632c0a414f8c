"""The commands that steer the cache: flush, verify, warm, pin and unpin."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from cachefs.cli import ahead, output, path_lists, peer_report
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.system.mounts import MountInfo
from cachefs.units import Size, show_size

_MAX_SHOWN = 20
_MAX_ERRORS = 1000
_PART_PATHS = 50_000  # the daemon holds a node for each, so this bounds its memory too

_Located = tuple[MountInfo, bytes]

_paths = click.argument("paths", metavar="PATH...", type=output.PATH, nargs=-1, required=True)
_optional_paths = click.argument("paths", metavar="[PATH]...", type=output.PATH, nargs=-1)
_from_file = click.option(
    "--from-file", metavar="LIST", type=output.PATH, help="More paths, one a line; - for stdin."
)


@click.command()
@_paths
@output.json_option
def flush(paths: Sequence[str], as_json: bool) -> None:
    """Drop the cached data at or under these paths. Open and pinned files are spared.

    \b
    Example:
      cachefs flush /mnt/imagenet/old
    """
    report = _call_each("flush", paths)
    if as_json:
        return output.print_json(report)
    for what in ("freed", "spared"):
        files = output.count(report[f"{what}_files"], "file")
        output.say(f"{what.title()} {show_size(report[f'{what}_bytes'])} in {files}")
    for spared in report["spared"][:_MAX_SHOWN]:
        output.say(f"  {spared['path']} ({spared['reason']})")


@click.command()
@click.argument("mountpoint", type=output.PATH)
@output.json_option
def verify(mountpoint: str, as_json: bool) -> None:
    """Check every cached chunk against its hash, and drop the bad ones.

    \b
    Example:
      cachefs verify /mnt/imagenet
    """
    from cachefs.cli.finder import Finder

    with Finder() as finder, output.progress_bar("Verifying") as progress:
        mount, inner = finder.locate(mountpoint)
        if inner != mount.root[1:]:
            raise UserError(f"{mountpoint} is not a cachefs mount point, nor the source of one")
        report = _with_shown_paths(mount, client.call(mount, "verify", progress=progress))
    if as_json:
        return output.print_json(report)
    checked = (
        f"{show_size(report['checked_bytes'])} in {output.count(report['checked_files'], 'file')}"
    )
    output.say(f"Checked {checked}; dropped {output.count(report['bad_chunks'], 'bad chunk')}")
    for path in report["bad_files"][:_MAX_SHOWN]:
        output.say(f"  {path}")


@click.command()
@_optional_paths
@_from_file
@ahead.option
@click.option("--share", is_flag=True, help="With --peers: only what this node owns.")
@output.json_option
def warm(
    paths: Sequence[str], from_file: str | None, window: Size | None, share: bool, as_json: bool
) -> None:
    """Fetch files and trees before a job needs them. Run it again to resume.

    Paths may be under a mount or under its source, during a job or between jobs.

    \b
    Examples:
      cachefs warm /mnt/imagenet/train
      cachefs warm --from-file manifest.txt
      cachefs warm --from-file order.txt --ahead 2G & python train.py
      srun cachefs warm --share /mnt/imagenet/train
    """
    if window:
        return ahead.warm_ahead(from_file, window, bool(paths) or share, as_json)
    _fetch("warm", "Warmed", paths, from_file, as_json, share=share)


@click.command()
@_optional_paths
@_from_file
@output.json_option
def pin(paths: Sequence[str], from_file: str | None, as_json: bool) -> None:
    """Warm files and trees and keep them, across flushes and remounts.

    \b
    Example:
      cachefs pin /mnt/imagenet/train
    """
    _fetch("pin", "Pinned", paths, from_file, as_json)


@click.command()
@_paths
@output.json_option
def unpin(paths: Sequence[str], as_json: bool) -> None:
    """Remove the pins at or under these paths. Their data stays until it is evicted.

    \b
    Example:
      cachefs unpin /mnt/imagenet/train
    """
    report = _call_each("unpin", paths)
    if as_json:
        return output.print_json(report)
    for path in report["unpinned"]:
        output.say(f"Unpinned {path}")


def _fetch(
    op: str,
    verb: str,
    paths: Sequence[str],
    from_file: str | None,
    as_json: bool,
    **options: object,
) -> None:
    if not paths and not from_file:
        raise click.UsageError("give a PATH or --from-file")
    listed = path_lists.read(from_file) if from_file else ()
    report = _call_each(op, itertools.chain(paths, listed), paths, **options)
    shortfall = report["shortfall_bytes"]
    if as_json:
        output.print_json(report)
    else:
        done = f"{show_size(report['cached_bytes'])} of {show_size(report['total_bytes'])}"
        if report.get("other_nodes"):
            done = f"this node's share: {done}"
        output.say(
            f"{'Warmed' if shortfall else verb} {done} in {output.count(report['files'], 'file')}"
        )
    if (up := report.get("other_nodes_up", 0)) < (others := report.get("other_nodes", 0)):
        output.complain(
            f"the rest belongs to {output.count(others, 'other node')}, with {up} up; "
            "it is warm only once each has run this too"
        )
    for error in report["errors"][:_MAX_SHOWN]:
        output.complain(f"{error['path']}: {error['error']}")
    if shortfall:
        undone = ", so nothing was pinned" * (op == "pin")
        room = "your --user-share of the cache" if report.get("over_share_bytes") else "the cache"
        output.complain(f"the data does not fit in {room}: {show_size(shortfall)} short{undone}")
    if shortfall or report["errors"]:
        sys.exit(1)


def _call_each(
    op: str, paths: Iterable[str], may_cache: Sequence[str] | None = None, **options: Any
) -> Message:
    """Send each mount its paths, and add up the reports."""
    from cachefs.cli.finder import Finder

    with Finder(may_cache) as finder:
        return _add_up(op, map(finder.locate, paths), options)


def _add_up(op: str, paths: Iterable[_Located], options: Message) -> Message:
    total: Message = {}
    after: dict[MountInfo, object] = {}
    is_fetch = op in ("warm", "pin")
    with output.progress_bar("Fetching") if is_fetch else contextlib.nullcontext() as show:

        def progress(state: Message) -> None:
            earlier = {"done": "cached_bytes", "total": "total_bytes", "files": "files"}
            if show:
                show(state | {key: state[key] + total.get(of, 0) for key, of in earlier.items()})

        for mount, part in _parts(paths, _PART_PATHS if op == "warm" else None):
            report = client.call(
                mount, op, part, show and progress, after=after.get(mount), **options
            )
            after[mount] = report.pop("after", None)
            report = _with_shown_paths(mount, report)
            total = {key: total[key] + value if total else value for key, value in report.items()}
            if is_fetch:
                del total["errors"][_MAX_ERRORS:]
    for mount in after if options.get("share") else ():
        others = peer_report.others(client.call(mount, "status"))
        total |= {key: total.get(key, 0) + count for key, count in others.items()}
    return total


def _parts(paths: Iterable[_Located], most: int | None) -> Iterator[tuple[MountInfo, list[bytes]]]:
    """With no `most`, a mount gets all its paths at once: a pin is made whole or not at all."""
    count, size = 0, 0
    by_mount: dict[MountInfo, list[bytes]] = {}
    for mount, inner in paths:
        by_mount.setdefault(mount, []).append(inner)
        count, size = count + 1, size + len(inner)
        client.check_size(count, size)
        if count == most:
            yield from by_mount.items()
            by_mount, count, size = {}, 0, 0
    yield from by_mount.items()


def _with_shown_paths(mount: MountInfo, report: Message) -> Message:
    """Every list in these reports is of paths, or of objects that have one."""

    def show(item: str | Message) -> str | Message:
        if isinstance(item, str):
            return client.shown(mount, item)
        return item | {"path": client.shown(mount, item["path"])}

    return {
        key: list(map(show, value)) if isinstance(value, list) else value
        for key, value in report.items()
    }
