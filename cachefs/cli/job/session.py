"""One job from start to end: take the mounts, run the command, report, and let go."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO

from cachefs.cli import mount_point, output
from cachefs.cli.job import command, layout, lease, summary
from cachefs.errors import SOURCE_FAULTS, UserError, cause, explain, tolerate
from cachefs.system import namespaces

_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Job(NamedTuple):
    sources: Sequence[str]
    words: Sequence[str]
    at: str | None
    summary_file: str | None
    quiet: bool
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
    plan = layout.plan(job.sources, job.at, job.flags, _tell)
    lease.clear_leftovers(plan.points)
    watched = [summary.Watched(mount, True) for mount in plan.existing]
    for config in plan.configs:
        held = lease.Lease(config, job.typed, plan.points, _tell)
        stack.callback(held.release)
        watched.append(summary.Watched(held.mount, held.has_joined))
    for mount, was_there in watched:
        if was_there:
            mount_point.begin_job(mount, _tell)
    # Now, so that a bad path fails before the job and not after it.
    file = None if job.summary_file is None else stack.enter_context(_create(job.summary_file))
    meter = summary.Meter(watched, job.sources)
    ending = command.run(job.words, plan.variables, lambda: _enter(plan.covers), ignored)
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


def _enter(covers: dict[Path, Path]) -> None:
    if covers:
        namespaces.cover(covers)
        # The working directory would stay beneath the mount.
        with contextlib.suppress(FileNotFoundError):
            if any(map(Path.cwd().is_relative_to, covers)):
                os.chdir(Path.cwd())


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
