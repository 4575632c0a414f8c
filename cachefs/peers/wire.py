"""What nodes say to each other. docs/formats.md describes it."""

import enum
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

from cachefs.model import CHUNK, Attrs, Identity
from cachefs.peers.key import Key
from cachefs.peers.ring import route_of
from cachefs.source.chunks import STRIPE_CHUNKS

VERSION = 3
URL = f"/cachefs/{VERSION}"
MAX_WANTS = 32
MAX_BATCH_BYTES = 4 * CHUNK
MAX_ASK_BYTES = 1 << 20
# The nodes' clocks may differ by this much.
VALID_SECONDS = 300


class Want(NamedTuple):
    """Bytes within one chunk of one version of a file. They are the same whenever they come."""

    path: bytes
    ino: int  # 0 where each client makes up its own
    size: int
    mtime: int
    ctime: int
    offset: int
    length: int

    @property
    def chunk(self) -> int:
        return self.offset // CHUNK

    @property
    def route(self) -> bytes:
        return route_of(self.path, self.chunk)

    @property
    def is_whole_file(self) -> bool:
        return self.length == self.size

    @property
    def is_whole_chunk(self) -> bool:
        return not self.offset % CHUNK and self.length == min(CHUNK, self.size - self.offset)

    def is_followed_by(self, other: "Want") -> bool:
        is_next = self[:5] == other[:5] and other.offset == self.offset + self.length
        is_whole = self.is_whole_chunk and other.is_whole_chunk
        return is_next and is_whole and other.chunk % STRIPE_CHUNKS > 0

    def is_of(self, attrs: Attrs) -> bool:
        return attrs.stamps == (self.size, self.mtime, self.ctime) and self.ino in (0, attrs.ino)


def http_range(run: Sequence[Want]) -> bytes:
    return b"bytes=%d-%d" % (run[0].offset, run[-1].offset + run[-1].length - 1)


class Ask(NamedTuple):
    """It wants whole files, or a run: chunks of a stripe, in order. None is a check of health."""

    tree: str
    sender: str
    sent: float  # by the wall clock
    who: Identity
    wants: Sequence[Want]
    only_stored: bool = False  # whole files that the peer lacks are not to be fetched

    def encode(self) -> bytes:
        wants = [(want.path.decode("latin-1"), *want[1:]) for want in self.wants]
        return json.dumps([*self[:4], wants, self.only_stored], separators=(",", ":")).encode()

    @classmethod
    def decode(cls, body: bytes) -> "Ask":
        """Raises ValueError."""
        try:
            tree, sender, sent, (uid, gid, groups), rows, only_stored = json.loads(body)
            who = Identity(int(uid), int(gid), tuple(map(int, groups)))
            wants = [Want(row[0].encode("latin-1"), *map(int, row[1:])) for row in rows]
            ask = cls(str(tree), str(sender), float(sent), who, wants, bool(only_stored))
        except (TypeError, AttributeError, LookupError, OverflowError, RecursionError) as error:
            raise ValueError(error) from None
        is_batch = len(wants) <= MAX_WANTS and all(want.is_whole_file for want in wants)
        is_run = all(itertools.starmap(Want.is_followed_by, itertools.pairwise(wants)))
        if not all(map(_is_sound, wants)) or not (is_batch or is_run):
            raise ValueError("it asks for something that no node would")
        if not all(0 <= number < 2**32 - 1 for number in (who.uid, who.gid, *who.groups)):
            raise ValueError("it names no user")
        return ask


def _is_sound(want: Want) -> bool:
    is_inside = b"\0" not in want.path and not {b"", b".", b".."} & set(want.path.split(b"/"))
    end = min(want.size, (want.chunk + 1) * CHUNK)
    return is_inside and 0 <= want.offset < want.offset + want.length <= end


class Verdict(enum.Enum):
    OK = "ok"
    PENDING = "pending"  # it is still fetching: ask again
    YOURS = "yours"  # nginx has failed over to the node that asked
    OTHER_TREE = "tree"
    EXPIRED = "expired"


class SourceLoad(NamedTuple):
    """How a node fares with the source: its link's `fetch_seconds` and `pace`."""

    fetch_seconds: float = 0.0
    pace: float = 0.0


class Answer(NamedTuple):
    """The body has the bytes of each want that has a digest here, in order."""

    verdict: Verdict
    digests: Sequence[int | None] = ()
    load: SourceLoad = SourceLoad()

    def encode(self, key: Key, ask_proof: bytes) -> bytes:
        digests = ("-" if digest is None else f"{digest:x}" for digest in self.digests)
        load = (f"{seconds:.3f}" for seconds in self.load)
        text = " ".join([self.verdict.value, *load, *digests]).encode()
        return key.prove("answer", ask_proof + text) + b" " + text

    @classmethod
    def decode(cls, header: bytes, key: Key, ask_proof: bytes) -> "Answer":
        """Raises ValueError, also unless a holder of the key gave it to this very question."""
        proof, _, text = header.partition(b" ")
        if not key.accepts("answer", ask_proof + text, proof):
            raise ValueError("it has no proof of the key")
        verdict, fetch_seconds, pace, *words = text.decode().split()
        digests = [None if word == "-" else int(word, 16) for word in words]
        return cls(Verdict(verdict), digests, SourceLoad(float(fetch_seconds), float(pace)))
