"""The pause of a chore that runs all the time. Waking costs an idle daemon more than any chore."""

import math

import trio


async def tick(seconds: float) -> None:
    """Sleep about so long. Chores whose periods divide each other wake together."""
    await trio.sleep_until(math.ceil(trio.current_time() / seconds + 0.5) * seconds)
