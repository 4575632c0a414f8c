"""The settings that a cache was last mounted with, which commands follow between jobs."""

import json
from pathlib import Path

from cachefs.cache.folder import FOLDER, SETTINGS
from cachefs.cli import stored_config
from cachefs.config import Config
from cachefs.errors import CACHE_DISK_FAULTS, tolerate

FORMAT = 1


def save(config: Config) -> None:
    with tolerate(CACHE_DISK_FAULTS):
        stored = {"format": FORMAT, "settings": stored_config.encode(vars(config))}
        (config.cache_dir / FOLDER / SETTINGS).write_text(json.dumps(stored))


def load(folder: Path) -> Config | None:
    """None if they are missing, damaged or of another format."""
    with tolerate(CACHE_DISK_FAULTS):
        try:
            stored = json.loads((folder / FOLDER / SETTINGS).read_bytes())
            if stored["format"] == FORMAT:
                return stored_config.decode(stored["settings"], {"cache_dir": {"path": folder}})
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
    return None
