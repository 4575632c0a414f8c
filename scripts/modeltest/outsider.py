"""Another machine, which changes the source directly, and an admin, who flushes and kills."""

import os
import signal
import stat
import time
from contextlib import AbstractContextManager
from typing import ClassVar

from modeltest.actor import Actor, Outcome, Skip
from modeltest.content import LARGEST, Extent, Version
from modeltest.layout import BRANCHES, LEAVES, MODES, log_at, size_for
from modeltest.naming import Naming, Place
from modeltest.stage import birth
from modeltest.verdicts import Violation
from modeltest.world import Change, Updates
from rig.mounts import SETTLE_SECONDS, cachefs, report


class Outsider(Naming):
    STEPS: ClassVar[dict[str, float]] = {
        "outside_append": 5,
        "outside_append_often": 2,
        "outside_chmod": 4,
        "outside_chmod_folder": 1,
        "outside_link": 2,
        "outside_rename": 2,
        "outside_rename_folder": 2,
        "outside_replace": 3,
        "outside_replace_folder": 2,
        "outside_replace_often": 1,
        "outside_rewrite": 3,
        "outside_truncate": 1,
        "outside_unlink": 1,
    }
    MEAN_REST = 0.08
    OUTSIDE = True

    outside_link = Naming.link
    outside_rename = Naming.rename
    outside_rename_folder = Naming.rename_folder
    outside_replace_folder = Naming.replace_folder
    outside_unlink = Naming.unlink

    def descriptor(self, folder: str) -> int:
        return self.stage.folders[folder]

    def outside_append(self) -> None:
        self._append(*self._claim_file())

    def outside_append_often(self) -> None:
        """As is done to a log, while the users follow it."""
        place = log_at(self.moment().now - self.stage.clock.zero)
        self.claim("data", file := self.claim_existing(*place))
        for _ in range(15):
            self._append(place, file, self.world.latest("data", file))
            time.sleep(0.01)

    def _append(self, place: Place, file: str, old: Version) -> None:
        extent = Extent.new(self.random, old.size, self.random.randint(1, 6000))
        if extent.end > LARGEST:
            raise Skip
        self.say(f"append {len(extent.data)} bytes to {'/'.join(place)} {file} at {old.size}")
        with self._editing(place, file, [old.written(extent)], breaks=False):
            os.write(self._open(place, os.O_APPEND), extent.data)

    def outside_rewrite(self) -> None:
        place, file, old = self._claim_file()
        # An overwrite that keeps the size can go unseen while a file is still being changed.
        resting = not self.world.lasting(self.moment().horizon - SETTLE_SECONDS, "touch", file)
        size = old.size if resting and old.size else size_for(self.random, place[1])
        if size == old.size and not resting:
            raise Skip
        new = Version().written(Extent.new(self.random, 0, size))
        truncates = size < old.size or self.random.random() < 0.5
        self.say(f"rewrite {'/'.join(place)} {file} with {size} bytes{', O_TRUNC' * truncates}")
        with self._editing(place, file, [Version(), new] if truncates else [new], breaks=True):
            os.write(self._open(place, os.O_TRUNC * truncates), new.read())

    def outside_truncate(self) -> None:
        place, file, old = self._claim_file()
        size = self.random.randint(old.size // 2, old.size)
        self.say(f"truncate {'/'.join(place)} {file} to {size}")
        with self._editing(place, file, [old.truncated(size)], breaks=True):
            os.ftruncate(self._open(place, 0), size)

    def outside_replace(self) -> None:
        place = self.some_place()
        self._replace(place, self.losing(self.claim_name(*place)))

    def outside_replace_often(self) -> None:
        """As is done to a status file."""
        place = self.some_folder(), "status"
        self.claim_name(*place)
        for _ in range(15):
            self._replace(place, self.losing(self.world.latest("name", *place)))
            time.sleep(0.01)

    def outside_chmod(self) -> None:
        place, file, _ = self._claim_file()
        fd, mode = self._open(place, 0), self.random.choice(MODES)
        self.say(f"chmod {'/'.join(place)} {file} to {mode:o}")
        updates: Updates = [(("mode", file), mode), (("touch", file), None)]
        change = self.new_change()
        with self.changing(change, updates, lambda: stat.S_IMODE(os.fstat(fd).st_mode), mode):
            os.fchmod(fd, mode)

    def outside_chmod_folder(self) -> None:
        folder, mode = self.random.choice(LEAVES + BRANCHES), self.random.choice([0o700, 0o755])
        self.say(f"chmod {folder} to {mode:o}")
        os.fchmod(self.descriptor(folder), mode)

    def _claim_file(self) -> tuple[Place, str, Version]:
        place = self.some_place()
        file = self.claim_existing(*place)
        self.claim("data", file)
        return place, file, self.world.latest("data", file)

    def _open(self, place: Place, flags: int) -> int:
        return self.closing(self.stage.open(*place, os.O_WRONLY | flags))

    def _editing(
        self, place: Place, file: str, versions: list[Version], breaks: bool
    ) -> AbstractContextManager[Outcome]:
        updates: Updates = [(("data", file), version) for version in versions]
        updates.append((("touch", file), None))
        change, expected = self.new_change(breaks, takes_name=False), versions[-1].read()
        return self.changing(change, updates, lambda: self.stage.stored(*place), expected)

    def _replace(self, place: Place, loss: Updates) -> None:
        file, draft = f"#{self.new_id()}", self.stage.folder / "draft"
        version = Version().written(Extent.new(self.random, 0, size_for(self.random, place[1])))
        draft.write_bytes(version.read())
        old = self.world.latest("name", *place)
        self.say(f"replace {'/'.join(place)} {old} by {file} of {version.size} bytes")
        # The new file is there in full before it has a name, and this change does not break it.
        self.world.finish(Change(self.new_id(), "a draft", time.monotonic()), birth(file, version))
        updates = [(("name", *place), file), *loss]
        change, inode = self.new_change(breaks=True), draft.stat().st_ino
        with self.changing(change, updates, lambda: self.stage.inode(*place), inode):
            os.rename(draft, place[1], dst_dir_fd=self.descriptor(place[0]))


class Flusher(Actor):
    STEPS: ClassVar[dict[str, float]] = {"flush": 3, "crash": 1}
    MEAN_REST = 1.0

    def crash(self) -> None:
        self.say("kill the daemon")
        os.kill(report("status", self.stage.top)["pid"], signal.SIGKILL)

    def flush(self) -> None:
        self.say("flush the cache")
        done = cachefs("flush", self.stage.top, check=False)
        if done.returncode:
            raise Violation("flush failed", done.stdout + done.stderr)
