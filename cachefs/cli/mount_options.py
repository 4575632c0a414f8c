"""The -o list of mount(8) and fstab, as flags of `cachefs mount`."""

import argparse
import re
import subprocess

from cachefs.errors import UserError
from cachefs.system import processes

_VALUED = {
    "user_share",
    *("cache_dir", "cache_size", "min_free", "ttl", "bypass", "protect", "protect_count"),
    *("protect_age", "source_timeout", "metrics", "bandwidth", "log_file", "immutable"),
    *("peers", "peer_address", "peer_key"),
}
_SWITCHES = {
    "ro": "read-only",
    "allow_other": "shared",
    "rewrite_symlinks": "rewrite-symlinks",
    **{name: name for name in ("shared", "foreground", "noexec")},
    **{
        name: name.replace("_", "-")
        for name in (
            *("read_only", "no_passthrough", "no_fast_path", "raw_symlinks"),
            *("peer_tls", "no_peer_tls"),
        )
    },
}
# These are for mount(8) and systemd, or change nothing: the mount is always nosuid and nodev.
_IGNORED = {
    *("defaults", "rw", "auto", "noauto", "nofail", "_netdev", "user", "users", "nouser", "owner"),
    *("group", "dev", "nodev", "suid", "nosuid", "exec", "atime", "noatime", "relatime"),
    *(
        "nodiratime",
        "strictatime",
        "lazytime",
        "async",
        "sync",
        "comment",
        "default_permissions",
        "",
    ),
}


def expand(arguments: list[str]) -> list[str]:
    """Replace each -o and its list with flags."""
    expanded: list[str] = []
    pending = arguments[::-1]
    while pending:
        argument = pending.pop()
        if argument == "--":
            return [*expanded, argument, *reversed(pending)]
        if argument == "-o" and pending:
            expanded += _flags(pending.pop())
        elif argument.startswith("-o") and len(argument) > 2:
            expanded += _flags(argument[2:])
        else:
            expanded.append(argument)
    return expanded


def withheld_flags(mountpoint: str) -> list[str]:
    """mount(8) takes `shared` for a propagation flag, and keeps it from its helpers.

    So it is looked for where mount(8) found it: in its arguments, or in its fstab.
    """
    arguments = processes.arguments_of_ancestor("mount")
    if arguments is None:
        return []
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-o", "--options", action="append", default=[])
    parser.add_argument("-T", "--fstab")
    parser.add_argument("-t", "--types")
    known, rest = parser.parse_known_args(arguments)
    lists = known.options
    # Given both a source and a target, mount(8) reads no fstab.
    if sum(not argument.startswith("-") for argument in rest) < 2:
        query = ["findmnt", "--fstab", "--noheadings", "--output=OPTIONS", "--first-only"]
        query += ["--mountpoint", mountpoint, *(["--tab-file", known.fstab] if known.fstab else [])]
        lists.append(subprocess.run(query, capture_output=True, text=True).stdout.strip())
    return ["--shared"] if any("shared" in _split(options) for options in lists) else []


def _split(options: str) -> list[str]:
    # A value that holds a comma is quoted, as in bypass="a,b".
    return re.findall(r'(?:[^,"]|"[^"]*")+', options)


def _flags(options: str) -> list[str]:
    flags = []
    for option in _split(options):
        typed, has_value, value = option.strip().partition("=")
        name = typed.lower().replace("-", "_")
        if name in _VALUED and has_value:
            flags.append(f"--{name.replace('_', '-')}={value.replace(chr(34), '')}")
        elif name in _SWITCHES and not has_value:
            flags.append(f"--{_SWITCHES[name]}")
        elif name not in _IGNORED and not name.startswith("x_"):
            problem = "needs a value" if name in _VALUED else "is not known"
            raise UserError(f"the mount option {option!r} {problem}; see `cachefs mount --help`")
    return flags
