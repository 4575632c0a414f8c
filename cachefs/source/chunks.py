"""What the source and the peers have in common as origins of a file's chunks."""

from cachefs.errors import SourceChanged
from cachefs.model import CHUNK, Attrs

# In a group of nodes, a large file is owned in stripes of this many chunks.
STRIPE_CHUNKS = (4 << 20) // CHUNK


class Changed(SourceChanged):
    """The file has other stamps than those asked for. `data` was read before they were seen."""

    def __init__(self, found: Attrs, data: bytes = b"") -> None:
        super().__init__()
        self.found, self.data = found, data
