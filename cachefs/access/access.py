"""The package, put together."""

from cachefs.access.cache import AccessCache
from cachefs.access.passes import Passes
from cachefs.access.permissions import Permissions
from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.inodes import Inodes
from cachefs.native.index import Index
from cachefs.source.source import Source


class Access:
    """Owns what the source has told each caller, and the checks that rest on that."""

    def __init__(
        self, config: Config, inodes: Inodes, files: Files, source: Source, index: Index
    ) -> None:
        self.cache = AccessCache(inodes, source.link, config.shared)
        self.permissions = Permissions(inodes, files, self.cache, source)
        self.passes = Passes(inodes, files, index)
        if config.shared:
            index.require_passes()
