"""Waiting for the native workers of src/engine/engine.h.

A method of `_native` submits an order and returns its ticket. The loop must claim that with
`when_done` or `outcome` before it next yields. Completions then arrive in batches.
"""

import array
import errno
from collections.abc import Callable
from typing import Any

import trio

from cachefs import meters
from cachefs.errors import os_error
from cachefs.native import _native

_DISK_HUNG = -1
_RETRY_SECONDS = 0.02

# It gets an order's error or None, and what the order's kind reports.
OnDone = Callable[[OSError | None, Any], None]

disk_age = _native.orders_disk_age
give_up_on_disk = _native.give_up_orders_on_disk


class DiskHung(OSError):
    """The call was not made, or is still under way. No later call runs until it has ended."""

    def __init__(self) -> None:
        super().__init__(errno.EIO, "the cache disk is not answering")


class _Orders:
    """Owns the tickets of the orders under way."""

    def __init__(self) -> None:
        self.on_done: dict[int, OnDone] = {}
        self.on_hang: dict[int, Callable[[], None]] = {}
        trio.lowlevel.spawn_system_task(self._collect, start())

    async def _collect(self, bell: int) -> None:
        while True:
            if _native.start_stranded_orders():
                await trio.lowlevel.wait_readable(bell)
            else:
                with trio.move_on_after(_RETRY_SECONDS):
                    await trio.lowlevel.wait_readable(bell)
            for ticket, code, result in _native.collect_orders():
                self.on_hang.pop(ticket, None)
                if on_done := self.on_done.pop(ticket, None):
                    on_done(_error_of(code), result)


_of_this_loop = trio.lowlevel.RunVar[_Orders | None]("orders", None)


def start() -> int:
    """Before the first order. The caller's identity counts as the daemon's from then on."""
    return _native.open_engine(array.array("d", meters.BUCKET_SECONDS).tobytes())


def when_done(ticket: int, on_done: OnDone, on_hang: Callable[[], None] | None = None) -> None:
    """The loop calls `on_done` once, and before that `on_hang` if the disk hangs under it."""
    if not (orders := _of_this_loop.get()):
        _of_this_loop.set(orders := _Orders())
    orders.on_done[ticket] = on_done
    if on_hang:
        orders.on_hang[ticket] = on_hang


async def outcome(ticket: int, afterwards: OnDone | None = None) -> Any:
    """What an order reports. It goes on if its caller leaves, or gets DiskHung.

    So `afterwards`, which is called when it is really done, frees what it borrows or brings.
    """
    ended = trio.Event()
    outcomes: list[tuple[OSError | None, Any]] = []

    def on_done(error: OSError | None, result: Any) -> None:
        outcomes.append((error, result))
        ended.set()
        if afterwards:
            afterwards(error, result)

    when_done(ticket, on_done, ended.set)
    await ended.wait()
    error, result = outcomes.pop() if outcomes else (DiskHung(), None)
    if error:
        raise error
    return result


def keep_off_disk(off: bool) -> None:
    """While it is off, an order that needs the cache disk ends with DiskHung."""
    orders = _of_this_loop.get()
    for ticket in _native.keep_orders_off_disk(off):
        if orders and (on_hang := orders.on_hang.pop(ticket, None)):
            on_hang()


def source_times() -> tuple[float, float]:
    """When the oldest of the workers' calls on the source began, or 0; and when the last ended."""
    return _native.source_times()


def meter_source_calls() -> None:
    counts, seconds = _native.take_source_calls()
    meters.source_calls.add(array.array("Q", counts), seconds)


def _error_of(code: int) -> OSError | None:
    return DiskHung() if code == _DISK_HUNG else os_error(code) if code else None
