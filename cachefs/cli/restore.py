"""cachefs restore."""

import time

import click

from cachefs.cli import output
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.units import show_size


@click.command()
@click.argument("path", type=output.PATH, required=False)
@click.option("--list", "list_only", is_flag=True, help="Show what is kept.")
@click.option("--id", "kept_id", metavar="ID", help="This version, not the newest.")
@output.json_option
def restore(path: str | None, list_only: bool, kept_id: str | None, as_json: bool) -> None:
    """Bring back a file that --protect kept, or all under a folder.

    A file that was overwritten in place gets its old version back, and the present one is kept.
    No other file is replaced.

    \b
    Examples:
      cachefs restore --list /mnt/exp
      cachefs restore /mnt/exp/run1/best.ckpt
    """
    from cachefs.cli.finder import Finder

    finder = click.get_current_context().with_resource(Finder())
    if list_only:
        everywhere = [(mount, mount.root[1:]) for mount in client.Locator().mounts]
        places = [finder.locate(path)] if path else everywhere
        found = [
            kept | {"path": client.shown(mount, kept["path"])}
            for mount, inner in places
            for kept in client.call(mount, "kept", [inner])
        ]
        return output.print_json(found) if as_json else _show(found)
    if not path:
        raise click.UsageError("give a PATH or --list")
    mount, inner = finder.locate(path)
    reply = client.call(mount, "restore", [inner], id=kept_id)
    report = {key: [client.shown(mount, path) for path in paths] for key, paths in reply.items()}
    if as_json:
        return output.print_json(report)
    for restored in report["restored"]:
        output.say(f"Restored {restored}")
    for skipped in report["skipped"]:
        output.say(f"Skipped {skipped}, which exists")


def _show(found: list[Message]) -> None:
    if not found:
        return output.say("Nothing is kept.")
    output.print_table(
        ["When", "Why", ">Size", "Path", "ID"],
        (
            (
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(kept["kept_at"])),
                kept["reason"],
                show_size(kept["size"]),
                kept["path"],
                kept["id"],
            )
            for kept in found
        ),
    )
