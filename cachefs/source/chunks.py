"""What the source and the peers have in common as origins of a file's chunks."""

from typing import NamedTuple

from cachefs.errors import SourceChanged
from cachefs.model import CHUNK, Attrs

# In a group of nodes, a large file is owned in stripes of this many chunks.
STRIPE_CHUNKS = (4 << 20) // CHUNK


class Arrival(NamedTuple):
    block: memoryview  # see native/runs.py
    digests: list[int]  # of each chunk in it; of the first and last, if it will not be stored


class Changed(SourceChanged):
    """The file has other stamps than those asked for. The `arrival` came before those."""

    def __init__(self, found: Attrs, arrival: Arrival | None = None) -> None:
        super().__init__()
        self.found, self.arrival = found, arrival
