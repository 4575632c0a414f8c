"""cachefs status."""

import os
import pwd
import shlex
import sys
import time

import click

from cachefs.cli import output, peer_report
from cachefs.cli.mount import describe_read_path
from cachefs.control import client
from cachefs.control.protocol import Message
from cachefs.errors import UserError
from cachefs.system.mounts import MountInfo
from cachefs.units import show_size

_LOCKS = {"source": "reach the source", "local": "hold on this machine only"}


def fetch_status(mount: MountInfo) -> Message:
    report: Message = client.ask(mount, "status")
    report["mountpoint"] = os.fsdecode(mount.path)
    if "pins" in report:
        report["pins"] = [client.shown(mount, pin) for pin in report["pins"]]
    return report


def problems(report: Message) -> list[tuple[str, str]]:
    names = {"source_problem": "Source problem", "cache_problem": "Cache problem"}
    names["job_problem"] = "Problem for jobs"
    disks = [("Disk problem", problem) for problem in report.get("disk_problems", ())]
    return [(label, report[key]) for key, label in names.items() if report[key]] + disks


@click.command()
@click.argument("mountpoint", metavar="[PATH]", type=output.PATH, required=False)
@click.option("--check", is_flag=True, help="Exit 1, with the cause, if a mount is unfit for jobs.")
@click.option("--by-user", is_flag=True, help="Show who uses the room, and who holds files open.")
@output.json_option
def status(mountpoint: str | None, check: bool, by_user: bool, as_json: bool) -> None:
    """Show a mount's space, traffic and health, or list all mounts.

    PATH is a mount point or a source. Between jobs it shows what the source's cache holds.

    \b
    Examples:
      cachefs status
      cachefs status /mnt/imagenet --json
      cachefs status /mnt/imagenet --check
    """
    locator = client.Locator()
    if check and by_user:
        raise click.UsageError("give --check or --by-user, not both")
    if check or by_user:
        mounts = [locator.locate(mountpoint, True)[0]] if mountpoint else locator.mounts
        return _check(mounts, bool(mountpoint), as_json) if check else _by_user(mounts, as_json)
    if mountpoint:
        report = _of_path(locator, mountpoint)
        rows = _details(report) if report["mountpoint"] else _of_idle_cache(report)
        return output.print_json(report) if as_json else output.print_table(["", ""], rows)
    reports = [_status_or_error(mount) for mount in locator.mounts]
    if as_json:
        output.print_json(reports)
    elif reports:
        headings = ["Mount point", "Source", ">Cached", ">Limit", ">Open", "Read path", "State"]
        output.print_table(headings, map(_summary, reports))
    else:
        output.say("No cachefs mounts. `cachefs caches` lists the caches that wait for a job.")


def _of_path(locator: client.Locator, path: str) -> Message:
    try:
        mount = locator.locate(path, or_source=True)[0]
    except client.NotMounted:
        from cachefs.cli import finder, inventory

        return inventory.idle_status(finder.idle_cache(path) or finder.refuse(path))
    report = fetch_status(mount)
    if {"--bypass", "--immutable", "--protect"} & report.get("settings", {}).keys():
        report["unmatched_globs"] = client.ask(mount, "globs")
    return report


def _settings(report: Message) -> list[tuple[str, object]]:
    words = []
    for flag, value in report.get("settings", {}).items():
        for each in value if isinstance(value, list) and flag != "--peers" else [value]:
            text = ",".join(each) if isinstance(each, list) else str(each)
            words.append(flag if each is True else f"{flag} {shlex.quote(text)}")
    unmatched = (
        f"{each['flag']} {shlex.quote(each['glob'])}" for each in report.get("unmatched_globs", ())
    )
    return [("Settings", " ".join(words) or None), *(("No match yet", text) for text in unmatched)]


def _of_idle_cache(report: Message) -> list[tuple[str, object]]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["last_used"]))
    return [
        ("Source", f"{report['source']} (not mounted since {when})"),
        *(("Cache folder", each) for each in report["cache_dirs"]),
        *_settings(report),
        *_room(report),
        *(("Disk problem", problem) for problem in report["disk_problems"]),
    ]


def _room(report: Message) -> list[tuple[str, object]]:
    cached, capacity = show_size(report["cached_bytes"]), show_size(report["capacity_bytes"])
    return [
        ("Cached", f"{cached} of {capacity}, {output.count(report['cached_files'], 'file')}"),
        ("Pinned", show_size(report["pinned_bytes"])),
        *(("Pin", pin) for pin in report.get("pins", [])[:20]),
    ]


def _opens(report: Message, kind: str) -> str | None:
    size = show_size(report.get(f"{kind}_open_bytes", 0))
    count = report.get(f"{kind}_opens")
    return f"{output.count(count, 'open')}, of files that hold {size} in all" if count else None


def _check(mounts: list[MountInfo], is_named: bool, as_json: bool) -> None:
    from cachefs.cli import health

    verdicts = health.examine(mounts if is_named else health.in_service(mounts))
    unfit = [verdict for verdict in verdicts if verdict.cause]
    if as_json:
        output.print_json([verdict._asdict() | {"ok": not verdict.cause} for verdict in verdicts])
    elif unfit:
        output.say("; ".join(f"{verdict.mountpoint}: {verdict.cause}" for verdict in unfit))
    else:
        output.say(f"ok: {output.count(len(verdicts), 'mount')}")
    sys.exit(bool(unfit))


def _by_user(mounts: list[MountInfo], as_json: bool) -> None:
    lines = []
    for mount in mounts:
        try:
            found = client.ask(mount, "users")
        except UserError as error:
            if len(mounts) == 1:
                raise
            output.complain(f"{os.fsdecode(mount.path)}: {error}")
            continue
        for line in found:
            names = {"mountpoint": os.fsdecode(mount.path), "user": _user_name(line["uid"])}
            paths = [client.shown(mount, path) for path in line["open_files"]]
            lines.append(names | line | {"open_files": paths})
    if as_json:
        return output.print_json(lines)
    headings = ["Mount point", "User", ">Room", ">Files", ">Handles", "Open"]
    output.print_table(headings, map(_user_row, lines))


def _user_name(uid: int | None) -> str:
    try:
        return "unknown" if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _user_row(line: Message) -> list[object]:
    paths = line["open_files"]
    more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    figures = show_size(line["used_bytes"]), f"{line['cached_files']:,}", line["open_handles"]
    return [line["mountpoint"], line["user"], *figures, "".join(paths[:1]) + more]


def _status_or_error(mount: MountInfo) -> Message:
    try:
        return fetch_status(mount)
    except client.NoDaemon as error:
        return {
            "source": os.fsdecode(mount.source),
            "mountpoint": os.fsdecode(mount.path),
            "error": str(error),
        }


def _summary(report: Message) -> list[object]:
    if "error" in report:
        return [report["mountpoint"], report["source"], "", "", "", "", "dead"]
    return [
        report["mountpoint"],
        report["source"],
        show_size(report["cached_bytes"]),
        show_size(report["capacity_bytes"]),
        report["open_handles"],
        report["read_path"],
        "; ".join(f"{label.lower()}: {text}" for label, text in problems(report)) or "ok",
    ]


def _details(report: Message) -> list[tuple[str, object]]:
    sizes = {key: show_size(value) for key, value in report.items() if key.endswith("_bytes")}
    modes = [mode.replace("_", "-") for mode in ("read_only", "shared") if report[mode]]
    rows = [
        ("Mount point", report["mountpoint"] + (f" ({', '.join(modes)})" if modes else "")),
        ("Source", report["source"]),
        *(("Cache folder", each) for each in report.get("cache_dirs") or [report.get("cache_dir")]),
        ("Log", report.get("log_file")),
        *_settings(report),
        ("Read path", describe_read_path(report)),
        ("Locks", _LOCKS[report["locks"]]),
        (
            "Symlinks",
            f"{links:,} read so far lead past the cache, to the source; see --rewrite-symlinks"
            if (links := report.get("links_past_cache"))
            else None,
        ),
        *_room(report),
        ("Open handles", report["open_handles"]),
        ("Found cached", _opens(report, "cached")),
        ("By the library", _opens(report, "preload")),
        ("Found cold", _opens(report, "cold")),
        ("Past the cache", _opens(report, "direct")),
        *(("Leads outside", path) for path in report.get("outside_paths", ())[:3]),
        (
            "Hits",
            f"at least {report['hits']:,} ({sizes['hit_bytes']}); "
            "the kernel serves repeated reads uncounted",
        ),
        ("Misses", f"{report['misses']:,} ({sizes['miss_bytes']})"),
        (
            "Passed through",
            f"{output.count(report['passthrough_opens'], 'open')}; "
            "the kernel serves their reads, which are not counted",
        ),
        ("From the source", sizes["source_bytes"]),
        ("To the source", sizes["written_bytes"]),
        *peer_report.rows(report, report),
        ("Evictions", f"{report['evictions']:,}"),
        *problems(report),
    ]
    return [(label, value) for label, value in rows if value is not None]
