"""Measures time in which something was going on, however many at once."""

import time


class Stopwatch:
    """Owns the total time in which at least one caller was inside it."""

    def __init__(self) -> None:
        self._inside, self._since, self._earlier = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._earlier + (time.monotonic() - self._since if self._inside else 0)

    def add(self, seconds: float) -> None:
        """Time in which something else was going on. It may overlap what was counted."""
        self._earlier += seconds

    def __enter__(self) -> None:
        if not self._inside:
            self._since = time.monotonic()
        self._inside += 1

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._earlier += time.monotonic() - self._since
