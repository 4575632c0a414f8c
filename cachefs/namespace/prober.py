"""Python's part in the lookups for which a native worker asks the source."""

from collections.abc import Callable

import trio

from cachefs.config import Config
from cachefs.inodes.inodes import Inodes
from cachefs.inodes.node import Directory, Name
from cachefs.logs import chore
from cachefs.model import Attrs
from cachefs.namespace.dentries import DentryCache
from cachefs.namespace.refresher import Refresher
from cachefs.native.probes import Probes
from cachefs.source.source import Source
from cachefs.system import ticks

# Only Python knows what to answer while the source is away, and when a caller has been killed.
_PATIENCE_SECONDS = 0.25

OnFound = Callable[[list[Name]], None]


class Prober:
    """Takes in what the workers find, and takes their requests over when the source is slow."""

    def __init__(
        self,
        config: Config,
        inodes: Inodes,
        dentries: DentryCache,
        refresher: Refresher,
        source: Source,
    ) -> None:
        self._is_used, self._table, self._expiry = config.fast_path, inodes.table, inodes.expiry
        self._dentries, self._refresher, self._source = dentries, refresher, source

    async def run(self, on_found: OnFound) -> None:
        """`on_found` hears of the names before their lookups are answered."""
        if self._is_used:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    self._watch, probes := Probes(self._source.root, self._source.path)
                )
                while True:
                    await probes.wait_for_findings()
                    self._take_findings(probes, on_found)

    def _take_findings(self, probes: Probes, on_found: OnFound) -> None:
        with chore("a lookup"), probes.findings() as findings:
            found = []
            for number, name, packed, asked, from_server in findings:
                if isinstance(folder := self._table.nodes.get(number), Directory):
                    self._dentries.observe((folder, name), Attrs.unpack(packed), asked, from_server)
                    found.append((folder, name))
            on_found(found)

    async def _watch(self, probes: Probes) -> None:
        link = self._source.link
        while True:
            self._expiry.publish_terms()  # a file system that was met meanwhile may change them
            probes.allow(not link.problem, self._refresher.is_near)
            await ticks.tick(_PATIENCE_SECONDS)
            probes.hand_over(_PATIENCE_SECONDS)
            busy_seconds, round_trips = probes.take_times()
            link.busy.add(busy_seconds)
            if round_trips:
                self._refresher.note_probes(round_trips)
