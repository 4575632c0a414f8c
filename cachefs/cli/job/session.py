"""One job from start to end: take the mounts, run the command, report, and let go."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, TextIO

from cachefs.cli import mount_point, output
from cachefs.cli.job import command, layout, lease, library, namespace, summary
from cachefs.errors import SOURCE_FAULTS, UserError, cause, explain, tolerate

_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Job(NamedTuple):
    sources: Sequence[str]
    words: Sequence[str]
    at: str | None
    summary_file: str | None
    quiet: bool
    wants_namespace: bool
    preloads: bool
    flags: dict[str, Any]
    typed: Sequence[str]  # the flags that are not at their defaults


def run(job: Job) -> NoReturn:
    ignored = [n for n in (signal.SIGINT, signal.SIGCHLD) if signal.getsignal(n) == signal.SIG_IGN]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _fill_closed_streams()
    try:
        with contextlib.ExitStack() as stack:
            ending = _run(job, ignored, stack)
    except KeyboardInterrupt:
        ending = command.Ending(-signal.SIGINT, False)
    except (UserError, OSError) as error:
        _tell(explain(error))
        ending = command.Ending(command.FAILED, False)
    command.end_as(ending)


def _run(job: Job, ignored: list[signal.Signals], stack: contextlib.ExitStack) -> command.Ending:
    plan = layout.plan(job.sources, job.at, job.flags, _tell, job.wants_namespace)
    lease.clear_leftovers(plan.points)
    watched = [summary.Watched(mount, True) for mount in plan.existing]
    views = []
    for config in plan.configs:
        held = lease.Lease(config, job.typed, plan.points, _tell)
        stack.callback(held.release)
        watched.append(summary.Watched(held.mount, held.has_joined))
        for top, inside in plan.views.items():
            if job.preloads and inside.is_relative_to(config.mountpoint):
                is_on_mount = top == inside or top in plan.covers
                views.append(library.View(top, is_on_mount, held.mount, config))
    for mount, was_there in watched:
        if was_there:
            mount_point.begin_job(mount, _tell)
    # Now, so that a bad path fails before the job and not after it.
    file = None if job.summary_file is None else stack.enter_context(_create(job.summary_file))
    variables = plan.variables | library.variables(views, plan.points.folder, _tell)
    enter = namespace.prepare(plan.covers, plan.points, stack)
    meter, started = summary.Meter(watched, job.sources), time.monotonic()
    ending = command.run(job.words, variables, enter, ignored)
    for mount in {view.mount for view in views if not view.is_on_mount}:
        library.settle(mount, time.monotonic() - started)
    report = meter.report(ending.code)
    if ending.has_started and not job.quiet:
        for line in summary.lines(report):
            _tell(line)
    if file:
        try:
            with file:
                print(json.dumps(report, indent=2), file=file)
        except OSError as error:
            _tell(f"--summary {job.summary_file}: {cause(error)}")
    return ending


def _create(path: str) -> TextIO:
    try:
        if path in _STREAMS:  # to open it anew would empty the job's log
            return open(os.dup(_STREAMS[path]), "w")
        return open(os.path.expanduser(path), "w")
    except OSError as error:
        raise UserError(f"--summary {path}: {cause(error)}") from None


def _fill_closed_streams() -> None:
    """So that no descriptor of ours gets their numbers. They are closed again for the command."""
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(fd)


def _tell(text: str) -> None:
    """A terminal that has hung up must not change how the job ends."""
    with tolerate(SOURCE_FAULTS):  # stderr may be a terminal, a pipe, or a file on the NAS
        if sys.stderr:
            output.complain(text)
