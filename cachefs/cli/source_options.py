"""The mount options of a source that weaken a promise, as the mount table shows them."""

from collections.abc import Iterator
from typing import NamedTuple

from cachefs.model import relative_to
from cachefs.system import mounts
from cachefs.system.mounts import MountInfo

_USUAL_ATTRIBUTE_SECONDS = 60  # NFS's default, which the table leaves out
_LOCAL_LOCKS = "locks do not exclude other machines"
_STALE_DATA = "an open may get old bytes of a file that another machine has changed"


class Weakness(NamedTuple):
    option: str
    harm: str
    fix: str


def network_mounts(sources: list[bytes], table: list[MountInfo]) -> list[MountInfo]:
    """Those that hold these sources or lie in them. With no source, all."""
    others = [mount for mount in table if not mount.is_ours]
    paths = [*sources]
    for mount in others:
        if not sources or any(relative_to(mount.path, top) is not None for top in sources):
            paths.append(mount.path)
    found = dict.fromkeys(mounts.holding(path, others) for path in paths)
    return [mount for mount in found if mount and mount.is_remote]


def weaknesses(mount: MountInfo) -> Iterator[Weakness]:
    options = dict(option.partition("=")[::2] for option in mount.options.split(","))
    if mount.type in ("nfs", "nfs4"):
        yield from _nfs(options)
    elif mount.type in ("cifs", "smb3"):
        yield from _smb(options)
    elif mount.type == "lustre":
        yield from _lustre(options)


def _nfs(options: dict[str, str]) -> Iterator[Weakness]:
    for name in ("soft", "softerr"):
        if name in options:
            harm = "in an outage calls fail rather than wait, and written data can be lost"
            yield Weakness(name, harm, "mount it with hard; --source-timeout limits a read's wait")
    if "nolock" in options:  # which also shows as local_lock=all
        yield Weakness("nolock", _LOCAL_LOCKS, "mount it with lock")
    elif (kinds := options.get("local_lock", "none")) != "none":
        harm = _LOCAL_LOCKS if kinds == "all" else f"{kinds} {_LOCAL_LOCKS}"
        yield Weakness(f"local_lock={kinds}", harm, "mount it with local_lock=none")
    if "nocto" in options:
        yield Weakness("nocto", _STALE_DATA, "mount it with cto")
    yield from _attribute_cache(options)


def _smb(options: dict[str, str]) -> Iterator[Weakness]:
    if "nobrl" in options:
        yield Weakness("nobrl", _LOCAL_LOCKS, "mount it without nobrl")
    if (cache := options.get("cache")) in ("loose", "ro", "singleclient"):
        yield Weakness(f"cache={cache}", _STALE_DATA, "mount it with cache=strict")
    if "serverino" not in options:  # the client also drops it if the server has no such numbers
        harm = "hard links look like separate files, and a replaced file shows only by its stamps"
        yield Weakness("noserverino", harm, "mount it with serverino, if the server allows")
    if "nostrictsync" in options:
        harm = "fsync does not wait for the server's disk"
        yield Weakness("nostrictsync", harm, "mount it without nostrictsync")
    yield from _attribute_cache(options)


def _lustre(options: dict[str, str]) -> Iterator[Weakness]:
    if "localflock" in options:
        yield Weakness("localflock", _LOCAL_LOCKS, "mount it with flock")
    elif "flock" not in options:
        yield Weakness("noflock", "locks fail with ENOSYS", "mount it with flock")


def _attribute_cache(options: dict[str, str]) -> Iterator[Weakness]:
    long = {
        name: int(value)
        for name in ("actimeo", "acregmax", "acdirmax")
        if (value := options.get(name, "")).isdigit() and int(value) > _USUAL_ATTRIBUTE_SECONDS
    }
    if long:
        yield Weakness(
            ",".join(f"{name}={seconds}" for name, seconds in long.items()),
            f"a change made elsewhere can show {max(long.values())} s later than --ttl says",
            "mount it with the default attribute cache, and raise --ttl instead",
        )
