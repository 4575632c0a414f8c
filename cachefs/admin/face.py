"""The commands that a running mount takes. Paths are relative to the source."""

from collections.abc import Callable

from cachefs.admin.flush import Flusher
from cachefs.admin.inspect import Inspector
from cachefs.admin.pins import Pinner
from cachefs.admin.restore import Restorer
from cachefs.admin.scrub import Scrubber
from cachefs.admin.usage import UserReport
from cachefs.admin.verify import Verifier
from cachefs.admin.warm import Warmer
from cachefs.cache.catalog import Catalog
from cachefs.cache.records import Records
from cachefs.cache.space import Space
from cachefs.config import Config
from cachefs.file.node import Kernel
from cachefs.fs.vfs import Vfs
from cachefs.source.source import Source


class Admin:
    def __init__(
        self,
        config: Config,
        vfs: Vfs,
        source: Source,
        records: Records,
        catalog: Catalog,
        space: Space,
        kernel: Kernel,
        read_path: Callable[[], tuple[str, str | None]],
    ) -> None:
        tree, places, links, file, link = vfs.tree, vfs.places, vfs.links, vfs.file, source.link
        inspector = Inspector(
            *(config, tree, places, links, vfs.listings, vfs.metadata, file.files, file.handles),
            *(file.traffic, records, catalog, space, link, source.devices, read_path),
        )
        warmer = Warmer(
            *(tree, places, links, vfs.listings, vfs.metadata, vfs.rights, vfs.prefetcher),
            *(file.files, file.copies, file.changes, file.fetching, file.filling, file.traffic),
            *(records, catalog, space, file.replicas),
        )
        pinner = Pinner(warmer, places, links, records, catalog, space)
        flusher = Flusher(
            *(tree, places, links, vfs.answers, vfs.lifetimes, vfs.absences, file.files),
            *(file.closing, file.writing, records, catalog, link, kernel),
        )
        verifier = Verifier(tree, places, file.files, file.lifecycle, records, catalog)
        self.scrubber = Scrubber(verifier, records, file.files, file.traffic)
        restorer = Restorer(config, tree, source, kernel)

        self.status, self.totals, self.ls = inspector.status, inspector.totals, inspector.ls
        self.warm, self.pin, self.unpin = warmer.warm, pinner.pin, pinner.unpin
        self.by_user = UserReport(tree, places, records, catalog, records.journal).by_user
        self.flush, self.verify = flusher.flush, verifier.verify
        self.list_kept, self.restore = restorer.list_kept, restorer.restore
        self.continuity, self.report_on = inspector.continuity, inspector.report_on
        self.begin_job = vfs.job_starts.begin
        self._config = config

    async def settings(self) -> dict[str, str]:
        return self._config.settings()
