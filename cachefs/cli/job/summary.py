"""What the cache did for a job.

The kernel serves some reads unseen, from its pages or by passthrough. All of those come from this
machine, so the bytes read, the cache's share and the saving are lower bounds.
"""

import collections
import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cachefs.cli import output, peer_report
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import EXHAUSTED, PROCESS_UNSEEN, UserError, tolerate
from cachefs.system.mounts import MountInfo
from cachefs.units import show_size

_COUNTERS = (
    *("hit_bytes", "miss_bytes", "source_bytes", "written_bytes", "source_seconds"),
    *("cached_opens", "cached_open_bytes", "evictions", "roomless_reads"),
    *("peer_bytes", "served_bytes"),
)


class Watched(NamedTuple):
    mount: MountInfo
    is_shared: bool  # it was there before this job


def _ask(mount: MountInfo) -> Message:
    """Empty if the daemon does not answer: no figure is worth failing a job for."""
    with contextlib.suppress(UserError), tolerate(EXHAUSTED):
        status: Message = client.ask(mount, "status")
        if mount.owner == os.getuid():
            status["visits"] = client.ask(mount, "visit", pid=os.getpid())
        return status
    return {}


def _bytes_of_read_calls() -> int | None:
    """Ours, and those of every descendant that has been waited for."""
    with tolerate(PROCESS_UNSEEN):
        return int(Path("/proc/self/io").read_text().split()[1])
    return None


class Meter:
    """Owns the counters of a job's mounts as they stood at its start."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self._watched = watched
        self._before = [_ask(mount) for mount, _ in watched]
        self._read_before, self._started = _bytes_of_read_calls(), time.monotonic()

    def report(self, code: int) -> Message:
        seconds, read = time.monotonic() - self._started, _bytes_of_read_calls()
        total: Message = dict.fromkeys(_COUNTERS, 0)
        errors: collections.Counter[str] = collections.Counter()
        is_shared, is_whole, ends = False, True, []
        for (mount, was_shared), before in zip(self._watched, self._before, strict=True):
            after = _ask(mount)
            is_whole &= bool(before and after) and after["pid"] == before["pid"]
            is_shared |= was_shared or after.get("visits", 0) > before.get("visits", 0) + 1
            # A daemon that is killed loses its last counts, so a total can fall.
            for name in _COUNTERS:
                total[name] += max(0, after.get(name, 0) - before.get(name, 0))
            errors += collections.Counter(after.get("errors")) - collections.Counter(
                before.get("errors")
            )
            ends += [after] * bool(after)
        seen = total["hit_bytes"] + total["miss_bytes"]
        # Not the hits: some of those read what was fetched ahead for this very job.
        saved = max(0, seen - total["source_bytes"])
        return {
            "exit_status": code if code >= 0 else 128 - code,
            "seconds": round(seconds, 3),
            "sources": [os.fsdecode(mount.source) for mount, _ in self._watched],
            "read_bytes_at_least": seen,
            "cache_share_at_least": saved / seen if seen else None,
            "saved_bytes_at_least": saved,
            "cached_opens": total["cached_opens"],
            "cached_open_bytes": total["cached_open_bytes"],
            "read_call_bytes": read and self._read_before and read - self._read_before,
            "source_bytes": total["source_bytes"],
            "written_bytes": total["written_bytes"],
            "peer_bytes": total["peer_bytes"],
            "served_bytes": total["served_bytes"],
            "peers": [peer for status in ends for peer in status["peers"]],
            "waited_seconds_at_most": round(min(seconds, total["source_seconds"]), 3),
            "errors": dict(errors),
            "advice": _advice(total, ends),
            "includes_other_jobs": is_shared,
            "is_complete": is_whole,
        }


def _advice(total: Message, ends: Sequence[Message]) -> str | None:
    """Evictions alone prove nothing: they may have made way for this job once and for all."""
    held = sum(status["cached_bytes"] for status in ends)
    if not total["roomless_reads"] and not (total["evictions"] and total["source_bytes"] > held):
        return None
    if problem := next(filter(None, (status["cache_problem"] for status in ends)), None):
        return f"Not all data could be cached, because {problem}. Try another --cache-dir."
    limit = show_size(max(status["capacity_bytes"] for status in ends))
    return (
        f"The cache, of up to {limit}, was too small for this job. Raise --cache-size, or give a "
        "--cache-dir on a larger disk."
    )


def lines(report: Message) -> list[str]:
    size = {key: show_size(value or 0) for key, value in report.items() if "_bytes" in key}
    share = int(100 * (report["cache_share_at_least"] or 0))
    errors = ", ".join(f"{number:,} {name}" for name, number in report["errors"].items())
    told = [
        f"read at least {size['read_bytes_at_least']}, {share}% or more of it from the cache; "
        f"saved at least {size['saved_bytes_at_least']} of NAS traffic",
        report["cached_opens"]
        and f"{output.count(report['cached_opens'], 'open')} found the whole file cached "
        f"({size['cached_open_bytes']}, summed over the opens); "
        "reads that the kernel serves are not counted",
        f"fetched {size['source_bytes']}, wrote {size['written_bytes']}, "
        f"waited for the NAS at most {report['waited_seconds_at_most']:.1f} s "
        f"of {report['seconds']:.1f} s",
        f"errors: {errors or 'none'}",
        report["peers"]
        and f"peers: received {size['peer_bytes']}, sent {size['served_bytes']}, "
        f"{peer_report.count_up(report)} at the end",
        report["includes_other_jobs"] and "these figures include other users of the same mount",
        not report["is_complete"] and "the daemon ended meanwhile, and its last counts are missing",
        report["advice"],
    ]
    return [line for line in told if line]
