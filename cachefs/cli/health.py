"""Whether a mount is fit for jobs: what `status --check` and `doctor` ask."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cachefs.cli.job import points
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.system.mounts import MountInfo

_ANSWER_SECONDS = 10.0


class Verdict(NamedTuple):
    mountpoint: str
    cause: str | None = None
    fix: str | None = None


def _judge(report: Message) -> tuple[str | None, str | None]:
    if problem := report["source_problem"]:
        return f"the source is down: {problem}", "check the server, and the network to it"
    if report["cache_is_failing"]:
        return f"nothing can be cached: {report['cache_problem']}", "free or mend the cache disk"
    if problem := report["job_problem"]:
        return problem, "see the mount's log, which `cachefs status MOUNTPOINT` names"
    return None, None


def _examine(mount: MountInfo) -> Verdict:
    where = os.fsdecode(mount.path)
    try:
        report = client.call(mount, "status", timeout=_ANSWER_SECONDS, probe=True)
    except UserError as error:
        cause = str(error).replace(f" of {where}", "").partition(";")[0]
        return Verdict(where, cause, "mount it again")
    return Verdict(where, *_judge(report))


def in_service(mounts: Sequence[MountInfo]) -> list[MountInfo]:
    """A job that met its time limit must not have its node drained."""
    return [mount for mount in mounts if not points.is_left_over(mount)]


def examine(mounts: Sequence[MountInfo]) -> list[Verdict]:
    """All at once, since each may take seconds to show that it hangs."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(_examine, mounts))
