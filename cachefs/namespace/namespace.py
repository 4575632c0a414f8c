"""The package, put together."""

from cachefs.access.access import Access
from cachefs.cache.cache import Cache
from cachefs.config import Config
from cachefs.file.files import Files
from cachefs.inodes.inodes import Inodes
from cachefs.model import Spawn
from cachefs.namespace.dentries import DentryCache
from cachefs.namespace.job_starts import JobStarts
from cachefs.namespace.links import Links
from cachefs.namespace.listings import Listings
from cachefs.namespace.lookups import Lookups
from cachefs.namespace.mutations import Mutations
from cachefs.namespace.negatives import NegativeCache
from cachefs.namespace.pin_audit import PinAudit
from cachefs.namespace.prober import Prober
from cachefs.namespace.refresher import Refresher
from cachefs.namespace.scan_ahead import ScanAhead
from cachefs.namespace.scanner import Scanner
from cachefs.source.source import Source


class Namespace:
    """Owns the parts that keep the inode table's names in step with the source."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        files: Files,
        access: Access,
        source: Source,
        cache: Cache,
        spawn: Spawn,
    ) -> None:
        self.pin_audit = audit = PinAudit(source, cache, inodes)
        self.dentries = dentries = DentryCache(inodes, files, cache, source.devices, audit, spawn)
        self.negatives = negatives = NegativeCache(config, inodes, access.cache)
        self.refresher = refresher = Refresher(inodes, files, dentries, access.cache, source, cache)
        self.scanner = scanner = Scanner(config, inodes, dentries, access.cache, audit, source)
        self.scan_ahead = ahead = ScanAhead(config, inodes, scanner, refresher, source, spawn)
        self.lookups = lookups = Lookups(inodes, files, negatives, refresher, ahead, source)
        self.listings = Listings(config, inodes, scanner, ahead, lookups, access, source)
        self.links = Links(config, inodes, lookups, access.cache, source)
        self.mutations = Mutations(inodes, files, dentries, lookups, access, source)
        self.job_starts = JobStarts(inodes, lookups)
        self.prober = Prober(config, inodes, dentries, refresher, source)
