"""The numbers of new cache files."""

from cachefs.cache.store import SHARD_BITS, Store


class Ids:
    """Owns which ids have been given out. Only the event loop calls it.

    An id names its shard, and a shard lies on one disk. So each disk fills one shard at a time, and
    all go on to new ones together, which keeps a newer file's id about the higher.
    """

    def __init__(self, store: Store, last_id: int) -> None:
        self._store = store
        # Each run starts shards of its own, so it never meets a crashed run's leftovers.
        self.end = max([last_id >> SHARD_BITS, *store.shards()]) + 1 << SHARD_BITS
        self._left: dict[int, range] = {}

    def take(self, count: int, size: int) -> range:
        """Up to `count` ids in one shard, for files of about `size` bytes in all."""
        disk = self._store.choose_disk(size)
        if not self._left.get(disk):
            self._open_shards()
        taken, self._left[disk] = self._left[disk][:count], self._left[disk][count:]
        self.end = max(self.end, taken.stop)
        return taken

    def skip(self, file: int) -> None:
        """An earlier daemon's handle has this id, which may have got neither a row nor a shard."""
        self.end = max(self.end, file + 1)

    def _open_shards(self) -> None:
        first, disks = -(-self.end >> SHARD_BITS), self._store.disk_count
        self._left = {
            shard % disks: range(shard << SHARD_BITS, shard + 1 << SHARD_BITS)
            for shard in range(first, first + disks)
        }
