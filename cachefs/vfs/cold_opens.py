"""Read-only opens of files that have no delegation: which of them need no `OpenFile`."""

from cachefs.file.files import Files
from cachefs.inodes.node import Node
from cachefs.logs import chore
from cachefs.model import Caller, Spawn, Who
from cachefs.namespace.refresher import Refresher
from cachefs.native.small_files import send_open_on
from cachefs.transfer.guesses import Guesser
from cachefs.transfer.prefetch import Prefetcher
from cachefs.transfer.siblings import Siblings
from cachefs.transfer.small_files import SmallFiles

_OPENS_A_QUERY = 256


class ColdOpener:
    """Owns the opens that wait to hear from the ledger. Any that is not plain goes to `Opener`."""

    def __init__(
        self,
        files: Files,
        refresher: Refresher,
        small: SmallFiles,
        prefetcher: Prefetcher,
        guesser: Guesser,
        siblings: Siblings,
        spawn: Spawn,
    ) -> None:
        self._table, self._paths = files.inodes.table, files.inodes.paths
        self._index, self._cached_paths = files.cache.index, files.cache.records.paths
        self._refresher, self._siblings, self._spawn = refresher, siblings, spawn
        self._small, self._prefetcher, self._guesser = small, prefetcher, guesser
        self._unsure: list[tuple[int, Node, Who]] = []

    async def run(self) -> None:
        async for nodes in self._small.misses:
            self._guesser.note_misses(nodes, None)

    def open(self, request: int, number: int, caller: Caller) -> None:
        node = self._table.nodes.get(number)
        if not node or self._small.is_source_away or not self._small.takes(node):
            return send_open_on(request)
        is_coming = self._small.is_coming(node)
        if not is_coming and node.parent and not caller.who and self._index.delegation(number).file:
            self._siblings.note_open(node.parent, was_stored=True)  # it is only in doubt
            return send_open_on(request)
        if self._refresher.is_in_doubt(node, is_cached=False):
            return send_open_on(request)
        if is_coming:
            return self._join(request, node, caller.who)
        keys = self._paths.keys(node)
        if keys and not any(map(self._cached_paths.may_hold, keys)):
            return self._fetch(request, node, keys[0], caller.who)
        if not self._unsure:
            self._spawn(self._ask_ledger)
        self._unsure.append((request, node, caller.who))

    def _is_plain(self, node: Node) -> bool:
        return self._small.takes(node) and not self._refresher.is_in_doubt(node, is_cached=False)

    def _join(self, request: int, node: Node, who: Who) -> None:
        if not self._small.open(node, who, request):
            send_open_on(request)

    def _fetch(self, request: int, node: Node, key: bytes, who: Who) -> None:
        delegation = self._index.delegation(node.id)
        if delegation.file or delegation.opens or not self._small.open(node, who, request, key):
            return send_open_on(request)
        self._guesser.note_misses([node], who)
        if node.parent and not who:
            self._siblings.note_open(node.parent, was_stored=False)

    async def _ask_ledger(self) -> None:
        """The opens that come meanwhile share the next query."""
        find_stored = self._prefetcher.find_stored
        while opens := self._unsure[:_OPENS_A_QUERY]:
            is_shared = opens[0][2] is not None  # then only `Opener` may hand out what is cached
            nodes = [node for _, node, _ in opens]
            absent, ready = dict[Node, bytes](), set[Node]()
            with chore("a look for cached files"):  # an ordinary open has a reply for any error
                absent, ready = await find_stored(nodes, is_shared, checks_all=True)
            del self._unsure[: len(opens)]
            for request, node, who in opens:
                if node in ready and node.parent:
                    self._siblings.note_open(node.parent, was_stored=True)
                if node not in absent or not self._is_plain(node):
                    send_open_on(request)
                elif self._small.is_coming(node):
                    self._join(request, node, who)
                else:
                    self._fetch(request, node, absent[node], who)
