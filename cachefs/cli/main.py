"""The command line."""

import os
import sys

import click

from cachefs import version
from cachefs.background import HOW_TO_GET_THREADS, is_out_of_threads
from cachefs.cli import (
    caches,
    caching,
    doctor,
    ls,
    mount,
    mount_options,
    output,
    restart,
    restore,
    run,
    status,
    top,
    unmount,
)
from cachefs.errors import UserError, explain


@click.group(
    commands=[
        *(run.run, mount.mount, unmount.unmount, restart.restart),
        *(status.status, ls.ls, top.top),
        *(caching.warm, caching.pin, caching.unpin, caching.flush, caching.verify),
        *(restore.restore, caches.caches, doctor.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(version.VERSION, message="%(prog)s %(version)s")
def app() -> None:
    """Mirror a NAS folder at a mount point, and cache it on a local SSD.

    \b
    Examples:
      cachefs run /nas/imagenet -- python train.py
      cachefs mount /nas/imagenet /mnt/imagenet
      cachefs warm /mnt/imagenet/train
      cachefs status
      cachefs unmount /mnt/imagenet
    """


def _run(arguments: list[str]) -> None:
    try:
        if arguments[:1] in (["mount"], ["run"]):
            arguments = mount_options.expand(arguments)
        app(arguments, prog_name="cachefs")
    except (UserError, OSError) as error:
        output.complain(explain(error))
        sys.exit(1)
    except RuntimeError as error:
        if not is_out_of_threads(error):
            raise
        output.complain(f"no more threads can be started; {HOW_TO_GET_THREADS}")
        sys.exit(1)


def main() -> None:
    arguments = sys.argv[1:]
    # mount.fuse3 runs `cachefs SOURCE MOUNTPOINT -o OPTIONS`.
    is_helper_call = (
        arguments[2:3] == ["-o"] and os.path.isabs(arguments[1]) and os.sep in arguments[0]
    )
    if is_helper_call:
        return mount_helper()
    _run(arguments)


def mount_helper() -> None:
    """What `mount -t fuse.cachefs` runs: SOURCE MOUNTPOINT [-sfnv] [-o OPTIONS] [-t TYPE]."""
    arguments = [argument for argument in sys.argv[1:] if argument not in ("-s", "-n", "-v")]
    if "-t" in arguments[2:-1]:
        at = arguments.index("-t", 2)
        del arguments[at : at + 2]
    if "-f" not in arguments:
        withheld = mount_options.withheld_flags(arguments[1]) if arguments[1:] else []
        _run(["mount", *arguments, *withheld])
