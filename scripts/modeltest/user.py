"""A user of the mount with all its steps, and the last user of a run."""

import contextlib
import os
from collections.abc import Collection
from typing import ClassVar

from modeltest.actor import Skip, difference
from modeltest.layout import BRANCHES, FILE_NAMES, LEAVES, ROOT, names_in
from modeltest.locking import Locking
from modeltest.reading import Reading
from modeltest.verdicts import Violation
from modeltest.writing import Writing


class User(Reading, Writing, Locking):
    STEPS: ClassVar[dict[str, float]] = {
        "chdir": 0.7,
        "open": 14,
        "close": 2,
        "read_whole": 8,
        "read_often": 2,
        "read": 16,
        "follow": 3,
        "stat": 3,
        "fstat": 3,
        "compare_inodes": 3,
        "compare_cwd": 1,
        "list_folder": 4,
        "map": 4,
        "read_mapping": 10,
        "lock": 6,
        "unlock": 2,
        "create": 5,
        "overwrite": 1,
        "write": 6,
        "append": 6,
        "write_mapping": 4,
        "truncate": 1,
        "ftruncate": 1,
        "fchmod": 2,
        "fsync": 1,
        "link": 1,
        "rename": 1.5,
        "unlink": 1,
        "rename_folder": 0.7,
    }


class Auditor(Reading):
    """Comes when the others have left and every change must show, and looks at everything."""

    def run(self, without: Collection[str]) -> None:
        self.take("audit_source")
        self.take("audit_mount")
        self.stage.reports.append(self.counts)

    def audit_source(self) -> None:
        for folder in (ROOT, *BRANCHES, *LEAVES):
            self.say(f"look at {folder} on the source")
            children = {name: self.world.latest("name", folder, name) for name in names_in(folder)}
            names = sorted(name for name, child in children.items() if child)
            if (found := sorted(os.listdir(self.stage.folders[folder]))) != names:
                raise Violation("wrong names on the source", f"{found}, not {names}", fatal=True)
            for name in names if folder in LEAVES else ():
                data = self.world.latest("data", children[name]).read()
                if (stored := self.stage.stored(folder, name)) != data:
                    detail = f"{name} {children[name]}: {difference(stored, data)}"
                    raise Violation("wrong bytes on the source", detail, fatal=True)

    def audit_mount(self) -> None:
        for folder in LEAVES:
            for name in FILE_NAMES:
                with contextlib.suppress(Skip):
                    self.read_by_name(folder, name, "r")
