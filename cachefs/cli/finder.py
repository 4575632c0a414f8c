"""Finding the mount or the cache of a path: inside a job, beside one, or between jobs."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from cachefs.cache.folder import FOLDER, is_in_use
from cachefs.cache.roster import Note
from cachefs.cli import last_use, mount_flags, output, places
from cachefs.cli.job import layout, lease, points
from cachefs.config import DISK_BUDGET, Config
from cachefs.control import client
from cachefs.errors import CacheInUse
from cachefs.system import mounts
from cachefs.system.mounts import MountInfo
from cachefs.units import Size

_CHANGE_SECONDS, _PAUSE_SECONDS = 10.0, 0.1


def idle_cache(path: str) -> Config | None:
    """The settings of the cache that last served a path, if nobody has it mounted."""
    resolved = places.resolved(path)
    notes = [note for _, note in places.notes() if note.source]
    notes = [note for note in notes if resolved.is_relative_to(note.source)]
    busy = None
    for note in sorted(notes, key=lambda note: -note.written_at):
        if os.path.isdir(Path(note.folder, FOLDER)):
            if not is_in_use(note.folder):
                return _settings(note)
            busy = note
    if busy:
        raise CacheInUse(
            f"the cache of {busy.source} serves a mount that cannot be seen from here; "
            "give this command inside that job"
        )
    return None


def refuse(path: str) -> NoReturn:
    raise client.NotMounted(
        f"{path} is not in a cachefs mount, nor in a source that has a cache; "
        "`cachefs caches` lists those"
    )


def _settings(note: Note) -> Config:
    source, folder = Path(note.source), Path(note.folder)
    if (last := last_use.load(folder)) and last.source == source:
        return last
    # A limit that is not known must not shrink it.
    size = Config.cache_size if note.budget == DISK_BUDGET else Size(share=1.0)
    return Config(source, Path(note.mountpoint), folder, cache_size=size, budget=note.budget)


class Finder(contextlib.ExitStack):
    """Owns the mounts that a command needs between jobs. They last until it is closed."""

    def __init__(self, may_cache: Sequence[str] | None = None) -> None:
        """Given `may_cache`, a path with no cache gets one: that of the folder around these."""
        super().__init__()
        self._locator, self._may_cache = client.Locator(), may_cache
        self._held = set(self._locator.of_this_job)

    def locate(self, path: str) -> tuple[MountInfo, bytes]:
        """The mount, and the path relative to its source."""
        deadline = time.monotonic() + _CHANGE_SECONDS
        while True:
            try:
                return self._locate(path)
            except (CacheInUse, client.NoDaemon):  # a job or a command may be starting, or ending
                if time.monotonic() > deadline:
                    raise
            time.sleep(_PAUSE_SECONDS)
            self._locator = client.Locator()

    def _locate(self, path: str) -> tuple[MountInfo, bytes]:
        try:
            mount, inner = self._locator.locate(path, or_source=True)
        except client.NotMounted:
            self._mount_for(path)
            self._locator = client.Locator()
            mount, inner = self._locator.locate(path, or_source=True)
        if mount.device not in self._held:
            if mount.owner == os.getuid() and mount.is_of_a_job:
                client.ask(mount, "visit", pid=os.getpid())  # it then outlasts its job for us
            self._held.add(mount.device)
        return mount, inner

    def _mount_for(self, path: str) -> None:
        if last := idle_cache(path):
            places.require_folder(last.source, "source")
            own = points.MountPoints([last.source])
            config = _borrowed(last, own)
        else:
            source = self._new_source(path)
            plan = layout.plan([str(source)], None, mount_flags.defaults(), lambda warning: None)
            (config,), own = plan.configs, plan.points
            output.complain(f"{source} had no cache yet; its next job will use this new one")
        lease.clear_leftovers(own)
        self.callback(lease.Lease(config, (), own, output.complain).release)

    def _new_source(self, path: str) -> Path:
        resolved = places.resolved(path)
        if self._may_cache is not None:
            os.stat(resolved)
            if path in self._may_cache:
                common = Path(os.path.commonpath(list(map(places.resolved, self._may_cache))))
                folder = common if _on_one_mount(common, resolved) else resolved
                folder = folder if folder.is_dir() else folder.parent
                with os.scandir(folder) as names:
                    if next(names, None):  # or it may be a mount point with nothing on it
                        return folder
            elif (nas := mounts.holding(bytes(resolved))) and nas.is_remote:
                return Path(os.fsdecode(nas.path))
        refuse(path)


def _on_one_mount(folder: Path, path: Path) -> bool:
    return folder != Path("/") and mounts.holding(bytes(folder)) == mounts.holding(bytes(path))


def _borrowed(last: Config, own: points.MountPoints) -> Config:
    """As its last job had it, so that a like job which starts meanwhile joins the mount."""
    terms = "" if last.peers else last.terms
    return dataclasses.replace(
        last,
        mountpoint=own.for_source(last.source, terms),
        mountpoint_as_typed=None,
        roster=places.roster(),
        log_file=places.default_log_file(last.source),
        metrics=None,
        peers=(),
        transient=True,
        is_borrowed=True,
        job_group=0,
        maker=os.getpid(),
    )
