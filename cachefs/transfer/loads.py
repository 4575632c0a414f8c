"""A chunk on its way."""

import trio

MAX_SHARING = 32
# The kernel's reads ahead can overtake each other by this much.
OVERTAKING_BYTES = 256 << 10
_BATCH_SECONDS = 0.05


class Stripe:
    """Loads that set out together once each has room, so that a peer is asked only once."""

    def __init__(self) -> None:
        self._awaited: set[int] = set()
        self._is_complete = trio.Event()

    def expect(self, index: int) -> None:
        self._awaited.add(index)

    def go_without(self, index: int) -> None:
        self._awaited.discard(index)
        if not self._awaited:
            self._is_complete.set()

    async def join(self, index: int) -> None:
        self.go_without(index)
        # One of the others may be held up by a change, which waits for us.
        with trio.move_on_after(_BATCH_SECONDS):
            await self._is_complete.wait()


class Load:
    """Owns the outcome of fetching one chunk. All who want the chunk share it."""

    def __init__(self, stripe: Stripe | None = None) -> None:
        self.stripe, self.scope = stripe, trio.CancelScope()
        self.arrived, self.finished = trio.Event(), trio.Event()
        self.data: bytes | None = None
        self.error: OSError | None = None
        self.had_no_room = False
        self.sharing = MAX_SHARING  # how many chunks may share its check: see window.py

    def limit_sharing(self, most: int) -> None:
        self.sharing = min(self.sharing, most)

    def deliver(self, data: bytes | None) -> None:
        self.data = data

    def fail(self, error: OSError) -> None:
        self.error = error.with_traceback(None)

    def refuse(self) -> None:
        self.had_no_room = True

    def finish(self) -> None:
        self.arrived.set()
        self.finished.set()

    def raise_error(self) -> None:
        if self.error:
            raise OSError(*self.error.args)
