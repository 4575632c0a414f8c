"""The -o list of mount(8) and fstab, as flags of `cachefs mount`."""

import argparse
import re
import subprocess

import click

from cachefs.cli.mount import mount
from cachefs.errors import UserError
from cachefs.system import processes

_IS_SWITCH = {
    flag.removeprefix("--"): option.is_flag
    for option in mount.params
    if isinstance(option, click.Option)
    for flag in (*option.opts, *option.secondary_opts)
}
_ALIASES = {"ro": "read-only", "allow-other": "shared"}
# These are for mount(8) and systemd, or change nothing: the mount is always nosuid and nodev.
_IGNORED = {
    *("defaults", "rw", "auto", "noauto", "nofail", "-netdev", "user", "users", "nouser", "owner"),
    *("group", "dev", "nodev", "suid", "nosuid", "exec", "atime", "noatime", "relatime"),
    *("nodiratime", "strictatime", "lazytime", "async", "sync", "comment"),
    *("default-permissions", ""),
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
        name = typed.lower().replace("_", "-")
        is_switch = _IS_SWITCH.get(name := _ALIASES.get(name, name))
        if is_switch and not has_value:
            flags.append(f"--{name}")
        elif is_switch is False and has_value:
            flags.append(f"--{name}={value.replace(chr(34), '')}")
        elif name not in _IGNORED and not name.startswith("x-"):
            problem = "needs a value" if is_switch is False else "is not known"
            raise UserError(f"the mount option {option!r} {problem}; see `cachefs mount --help`")
    return flags
