"""The package, put together."""

from cachefs.config import Config
from cachefs.native.journal import NativeJournal
from cachefs.recovery.intents import Intents
from cachefs.recovery.open_folders import OpenFolders
from cachefs.recovery.replay import Replay
from cachefs.recovery.takeover import Connection, Takeover
from cachefs.vfs.vfs import Vfs


class Recovery:
    """Owns what lets a request be answered once, by whichever daemon is there."""

    def __init__(
        self, config: Config, vfs: Vfs, journal: NativeJournal, connection: Connection
    ) -> None:
        self.intents, self.folders = Intents(journal), OpenFolders(journal)
        self.replay = Replay(vfs)
        self.takeover = Takeover(config, journal, connection, vfs, self.replay, self.folders)
