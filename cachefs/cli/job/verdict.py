"""The words of a job's summary. What the user should change, if anything, comes first."""

import os
from collections.abc import Iterator

from cachefs.cli import output, peer_report
from cachefs.control.protocol import Message
from cachefs.model import CHUNK
from cachefs.units import show_size, size_to_type

_NO_GAIN_SHARE = 0.02
_CHECKS_SHARE, _CHECKS_SECONDS = 0.25, 0.5
_UNREAD_BYTES = 4 * CHUNK
_UNEXPLAINED_BYTES = 64 * CHUNK  # Python reads about this much to import a large package
_DIRECT_REASONS = {
    "cold": "not cached yet",
    "written": "open for writing",
    "changing": "just changed",
    "other": "of a kind that is left alone",
}


def lines(report: Message) -> list[str]:
    advice = [*_on_uncached(report), on_room(report), _on_checks(report), _on_unread(report)]
    advice = [line for line in (*advice, *_on_globs(report)) if line]
    errors = ", ".join(f"{number:,} {name}" for name, number in report["errors"].items())
    told = [
        *advice[:1],
        _outcome(report, has_advice=bool(advice)),
        *advice[1:],
        *_traffic(report),
        errors and f"errors: {errors}",
        *(f"went without {problem}" for problem in report["disk_problems"]),
        report["includes_other_jobs"] and "these figures include other users of the same mount",
        not report["is_complete"] and "the daemon ended meanwhile, and its last counts are missing",
    ]
    return [line for line in told if line]


def on_room(report: Message) -> str | None:
    if not (room := report["room"]):
        return None
    size = {key: show_size(value) for key, value in room.items() if key.endswith("_bytes")}
    pins = f" beside {size['pinned_bytes']} of pins" * bool(room["pinned_bytes"])
    takes = f"the job's files take about {size['data_bytes']}{pins}"
    wanted = room["data_bytes"] + room["pinned_bytes"]
    if room["problem"]:
        return f"not all could be cached, because {room['problem']}: {takes}. Add a --cache-dir"
    if wanted > 0.97 * room["capacity_bytes"]:
        more = ", and a --cache-dir on a further disk if this one lacks the room"
        return (
            f"the cache is too small: {takes}, and it has {size['capacity_bytes']}. "
            f"Give --cache-size {size_to_type(room['needed_bytes'])}{more}"
        )
    if wanted > 0.97 * room["limit_bytes"]:
        return (
            f"{takes}, but other files and caches leave {size['limit_bytes']} on the cache disk. "
            "Free some (see `cachefs caches`), or add a --cache-dir"
        )
    if room["missing_bytes"] < room["data_bytes"] / 20:
        return None
    return (
        f"the cache is large enough, but about {size['missing_bytes']} of the job's files is not "
        "in it yet. Older data makes way as they are read again, or at once by `cachefs warm`"
    )


def _outcome(report: Message, has_advice: bool) -> str:
    sources, fetched = ", ".join(report["sources"]), report["source_bytes"]
    read, saved = report["read_bytes_about"], report["saved_bytes_about"]
    fine = "" if has_advice else "; nothing to change"
    later = "" if has_advice else f"; the next job starts with {show_size(report['cached_bytes'])}"
    if not report["opens"] and not report["read_bytes_at_least"]:
        if has_advice or fetched or report["written_bytes"]:
            return f"the job read no file of {sources} through the cache"
        return (
            f"the cache was not used: the job read no file of {sources} through it. Check its paths"
        )
    if not (fetched or report["direct_opens"] or report["peer_bytes"]):
        amount = f"about {show_size(read)}" if read else output.count(report["opens"], "open")
        if any(each["reason"] != "direct" for each in report["uncached"]):
            return f"the rest ({amount}) came from the cache"
        return f"all that the job read of {sources} came from the cache ({amount}){fine}"
    if read and (share := report["cache_share_about"]) > _NO_GAIN_SHARE:
        where = "the cache or its peers" if report["peers"] else "the cache"
        more = " or more" * bool(report["direct_opens"])
        saving = f", which saved the NAS {show_size(saved)}{more}" * bool(saved)
        return (
            f"about {min(share, 0.99):.0%} of the {show_size(read)} that the job read came from "
            f"{where}{saving}{fine}"
        )
    if (at_least := report["saved_bytes_at_least"]) > _NO_GAIN_SHARE * fetched and not read:
        return f"the cache saved the NAS at least {show_size(at_least)}{fine}"
    if read and not _unexplained(report, least=read // 2):
        return f"no saving yet: the {show_size(read)} that the job read came from the NAS{later}"
    return f"reads within open files are not counted, so the saving is not known{later}"


def _unexplained(report: Message, least: int) -> bool:
    return bool((report["read_call_bytes"] or 0) - report["open_bytes"] > max(least, CHUNK))


def _traffic(report: Message) -> Iterator[str]:
    size = {key: show_size(value or 0) for key, value in report.items() if "_bytes" in key}
    unread = f" (at least {size['unread_bytes_at_least']} of it never read)"
    yield (
        f"the cache fetched {size['source_bytes']}"
        f"{unread * (report['unread_bytes_at_least'] >= CHUNK)}, wrote {size['written_bytes']}, "
        f"and had the NAS busy for {report['waited_seconds_at_most']:.1f} s "
        f"of {report['seconds']:.1f} s"
    )
    if report["opens"]:
        told = f"{output.count(report['opens'], 'open')} of files that hold {size['open_bytes']}"
        if reasons := [
            f"{n:,} {_DIRECT_REASONS.get(why, why)}" for why, n in report["direct_reasons"].items()
        ]:
            told += f"; {report['direct_opens']:,} read past the cache ({', '.join(reasons)})"
        if direct := _paths(report, "direct"):
            told += f", such as {direct[0]}"
        if reasons:
            told += f", so the NAS sent up to {size['nas_bytes_at_most']} in all"
        yield told
    if _unexplained(report, least=max(report["open_bytes"], _UNEXPLAINED_BYTES)):
        yield f"its read calls got {size['read_call_bytes']}, rereads and other files included"
    if report["peers"]:
        yield (
            f"peers: received {size['peer_bytes']}, sent {size['served_bytes']}, "
            f"{peer_report.count_up(report)} at the end"
        )


def _paths(report: Message, reason: str, key: str = "path") -> list[str]:
    return [each[key] for each in report["uncached"] if each["reason"] == reason]


def _folder_of(paths: list[str]) -> str:
    """The one around them all, or around the first if they have little in common."""
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    return common if (common := os.path.commonpath(folders)).count("/") > 1 else folders[0]


def _on_uncached(report: Message) -> Iterator[str]:
    if links := _paths(report, "symlink"):
        folder = _folder_of(_paths(report, "symlink", "target"))
        yield (
            f"{links[0]} is not cached: a symlink leads out of the source. "
            f"Make {folder} a source too"
        )
    if static := _paths(report, "static"):
        yield (
            f"{static[0]} was read past the cache. For a static or Go program give --namespace, "
            "and with --at read $CACHEFS_MOUNTPOINT"
        )
    reasons = report["direct_reasons"]
    # A cold file that the library leaves on the NAS has one chunk at most.
    left = report["direct_open_bytes"] - reasons.get("cold", 0) * CHUNK
    is_much = left > max(_UNREAD_BYTES, report["open_bytes"] / 2)
    is_written = reasons.get("written", 0) > reasons.get("changing", 0) + reasons.get("other", 0)
    if is_much and is_written and (direct := _paths(report, "direct")):
        yield (
            f"{direct[0]} was read past the cache, since the job had it open for writing. "
            "If it only reads it, open it read-only or give --namespace"
        )
    if outside := _paths(report, "outside"):
        yield f"the job also read {outside[0]}, uncached. Make {_folder_of(outside)} a source too"
    if count := report["links_past_cache"]:
        yield f"{output.count(count, 'symlink')} led past the cache. Give --rewrite-symlinks"


def _on_checks(report: Message) -> str | None:
    if (seconds := report["check_seconds"]) < max(
        _CHECKS_SECONDS, _CHECKS_SHARE * report["seconds"]
    ):
        return None
    return (
        f"the job ran for {report['seconds']:.1f} s, and its processes spent {seconds:.1f} s "
        "asking the NAS whether cached files had changed. If they never do, give "
        f"--immutable '{report['sources'][0]}'"
    )


def _on_unread(report: Message) -> str | None:
    unread = report["unread_bytes_at_least"]
    if unread < max(_UNREAD_BYTES, report["source_bytes"] / 2) or not report["opens"]:
        return None
    if report["includes_other_jobs"] or report["source_bytes"] > report["open_bytes"]:
        return None  # it is not the filling of the job's own files
    return (
        f"{show_size(unread)} of the {show_size(report['source_bytes'])} fetched was never read. "
        "If later jobs read the same parts, give --no-fill"
    )


def _on_globs(report: Message) -> Iterator[str]:
    for each in report["unmatched_globs"]:
        where = "in the source" if each["is_certain"] else "that was used, or is near the top"
        yield f"{each['flag']} '{each['glob']}' matches nothing {where}"
