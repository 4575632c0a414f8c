"""cachefs caches."""

import sys
import time
from typing import TYPE_CHECKING

import click

from cachefs import units
from cachefs.cli import output
from cachefs.errors import UserError, explain

if TYPE_CHECKING:
    from cachefs.cli.inventory import Cache


@click.command()
@click.argument("names", metavar="[NAME]...", type=output.PATH, nargs=-1)
@click.option("--prune", is_flag=True, help="Remove those that are not mounted.")
@click.option(
    "--older-than",
    metavar="TIME",
    type=units.parse_seconds,
    help="Only those that have not been mounted for this long: 7d.",
)
@output.json_option
def caches(names: tuple[str, ...], prune: bool, older_than: float | None, as_json: bool) -> None:
    """List your caches on this machine, mounted or not, and remove unused ones.

    A NAME is a source, a cache folder, or a folder of files that --protect kept.
    Kept files, and a cache that has pins, are removed only by name.

    \b
    Examples:
      cachefs caches
      cachefs caches --prune --older-than 7d
      cachefs caches --prune /nas/imagenet
    """
    from cachefs.cli import inventory

    found = inventory.named(names) if names else inventory.all_caches()
    if older_than is not None:
        found = [cache for cache in found if cache.last_used <= time.time() - older_than]
    failures = [_prune(cache, by_name=bool(names)) for cache in found if prune]
    if as_json:
        output.print_json([cache.report() for cache in found])
    elif found:
        output.print_table(["Source", ">Size", "Last used", "State", "Folder"], map(_row, found))
        if prune:
            freed = sum(cache.used_bytes for cache in found if cache.removed)
            output.say(f"Freed {units.show_size(freed)}.")
    else:
        output.say("No caches.")
    for failure in filter(None, failures):
        output.complain(failure)
    if any(failures):
        sys.exit(1)


def _prune(cache: "Cache", by_name: bool) -> str | None:
    """Returns what went wrong."""
    if cache.mounted:
        return f"{cache.folder} is in use; unmount it first" if by_name else None
    try:
        if by_name or not (cache.pins or cache.kind == "kept" or cache.error):
            cache.remove()
    except (UserError, OSError) as error:
        return explain(error)
    return None


def _row(cache: "Cache") -> list[str]:
    if cache.removed:
        state = "removed"
    elif cache.kind == "kept":
        state = f"{output.count(cache.kept_files, 'file')} kept by --protect"
    else:
        state = f"mounted at {cache.mountpoint or '?'}" if cache.mounted else "not mounted"
        state += f", {output.count(cache.pins, 'pin')}" if cache.pins else ""
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(cache.last_used))
    size = units.show_size(cache.used_bytes)
    folders = ", ".join(cache.disks) or cache.folder
    return [cache.source or "?", size, when, cache.error or state, folders]
