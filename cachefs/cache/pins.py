"""The paths that `cachefs pin` keeps. They have a file of their own, to outlive the ledger."""

import json
import os
from pathlib import Path

from cachefs import logs
from cachefs.errors import UserError

FORMAT = 1


class Pins:
    """Owns pins.json, and its paths in memory."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "pins.json"
        self.paths: frozenset[bytes] = frozenset()
        try:
            stored = json.loads(self.file.read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{self.file} is in a newer format; upgrade cachefs")
            self.paths = frozenset(map(os.fsencode, stored["paths"]))
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError) as error:
            logs.fault(bytes(self.file), f"the pins are unreadable and were dropped: {error}")

    def covering(self, path: bytes) -> bytes | None:
        """The pin that keeps a path, if any."""
        while self.paths and path:
            if path in self.paths:
                return path
            path = path.rpartition(b"/")[0]
        return None

    def replace(self, paths: frozenset[bytes]) -> None:
        """Blocks."""
        temporary = self.file.with_suffix(".new")
        with temporary.open("w") as file:
            json.dump({"format": FORMAT, "paths": sorted(map(os.fsdecode, paths))}, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.file)
        self.paths = paths
