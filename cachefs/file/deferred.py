"""Open files whose `OpenFile` and `Handle` are made only if something asks for them."""

from collections.abc import Callable


class Deferred:
    """Owns how to make them, by node and by handle number. vfs/bulk.py has the only such files."""

    def __init__(self) -> None:
        self.by_node: dict[int, Callable[[], None]] = {}
        self.by_handle: dict[int, Callable[[], None]] = {}
        self._at_last_tick = self.by_node.copy()

    def add(self, node: int, handle: int, make: Callable[[], None]) -> None:
        """`make` must `remove` it first."""
        self.by_node[node] = self.by_handle[handle] = make

    def remove(self, node: int, handle: int) -> None:
        del self.by_node[node], self.by_handle[handle]

    def tick(self) -> None:
        """Make those that were there at the last tick, so that file/closer.py sees to them."""
        for node, make in self._at_last_tick.items():
            if self.by_node.get(node) is make:
                make()
        self._at_last_tick = self.by_node.copy()

    def make_all(self) -> None:
        while self.by_node:
            next(iter(self.by_node.values()))()
