"""The interfaces that the C code implements."""

import os
import time
from collections.abc import Iterator

from cachefs.cache.batch import Read, WholeFiles
from cachefs.cache.leases import Counters, Leases, LeaseState
from cachefs.fastpath import _native
from cachefs.storage.source_tree import Page


class NativeLeases(Leases):
    refusal = 0  # the errno with which the kernel refused passthrough

    def __init__(self) -> None:
        super().__init__()
        self.ended = os.eventfd(0)  # turns readable when the kernel ends the connection

    def start(self, device: int, socket: int, data_folder: int, descriptors: int) -> None:
        # A thread waits while the cache disk reads, so there are more of them than cores.
        threads = min(32, max(4, 2 * len(os.sched_getaffinity(0))))
        _native.start(device, socket, self.ended, data_folder, threads, descriptors)

    def stop(self) -> None:
        _native.stop()

    def try_passthrough(self, device: int, file: int) -> None:
        """Turn passthrough on if the kernel takes a file of the cache disk for it."""
        self.refusal = _native.try_passthrough(device, file)
        self.passthrough = not self.refusal

    def take_payload(self, token: bytes) -> bytes:
        """The data of a relayed write. Call it exactly once for each."""
        return _native.take_payload(token)

    def grant(
        self, node: int, file: int, packed: bytes, flags: int, chunks: bytearray | None
    ) -> bool:
        return _native.grant(node, file, packed, flags, chunks)

    def revoke(self, file: int) -> bool:
        return _native.revoke(file)

    def withdraw(self, file: int) -> None:
        _native.withdraw(file)

    def forget(self, node: int) -> None:
        _native.forget(node)

    def state(self, node: int) -> LeaseState:
        return LeaseState(*_native.state(node))

    def open(self, node: int) -> int:
        return _native.open(node)

    def owe(self, node: int, size: int) -> int:
        return _native.owe(node, size)

    def node_of(self, fh: int) -> int:
        return _native.node_of(fh)

    def take_use(self, file: int) -> float:
        return _native.take_use(file)

    def take_uses(self) -> list[tuple[int, float]] | None:
        return _native.take_uses()

    def open_files(self) -> list[int]:
        return _native.open_files()

    def take_passed(self) -> list[int]:
        return _native.take_passed()

    def counters(self) -> Counters:
        return Counters(*_native.counters())

    def offer_names(self, folder: int, names: list[tuple[bytes, int]], seconds: float) -> None:
        _native.offer_names(folder, names, time.monotonic() + seconds)

    def take_back_name(self, folder: int, name: bytes) -> int:
        return _native.take_back_name(folder, name)

    def take_busy_folders(self) -> list[tuple[int, int]]:
        return _native.take_busy_folders()


class NativeWholeFiles(WholeFiles):
    def read_files(self, folder: int, files: list[tuple[bytes, int]]) -> list[Read | None]:
        return _native.read_files(folder, tuple(files))

    def write_files(self, folder: int, files: list[tuple[bytes, bytes]]) -> list[bool]:
        return _native.write_files(folder, tuple(files))


def list_folder(folder: int, device: int, number: int) -> Iterator[Page]:
    """A `Lister` that examines every entry on the folder's own device."""
    while page := _native.list_folder(folder, device, number):
        yield page
