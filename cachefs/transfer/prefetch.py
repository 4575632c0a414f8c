"""Making small files ready that have no handle yet: for `cachefs warm`, guesses and cold opens."""

import contextlib
from collections.abc import Iterable, Iterator

import trio

from cachefs.cache.disk import DiskHung
from cachefs.cache.entry import Entry
from cachefs.cache.eviction import Claim
from cachefs.file.files import Files
from cachefs.inodes.node import Node
from cachefs.model import Who
from cachefs.namespace.dentries import DentryCache
from cachefs.transfer.small_files import Pace, Prepare, SmallFiles

MAX_FILES = 16
MAX_BYTES = 1 << 20
# Checking stored files is mostly Python's work. More at once would only keep the job waiting.
_CHECKS_AT_ONCE = 4


def batches(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        group.append(node)
        size += node.attrs.size
        if len(group) == MAX_FILES or size >= MAX_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class Prefetcher:
    """Finds out which of some files are stored, makes those ready, and has the others fetched."""

    def __init__(self, files: Files, dentries: DentryCache, small: SmallFiles) -> None:
        self._files, self._inodes, self._table = files, files.inodes, files.inodes.table
        self._dentries, self._small, self._paths = dentries, small, files.cache.records.paths
        self._link = files.source.link
        self._checks = trio.CapacityLimiter(_CHECKS_AT_ONCE)

    def fits_a_batch(self, node: Node) -> bool:
        return self._small.takes(node)

    async def load_batch(
        self,
        nodes: list[Node],
        who: Who,
        claim: Claim | None,
        prepare: Prepare | None = None,
        only_fetch: bool = False,
        pace: Pace = Pace(),  # noqa: B008
    ) -> set[Node]:
        """Returns those that are ready now. With no claim, only what is cached is made ready.

        `prepare` sees each new entry before it asks for room.
        """
        absent, ready = await self.find_stored(nodes, only_fetch)
        if absent and claim is not None and not self._link.problem:
            ready |= await self._small.load(absent, who, claim, prepare, pace)
        return ready

    async def find_stored(
        self, nodes: list[Node], only_looks: bool, checks_all: bool = False
    ) -> tuple[dict[Node, bytes], set[Node]]:
        """The keys of those that are coming or not cached, and those that it has made ready."""
        small, absent, ready = self._small, dict[Node, bytes](), set[Node]()
        unsure: dict[bytes, Node] = {}
        for node in filter(small.takes, nodes):
            keys = self._inodes.paths.keys(node)
            if keys and (small.is_coming(node) or not any(map(self._paths.may_hold, keys))):
                absent[node] = keys[0]
            else:
                unsure |= dict.fromkeys(keys, node)
        if not unsure:
            return absent, ready
        versions = {key: node.attrs for key, node in unsure.items()}

        def on_ready(key: bytes, entry: Entry) -> None:
            node = unsure[key]
            is_same = node.attrs.version == versions[key].version and small.is_plain(node)
            if is_same and not small.is_coming(node) and key in self._inodes.paths.keys(node):
                ready.add(node)
                if self._table.nodes.get(node.id) is node:
                    self._files.delegator.for_closed(node, entry)
                    self._dentries.offer(node)

        with contextlib.suppress(DiskHung):
            if only_looks:
                lacking = await small.intake.find_absent(list(unsure))
            else:
                async with self._checks:
                    plain = {k: v for k, v in versions.items() if small.is_plain(unsure[k])}
                    lacking = await small.intake.take_stored(plain, on_ready, checks_all)
            held = {node for key, node in unsure.items() if key not in lacking}
            absent |= {node: key for key, node in unsure.items() if node not in held}
        # A file may have been renamed meanwhile.
        absent = {node: key for node, key in absent.items() if key in self._inodes.paths.keys(node)}
        return absent, ready
