"""What keeps fusermount3 from mounting for a plain user. It only says "Permission denied"."""

import os
import re
from pathlib import Path

from cachefs.errors import GONE, REFUSED, tolerate

_IS_ENABLED = Path("/sys/module/apparmor/parameters/enabled")
_PROFILE = Path("/etc/apparmor.d/fusermount3")
_ADDITIONS = _PROFILE.parent / "local/fusermount3"
_SWITCHED_OFF = _PROFILE.parent / "disable/fusermount3"
_ALL_USERS = ["0", "0", "4294967295"]
# Ubuntu's rules for any FUSE type. Those for flatpak's types alone do not apply to us.
_RULE = re.compile(
    r"^\s*mount\s+(?:fstype=(?:@\{fuse_types\}|\S*fuse\.(?:\*|cachefs)\S*)\s|(?!.*fstype))"
    r'.*->\s*"?(.+?)"?,\s*(?:#.*)?$',
    re.MULTILINE,
)
_GLOB_PARTS = {
    "@{HOME}": "(?:/home/[^/]+|/root)",
    "@{run}": "/run",
    "@{uid}": "[0-9]+",
    "**": ".+",
    "*": "[^/]*",
    "{": "(?:",
    ",": "|",
    "}": ")",
}


def _read(file: Path) -> str:
    with tolerate(GONE | REFUSED):
        return file.read_text(errors="replace")
    return ""


def lack_of_setuid() -> tuple[str, str] | None:
    """Why the helper cannot become root here, and the cure."""
    if _read(Path("/proc/self/uid_map")).split() not in (_ALL_USERS, []) and os.geteuid():
        return (
            "fusermount3 has no rights in a user namespace, such as that of `cachefs run`",
            "name all sources in the outer `cachefs run`, or mount before you enter it",
        )
    if "NoNewPrivs:\t1" in _read(Path("/proc/self/status")):
        return (
            "fusermount3 has no rights in a process with no_new_privs, as in Apptainer or a "
            "hardened service",
            "mount outside it",
        )
    return None


def allowed_folders() -> list[str] | None:
    """The globs to which AppArmor confines fusermount3, or None if it does not."""
    profile = _read(_PROFILE)
    is_lenient = re.search(r"flags\s*=\s*\([^)]*(complain|unconfined)", profile)
    if _read(_IS_ENABLED).strip() != "Y" or is_lenient or os.path.lexists(_SWITCHED_OFF):
        return None
    return _RULE.findall(f"{profile}\n{_read(_ADDITIONS)}") or None


def allows(mountpoint: Path) -> bool:
    globs = allowed_folders()
    return globs is None or any(_matches(glob, f"{mountpoint}/") for glob in globs)


def _matches(glob: str, path: str) -> bool:
    parts = re.findall(r"@\{\w+\}|\*\*|.", glob)
    try:
        return bool(re.fullmatch("".join(_GLOB_PARTS.get(p) or re.escape(p) for p in parts), path))
    except re.error:
        return False


def describe_apparmor(globs: list[str]) -> tuple[str, str]:
    """The limit, and its cure."""
    tops = dict.fromkeys(re.sub(r"/(\{,)?\*\*.*", "", glob) for glob in globs)
    shown = ", ".join(tops).replace("@{HOME}", "/home/USER").replace("@{run}", "/run")
    return (
        f"AppArmor lets fusermount3 mount only under {shown.replace('@{uid}', 'UID')}",
        f"choose a mount point there, or have root allow yours in {_ADDITIONS}",
    )


def obstacle(mountpoint: Path) -> str | None:
    """Why fusermount3 may have failed."""
    if lack := lack_of_setuid():
        return "; ".join(lack)
    return None if allows(mountpoint) else "; ".join(describe_apparmor(allowed_folders() or []))
