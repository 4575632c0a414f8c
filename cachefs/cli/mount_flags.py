"""The flags that `mount` and `run` share, and the Config that they come to."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click

from cachefs import units
from cachefs.cli import output
from cachefs.config import MIN_CACHE_BYTES, Config
from cachefs.errors import UserError
from cachefs.system import syscalls

F = TypeVar("F", bound=Callable[..., Any])


def option(name: str, metavar: str | None, meaning: str, **more: Any) -> Callable[[F], F]:
    """With no metavar it is a switch."""
    variable = "CACHEFS_" + name.upper().replace("-", "_")
    more |= {"metavar": metavar, "show_default": True} if metavar else {"is_flag": True}
    return click.option(f"--{name}", help=meaning, envvar=variable, **more)


def cache_size(text: str, rule: str = "at least 1M") -> units.Size:
    size = units.parse_size(text)
    if not size.share and size.fixed < MIN_CACHE_BYTES:
        raise ValueError(f"it must be {rule}")
    return size


def cache_dirs(context: object, flag: object, typed: tuple[str, ...]) -> tuple[str, ...]:
    """A folder may have such a name, but a new one would lie on neither of the disks meant."""
    for text in typed:
        if re.search(r"[,:;] ?[/~]", text) and not os.path.isdir(os.path.expanduser(text)):
            raise click.BadParameter(
                f"{text!r} looks like a list; give the flag once for each disk"
            )
    return tuple(filter(None, typed))


def _user_share(text: str) -> units.Size:
    return cache_size(text, "a share such as 40%, or at least 1M")


def _address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9101")


def _peers(text: str) -> object:
    from cachefs.peers import hosts, slurm

    if slurm.is_meant(text):
        return slurm.group(text, output.complain)
    return hosts.Listing(hosts.parse_list(text))


def _tls_by_default() -> bool:
    """click reads one variable for both forms of a switch, and each flag has its own."""
    return not click.BOOL(os.environ.get("CACHEFS_NO_PEER_TLS", "").strip() or False)


def _glob(text: str) -> str:
    from cachefs.inodes import patterns

    patterns.check(text)
    return text


def _positive_seconds(text: str) -> float:
    if (seconds := units.parse_seconds(text)) <= 0:
        raise ValueError("it must be more than 0")
    return seconds


_FLAGS: list[Callable[[Any], Any]] = [
    option(
        "cache-dir",
        "DIR",
        "A folder on a local disk; repeat it for each further disk. By default under "
        "/var/cache/cachefs (root) or /var/tmp, or under $SLURM_TMPDIR or $TMPDIR if that has "
        "far more room.",
        multiple=True,
        callback=cache_dirs,
        type=output.PATH,
    ),
    option(
        "cache-size",
        "SIZE",
        "The limit: 50G, or a share of the cache disk. By default all your caches on that disk "
        "share 80% of it.",
        type=cache_size,
    ),
    option(
        "min-free",
        "SIZE",
        "Room to leave free on each cache disk.",
        type=units.parse_size,
        default="5%",
    ),
    option(
        "ttl",
        "TIME",
        "A change made elsewhere shows within this time; with inf, at a flush or a new job.",
        type=units.parse_seconds,
        default="5s",
    ),
    option("read-only", None, "Refuse all changes."),
    option("bypass", "GLOB", "Never cache these files. Repeatable.", multiple=True, type=_glob),
    option(
        "immutable",
        "GLOB",
        "These trees never change: ask the source once, until a flush. Repeatable.",
        multiple=True,
        type=_glob,
    ),
    option(
        "protect",
        "GLOB",
        "Keep these files when they are deleted, replaced or overwritten. Repeatable.",
        multiple=True,
        type=_glob,
    ),
    option(
        "protect-count",
        "N",
        "Kept versions of each path.",
        type=click.IntRange(1, 10_000),
        default=5,
    ),
    option("protect-age", "TIME", "How long they are kept.", type=_positive_seconds, default="7d"),
    option(
        "source-timeout",
        "TIME",
        "Fail a read that has waited this long for the source.",
        type=_positive_seconds,
        default="inf",
    ),
    option("shared", None, "Open the mount to all users, each with their own rights. Needs root."),
    option(
        "user-share",
        "SIZE",
        "With --shared: a user who has this much of the cache evicts only their own files.",
        type=_user_share,
        default="100%",
    ),
    option(
        "bandwidth", "RATE", "Fetch at most this many bytes a second: 50M.", type=units.parse_rate
    ),
    option(
        "peers",
        "LIST",
        "Share caches with these nodes: HOST[:PORT],... or gpu[01-16], @FILE or slurm.",
        type=_peers,
    ),
    option("peer-address", "HOST[:PORT]", "Which of them this node is, if it cannot tell."),
    option(
        "peer-key",
        "FILE",
        "The group's secret. By default ~/.config/cachefs/peer.key, made on first use.",
        type=output.PATH,
    ),
    click.option(
        "--peer-tls/--no-peer-tls",
        help="Encrypt the traffic between the nodes, as by default, or send it in clear.",
        envvar="CACHEFS_PEER_TLS",
        type=bool,
        default=_tls_by_default,
    ),
    option("metrics", "HOST:PORT", "Serve Prometheus metrics here.", type=_address),
    option(
        "log-file",
        "FILE",
        "By default under /var/log/cachefs (root) or /var/tmp.",
        type=output.PATH,
    ),
    option("no-fill", None, "Cache only the files and the chunks of 1 MiB that are read."),
    option("no-passthrough", None, "Serve warm reads from the C threads, not the kernel."),
    option("no-fast-path", None, "Serve everything from Python."),
    option("noexec", None, "Refuse to run programs from the mount."),
    option("raw-symlinks", None, "Keep even the text of a relative symlink that leads out."),
    option("rewrite-symlinks", None, "Make absolute symlinks into the source use the cache."),
]


def shared_flags(command: F) -> F:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def defaults() -> dict[str, Any]:
    """The flags of a job that gives none, apart from those in the environment."""
    return click.command()(shared_flags(lambda: None)).make_context("cachefs", []).params


def make_config(
    source: str,
    mountpoint: str,
    cache_dir: Sequence[str],
    cache_size: units.Size | None,
    log_file: str | None,
    no_passthrough: bool,
    no_fast_path: bool,
    no_fill: bool,
    **settings: Any,
) -> Config:
    """A flag that is not named here is the field of Config that has its name."""
    from cachefs.cli import mount_point, peer_flags, places

    if settings["shared"] and (os.geteuid() != 0 or not syscalls.can_switch_identity()):
        raise UserError("--shared needs root, on x86-64, ARM64, RISC-V or POWER")
    if settings["user_share"] != Config.user_share and not settings["shared"]:
        raise UserError("--user-share needs --shared")
    if settings["raw_symlinks"] and settings["rewrite_symlinks"]:
        raise UserError("give --raw-symlinks or --rewrite-symlinks, not both")
    target = places.resolved(mountpoint)
    mount_point.clear_dead(target)
    origin = places.resolved(source)
    places.require_folder(origin, "source")
    log_path = places.resolved(log_file) if log_file else places.default_log_file(target)
    settings |= peer_flags.settle(target, *map(settings.pop, peer_flags.NAMES))
    folders = list(map(places.resolved_disk, cache_dir)) or [places.default_cache_dir(origin)]
    folder, disks = places.cache_on(folders)
    config = Config(
        source=origin,
        mountpoint=target,
        cache_dir=folder,
        cache_disks=disks,
        cache_size=cache_size or Config.cache_size,
        roster=(roster := places.roster()),
        budget=places.default_budget(disks) if roster and not cache_size else "",
        source_as_typed=places.as_typed(source),
        mountpoint_as_typed=places.as_typed(mountpoint),
        passthrough=not no_passthrough,
        fast_path=not no_fast_path,
        fills=not no_fill,
        log_file=log_path,
        **settings,
    )
    for each in dict.fromkeys((*folders, folder)):
        places.refuse_nesting(origin, target, each, log_path)
    for warning in filter(None, map(places.cache_dir_warning, config.cache_folders)):
        output.complain(warning)
    return config
