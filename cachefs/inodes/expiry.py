"""How long an answer from the source holds: for the TTL, or under --immutable until a flush.

A lock and a job's start end all answers early: what came before them is *in doubt*. The source's
client has a cache of its own, so a later answer may be just as old. It will do for a `stat`, as on
NFS. But a cached copy is opened only once the server itself has *vouched* for the file.
"""

import collections
import contextlib
import math
from collections.abc import Iterator

import trio

from cachefs.config import Config
from cachefs.inodes.immutable import Immutable
from cachefs.inodes.node import Directory, Node
from cachefs.inodes.states import State
from cachefs.inodes.table import InodeTable
from cachefs.model import NEVER
from cachefs.native.index import CURRENT, LASTING, NAMED, Index
from cachefs.source.source import Source

FOREVER = float(1 << 30)
# Stale answers should not outlast an outage.
_OUTAGE_SECONDS = 1.0
# For this long the kernel may remember a missing name. A flush must take each of those back.
NEGATIVE_SECONDS = 1.0
_SHORTEST_SECONDS, _YEARS_IN_SECONDS = 0.1, 1e8
_MOST_CLIENT_SECONDS = 60  # for which NFS keeps attributes by default


class Expiry:
    """Owns the times of doubt, and is the one judge of whether anything is still fresh.

    Attributes, names, listings, rights, delegations and the kernel's timeouts all ask it.
    """

    def __init__(
        self, config: Config, table: InodeTable, immutable: Immutable, index: Index, source: Source
    ) -> None:
        self._table, self._immutable, self._index = table, immutable, index
        self._devices, self._link = source.devices, source.link
        self._ttl, self._finite_ttl = config.ttl, config.delegation_seconds
        self._shared, self._has_bypass = config.shared, bool(config.bypass)
        self.has_immutable = immutable.is_used
        self._flushed = self._rights_voided = NEVER
        self._locks: list[float] = []  # when each was taken
        self._withheld = collections.Counter[Node]()
        self._job_began = self._doubted_before = trio.current_time()
        self._announce_doubt()

    @property
    def ttl(self) -> float:
        return self._finite_ttl

    def covers(self, folder: Directory) -> bool:
        """Whether all that is in a folder is immutable."""
        return self._immutable.covers(folder)

    def is_immutable(self, node: Node) -> bool:
        if not self.has_immutable:
            return False
        if isinstance(node, Directory):
            return self._immutable.covers(node)
        return node.parent is not None and all(
            map(self._immutable.matches, self._table.names(node))
        )

    # Attributes and names

    def holds(self, node: Node, asked: float) -> bool:
        """Whether what the source showed of a node at that time can still be trusted."""
        if trio.current_time() - asked < self._ttl and asked > self._doubted_before:
            return True
        return asked > NEVER and self.is_immutable(node)

    def is_listed(self, folder: Directory) -> bool:
        return folder.listed is not None and self.holds(folder, folder.listed)

    def is_vouched(self, node: Node) -> bool:
        """Whether the server has shown it since the last cause for doubt."""
        vouched, since = node.vouched, self._doubted_before
        if (seconds := self._vouch_seconds) < math.inf:
            since = max(since, trio.current_time() - seconds)
        return vouched > since or (vouched > NEVER and self.is_immutable(node))

    def must_wait(self, node: Node) -> bool:
        """Whether even an outage does not let its cached copy be opened.

        A lock's holder and a new job rely on seeing all that was done before.
        """
        is_unseen = node.checked <= self._job_began
        is_guarded = bool(self._locks) and node.vouched <= self._doubted_before
        return (is_unseen or is_guarded) and not self.is_immutable(node)

    def true_at(self, device: int, asked: float, from_server: bool) -> float:
        """The latest time at which an answer is sure to have been the server's."""
        return asked if from_server else asked - self._devices.cache_seconds(device)

    def note_first_seen(self, node: Node, asked: float, true_at: float) -> None:
        """A flush could not expire the nodes that were yet to be made."""
        vouched = asked if self.is_immutable(node) else true_at
        node.set_times(asked, NEVER if true_at < self._flushed else vouched)

    def expire(self, node: Node) -> None:
        """Have the server asked at the next lookup or open."""
        node.offer(0, CURRENT | NAMED | LASTING)
        node.set_times(NEVER, NEVER)
        if isinstance(node, Directory):
            node.end_probes_by(NEVER)

    def expire_all_of(self, node: Node) -> None:
        """The same for a folder's attributes and its listing too."""
        self.expire(node)
        if isinstance(node, Directory):
            node.expire_attrs()
            node.expire_listing()
            node.note_loss()

    def provisional_end(self, node: Node) -> float | None:
        """Until when bytes do that nobody could check. None under `--ttl inf` or --immutable."""
        seconds = self.delegation_seconds(node) if self.is_vouched(node) else self._finite_ttl
        if seconds >= _YEARS_IN_SECONDS:
            return None
        return trio.current_time() + max(self._ttl, _SHORTEST_SECONDS)

    # What the fast path and the kernel may keep

    def publish(self, node: Node, with_name: bool = False) -> None:
        """Let the fast path rely on a node's attributes and times, which are now in step."""
        if node not in self._withheld:
            lasts = self.has_immutable and not self._shared and self.is_immutable(node)
            self._index.offer(node, CURRENT | NAMED * with_name | LASTING * lasts)

    def withhold(self, node: Node) -> None:
        """Until a `release`, only Python answers for a node, and the kernel keeps no answer."""
        self._withheld[node] += 1
        node.offer(0, CURRENT)

    def release(self, node: Node) -> None:
        self._withheld -= collections.Counter([node])

    def publish_terms(self) -> None:
        """By these the fast path judges as `holds` and `is_vouched` do."""
        self._index.set_terms(self._ttl, self._doubted_before, self._vouch_seconds)

    def delegation_end(self, node: Node) -> float:
        """Until when it can be opened with no call on the source."""
        if node.checked > NEVER and self.is_vouched(node):
            return node.checked + self.delegation_seconds(node)
        return NEVER

    def delegation_seconds(self, node: Node) -> float:
        """On a shared mount a delegation also stands for rights, which end with the TTL."""
        return math.inf if not self._shared and self.is_immutable(node) else self._finite_ttl

    def kernel_timeouts(self, node: Node) -> tuple[float, float]:
        """How long the kernel may keep the node's name, and its attributes."""
        if node in self._withheld:
            return 0, 0
        state, left = node.state, self._time_left(node.checked)
        # A folder's name cannot be taken back from every kernel, so that is only ever lent.
        if node.checked > NEVER and self.is_immutable(node):
            left = min(self._ttl, FOREVER) if isinstance(node, Directory) else FOREVER
        # The kernel's names are common to all users, so on a shared mount it keeps none.
        name = 0 if self._shared or state is State.BYPASSED or self._table.spellings(node) else left
        if isinstance(node, Directory):
            lasts = node.attrs_checked > NEVER and self.covers(node)
            return name, FOREVER if lasts else self._time_left(node.attrs_checked)
        return name, left if state is State.STABLE else 0

    def negative_timeout(self, folder: Directory) -> float:
        """How long the kernel may take a name in this folder for missing."""
        may_keep = self.covers(folder) and not (self._shared or self._has_bypass)
        return min(self._ttl, NEGATIVE_SECONDS) if may_keep else 0

    # Rights, which end with the TTL under --immutable too

    def right_end(self, asked: float) -> float:
        return asked + self._finite_ttl if asked > self._rights_voided else NEVER

    def right_holds(self, asked: float) -> bool:
        return self.right_end(asked) > trio.current_time()

    def void_rights(self) -> None:
        """They may have changed anywhere: those on a folder reach all that is under it."""
        self._rights_voided = trio.current_time()
        self._index.clear_passes()

    # Causes for doubt

    def note_flush(self) -> None:
        self._flushed = trio.current_time()

    def note_new_job(self) -> None:
        self._job_began = trio.current_time()
        self._announce_doubt()
        if self._shared:
            self.void_rights()

    @contextlib.contextmanager
    def under_lock(self) -> Iterator[None]:
        """Meanwhile, the first open of each file and folder asks the server, as on NFS."""
        self._locks.append(since := trio.current_time())
        self._announce_doubt()
        try:
            yield
        finally:
            self._locks.remove(since)
            self._announce_doubt()

    def _announce_doubt(self) -> None:
        self._doubted_before = max([self._job_began, *self._locks])
        self.publish_terms()

    @property
    def _vouch_seconds(self) -> float:
        """An open on the source asks the server, however long its client keeps attributes."""
        is_long = self._devices.longest_cache_seconds > _MOST_CLIENT_SECONDS
        return max(self._ttl, _MOST_CLIENT_SECONDS) if is_long else math.inf

    def _time_left(self, checked: float) -> float:
        age = trio.current_time() - checked
        if age < self._ttl and checked > self._doubted_before:
            return min(self._ttl - age, FOREVER)
        return min(self._ttl, _OUTAGE_SECONDS) if self._link.problem else 0
