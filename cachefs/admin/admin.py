"""The package, put together. Paths are relative to the source."""

from cachefs.admin.ahead import Orders
from cachefs.admin.flush import Flusher
from cachefs.admin.globs import GlobCheck
from cachefs.admin.ls import Lister
from cachefs.admin.needs import Needs
from cachefs.admin.pins import Pinner
from cachefs.admin.restore import Restorer
from cachefs.admin.scrub import Scrubber
from cachefs.admin.status import Connection, Group, Library, Status
from cachefs.admin.usage import UserReport
from cachefs.admin.verify import Verifier
from cachefs.admin.warm import Warmer
from cachefs.config import Config
from cachefs.journal import Journal
from cachefs.recovery.continuity import Lineage
from cachefs.vfs.vfs import Vfs


class Admin:
    """Has one method for each command."""

    def __init__(
        self,
        config: Config,
        vfs: Vfs,
        group: Group | None,
        mount: Connection,
        journal: Journal,
        lineage: Lineage,
        library: Library,
    ) -> None:
        self._config, cache = config, vfs.cache
        status, warmer = Status(config, vfs, group, mount, journal, lineage, library), Warmer(vfs)
        pinner, verifier = Pinner(warmer, vfs), Verifier(vfs.files, cache)
        restorer = Restorer(config, vfs.inodes, vfs.source)
        self.scrubber = Scrubber(verifier, cache.records, vfs.files, vfs.transfers.traffic)

        self.status, self.totals, self.continuity = status.status, status.totals, status.continuity
        self.ls, self.lent = (lister := Lister(vfs)).ls, lister.lent
        self.by_user = UserReport(vfs.inodes, cache, journal).by_user
        self.warm, self.pin, self.unpin = warmer.warm, pinner.pin, pinner.unpin
        self.flush, self.verify = Flusher(vfs).flush, verifier.verify
        self.list_kept, self.restore = restorer.list_kept, restorer.restore
        self.follow_order = Orders(vfs).follow
        self.needs_since, self.unmatched_globs = (
            Needs(cache).since,
            GlobCheck(config, vfs).unmatched,
        )
        self.settle = vfs.small.settle
        self.begin_job = vfs.namespace.job_starts.begin

    async def settings(self) -> dict[str, str]:
        return self._config.settings()
