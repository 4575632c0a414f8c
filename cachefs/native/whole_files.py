"""Many small files at once, without the interpreter's lock. Both calls block."""

from cachefs.model import Read
from cachefs.native import _native


def read(folder: int, files: list[tuple[bytes, int]]) -> list[Read | None]:
    """None for a file that failed, lies behind a symlink, or is no regular one of this size."""
    return _native.read_files(folder, tuple(files))


def write(folder: int, files: list[tuple[bytes, bytes]]) -> list[bool]:
    """Whether each new file was written whole."""
    return _native.write_files(folder, tuple(files))
