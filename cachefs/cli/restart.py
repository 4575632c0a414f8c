"""cachefs restart."""

import math
import time
from typing import Any

import click

from cachefs import units
from cachefs.cli import mount_flags, output, stored_config
from cachefs.cli.status import fetch_status
from cachefs.control import client

_PAUSE_SECONDS = 0.02


def _rate(text: str) -> float:
    return math.inf if text.strip().lower() == "inf" else units.parse_rate(text)


@click.command()
@click.argument("mountpoint", type=output.PATH)
@mount_flags.option("cache-size", "SIZE", "A new limit.", type=mount_flags.cache_size)
@mount_flags.option("ttl", "TIME", "A new TTL.", type=units.parse_seconds)
@mount_flags.option("bandwidth", "RATE", "A new limit on fetches; inf for none.", type=_rate)
@output.json_option
def restart(mountpoint: str, as_json: bool, **flags: Any) -> None:
    """Replace a mount's daemon with the code that is installed now. Jobs only pause.

    \b
    Examples:
      cachefs restart /mnt/imagenet
      cachefs restart /mnt/imagenet --cache-size 800G --ttl 1m
    """
    mount = client.Locator().mountpoint(mountpoint)
    before = fetch_status(mount)
    settings = {name: value for name, value in flags.items() if value is not None}
    if settings.get("bandwidth") == math.inf:
        settings["bandwidth"] = None
    old = client.call(mount, "restart", settings=stored_config.encode(settings))
    while (after := fetch_status(mount))["pid"] == old:
        time.sleep(_PAUSE_SECONDS)
    if as_json:
        return output.print_json(after)
    was = f" (was {before['version']})" * (before["version"] != after["version"])
    output.say(
        f"Restarted {after['mountpoint']}: cachefs {after['version']}{was}, PID {after['pid']}"
    )
