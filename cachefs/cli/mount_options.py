"""The -o list of mount(8) and fstab, as flags of `cachefs mount`."""

import re

from cachefs.errors import UserError

_VALUED = {
    *("cache_dir", "cache_size", "min_free", "ttl", "bypass", "protect", "protect_count"),
    *("protect_age", "source_timeout", "metrics", "bandwidth", "log_file"),
}
_SWITCHES = {
    "ro": "read-only",
    "allow_other": "shared",
    **{name: name for name in ("shared", "foreground", "noexec")},
    **{name: name.replace("_", "-") for name in ("read_only", "no_passthrough", "no_fast_path")},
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


def _flags(options: str) -> list[str]:
    flags = []
    # A value that holds a comma is quoted, as in bypass="a,b".
    for option in re.findall(r'(?:[^,"]|"[^"]*")+', options):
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
