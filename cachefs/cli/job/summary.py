"""What the cache did for a job, in figures. verdict.py puts them into words.

Every open is counted, with its file's size, and so is every byte from the source. Reads are not:
the kernel serves many unseen, from its pages, by passthrough, or from a file that the library has
handed out. So the figures that end in `_at_least` are bounds, and those in `_about` take a job to
read the files that it opens, if its `read` calls got that much.
"""

import collections
import contextlib
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cachefs.background import wait_briefly
from cachefs.cli import places
from cachefs.cli.job import verdict
from cachefs.cli.job.strays import Strays
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import EXHAUSTED, PROCESS_UNSEEN, UserError, tolerate
from cachefs.model import CHUNK, relative_to
from cachefs.system.mounts import MountInfo

lines = verdict.lines

_COUNTERS = (
    *("hit_bytes", "miss_bytes", "source_bytes", "written_bytes", "source_seconds"),
    *("cached_opens", "cached_open_bytes", "cold_opens", "cold_open_bytes", "passthrough_opens"),
    *("preload_opens", "preload_open_bytes", "preload_check_seconds", "preload_read_bytes"),
    *("direct_opens", "direct_open_bytes", "links_past_cache"),
    *("evictions", "roomless_reads", "peer_bytes", "served_bytes"),
)
_TALLIES = "errors", "direct_reasons"
_LEDGER_BYTES_A_FILE = 800  # with its journal, and the file's name in its shard
_SPARE_SHARE, _SPARE_BYTES = 0.03, 2 * CHUNK
_RESOLVING_SECONDS = 2.0
# A link to the machine's own programs, as a virtual environment has, leads to no data.
_SYSTEM_FOLDERS = "/usr/", "/bin/", "/sbin/", "/lib", "/etc/", "/dev/", "/proc/", "/sys/", "/run/"
# A shell holds its script open, and that may lie in a home folder on the NAS.
_STRAY_FILES, _STRAY_BYTES = 3, 4 * CHUNK
_MOST_PATHS = 10


class Watched(NamedTuple):
    mount: MountInfo
    is_shared: bool  # it was there before this job


def _ask(mount: MountInfo, op: str, otherwise: Any, **options: object) -> Any:
    """No figure is worth failing a job for."""
    with contextlib.suppress(UserError), tolerate(EXHAUSTED):
        return client.ask(mount, op, **options)
    return otherwise


def _status(mount: MountInfo) -> Message:
    status: Message = _ask(mount, "status", {})
    if status and mount.owner == os.getuid():
        status["visits"] = _ask(mount, "visit", 0, pid=os.getpid())
    return status


def _bytes_of_read_calls() -> int | None:
    """Ours, and those of every descendant that has been waited for."""
    with tolerate(PROCESS_UNSEEN):
        return int(Path("/proc/self/io").read_text().split()[1])
    return None


class Meter:
    """Owns the counters of a job's mounts as they stood at its start."""

    def __init__(self, watched: Sequence[Watched], sources: Sequence[str]) -> None:
        self._watched = watched
        self._sources = list(dict.fromkeys(bytes(places.resolved(each)) for each in sources))
        self._before = [_status(mount) for mount, _ in watched]
        self._strays = Strays(self._sources)
        self._strays.start()
        self._read_before = _bytes_of_read_calls()
        self._started, self._started_at = time.monotonic(), time.time()

    def report(self, code: int) -> Message:
        seconds, read = time.monotonic() - self._started, _bytes_of_read_calls()
        strays, ends = self._strays.end(), [_status(mount) for mount, _ in self._watched]
        total = self._differences(ends)
        calls = read and self._read_before and read - self._read_before
        total["read_call_bytes"] = calls and max(0, calls - total["preload_read_bytes"])
        pairs = list(zip(self._watched, self._before, ends, strict=True))
        answered = {mount: end for (mount, _), _, end in pairs if end}
        report = {
            "exit_status": code if code >= 0 else 128 - code,
            "seconds": round(seconds, 3),
            "sources": self._names(),
            **_traffic(total),
            "peers": [peer for end in answered.values() for peer in end["peers"]],
            "waited_seconds_at_most": round(min(seconds, total["source_seconds"]), 3),
            "check_seconds": round(_check_seconds(total, seconds, ends), 3),
            "errors": dict(total["errors"]),
            "cached_bytes": sum(end["cached_bytes"] for end in answered.values()),
            "room": self._room(total, answered),
            "uncached": self._uncached(total, answered, strays),
            "unmatched_globs": [g for m in answered for g in _ask(m, "globs", [], search=True)],
            "disk_problems": [p for end in answered.values() for p in end.get("disk_problems", ())],
            "includes_other_jobs": any(
                was_shared or end.get("visits", 0) > before.get("visits", 0) + 1
                for (_, was_shared), before, end in pairs
            ),
            "is_complete": all(one and end and one["pid"] == end["pid"] for _, one, end in pairs),
        }
        return report | {"advice": verdict.on_room(report), "headline": lines(report)[0]}

    def _names(self) -> list[str]:
        """A mount may be that of a folder above those which the job has named."""
        names = list[str]()
        for mount, _ in self._watched:
            inside = [top for top in self._sources if relative_to(top, mount.source) is not None]
            names += map(os.fsdecode, inside or [mount.source])
        return names

    def _differences(self, ends: Sequence[Message]) -> Message:
        total: Message = dict.fromkeys(_COUNTERS, 0)
        total |= {name: collections.Counter() for name in _TALLIES}
        for before, after in zip(self._before, ends, strict=True):
            # A daemon that is killed loses its last counts, so a total can fall.
            for name in _COUNTERS:
                total[name] += max(0, after.get(name, 0) - before.get(name, 0))
            for name in _TALLIES:
                new, old = (collections.Counter[str](each.get(name)) for each in (after, before))
                total[name] += new - old
        return total

    def _room(self, total: Message, ends: dict[MountInfo, Message]) -> Message | None:
        """None unless some of the job's data is not cached for lack of room."""
        problem = next(filter(None, (end["cache_problem"] for end in ends.values())), None)
        if not (total["roomless_reads"] or total["evictions"] or problem):
            return None
        needs = [found for m in ends if (found := _ask(m, "needs", None, since=self._started_at))]
        whole, held, pinned, files = (
            sum(each[key] for each in needs)
            for key in ("whole_bytes", "held_bytes", "pinned_bytes", "files")
        )
        # Of a file that it reads only in part, a job needs no more than that part.
        fetched = total["source_bytes"] + total["peer_bytes"] + total["direct_open_bytes"]
        is_short = total["roomless_reads"] or fetched > held
        missing = min(whole - held, fetched + files * 4096) if is_short else 0
        if missing <= 0 and not (problem and fetched > held):
            return None
        needed = (held + missing + pinned) * (1 + _SPARE_SHARE) + files * _LEDGER_BYTES_A_FILE
        return {
            "needed_bytes": math.ceil(needed) + _SPARE_BYTES,
            "data_bytes": held + missing,
            "missing_bytes": missing,
            "pinned_bytes": pinned,
            # The sources of one job share one limit.
            "capacity_bytes": max((each["capacity_bytes"] for each in needs), default=0),
            "limit_bytes": sum(each["limit_bytes"] for each in needs),
            "problem": problem,
        }

    def _uncached(
        self, total: Message, ends: dict[MountInfo, Message], strays: dict[bytes, int]
    ) -> list[Message]:
        def named(key: str) -> list[str]:
            paths = (
                os.path.join(os.fsdecode(m.source), p) for m in ends for p in ends[m].get(key, ())
            )
            return list(filter(self._is_in_a_source, paths))

        found = [
            {"path": link, "reason": "symlink", "target": target}
            for link, target in _targets(named("outside_paths")).items()
            if not (self._is_in_a_source(target) or target.startswith(_SYSTEM_FOLDERS))
        ]
        targets = [os.fsencode(each["target"]) for each in found]
        if total["direct_opens"] > total["direct_reasons"]["cold"]:
            found += [{"path": path, "reason": "direct"} for path in named("direct_paths")]
        for reason, is_inside in (("static", True), ("outside", False)):
            paths = [p for p in strays if self._is_in_a_source(os.fsdecode(p)) == is_inside]
            paths = [p for p in paths if is_inside or not _is_beside_one_of(p, targets)]
            if len(paths) >= _STRAY_FILES or sum(map(strays.__getitem__, paths)) >= _STRAY_BYTES:
                paths.sort(key=lambda path: -strays[path])
                found += [{"path": os.fsdecode(p), "reason": reason} for p in paths[:_MOST_PATHS]]
        return found

    def _is_in_a_source(self, path: str) -> bool:
        return any(relative_to(os.fsencode(path), top) is not None for top in self._sources)


def _traffic(total: Message) -> Message:
    seen, fetched = total["hit_bytes"] + total["miss_bytes"], total["source_bytes"]
    kinds = "cached", "cold", "direct"
    opened = sum(total[f"{kind}_open_bytes"] for kind in kinds)
    # Not the hits: some of those read what was fetched ahead for this very job.
    saved = max(0, seen - fetched)
    is_read_whole = 0 < opened <= (total["read_call_bytes"] or 0)
    read = max(seen, opened) if is_read_whole else None
    # What the job has read directly is fetched behind it. The NAS sends that again, unless its
    # client has kept the pages.
    missed = max(fetched, total["direct_open_bytes"] + min(fetched, total["miss_bytes"]))
    sent = fetched + total["direct_open_bytes"]
    unseen = total["cached_open_bytes" if total["passthrough_opens"] else "preload_open_bytes"]
    read_at_most = min(opened, seen + unseen + total["direct_open_bytes"]) + total["served_bytes"]
    same = (
        *(
            "cached_opens",
            "cached_open_bytes",
            "preload_opens",
            "direct_opens",
            "direct_open_bytes",
        ),
        *("read_call_bytes", "source_bytes", "written_bytes", "peer_bytes", "served_bytes"),
    )
    return {
        "opens": sum(total[f"{kind}_opens"] for kind in kinds),
        "open_bytes": opened,
        "read_bytes_about": read,
        "cache_share_about": read and max(0, 1 - missed / read),
        "saved_bytes_about": read and max(0, read - sent),
        "nas_bytes_at_most": sent,
        "read_bytes_at_least": seen,
        "cache_share_at_least": saved / seen if seen else None,
        "saved_bytes_at_least": saved,
        "unread_bytes_at_least": max(0, fetched - max(seen, read_at_most)),
        "links_past_cache": total["links_past_cache"],
        "direct_reasons": dict(total["direct_reasons"]),
        **{name: total[name] for name in same},
    }


def _check_seconds(total: Message, seconds: float, ends: Sequence[Message]) -> float:
    """The daemon's time on the NAS went into checks only if it moved next to no data.

    And the job has waited for those only if it opened its files on the mount. What is left
    under --immutable is the first look at each file, which no flag saves.
    """
    moved = total["source_bytes"] + total["written_bytes"]
    is_on_mount = total["cached_opens"] > 2 * total["preload_opens"]
    has_flag = any("--immutable" in end.get("settings", ()) for end in ends)
    is_warm = is_on_mount and not has_flag and 100 * moved <= total["cached_open_bytes"]
    return float(
        total["preload_check_seconds"] + bool(is_warm) * min(seconds, total["source_seconds"])
    )


def _is_beside_one_of(path: bytes, others: Sequence[bytes]) -> bool:
    """Then the advice on that one covers it."""
    return any(relative_to(path, os.path.dirname(other)) is not None for other in others)


def _targets(links: Sequence[str]) -> dict[str, str]:
    """Where they lead, as far as a NAS that may hang tells in time."""
    found: dict[str, str] = {}

    def resolve() -> None:
        for link in links:
            if os.path.exists(target := os.path.realpath(link)):
                found[link] = target

    if links:
        with contextlib.suppress(RuntimeError):  # the job's exit status matters more
            wait_briefly(_RESOLVING_SECONDS, resolve)
    return found.copy()
