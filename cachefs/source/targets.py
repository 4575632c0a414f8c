"""What a call on the source is about: a place, a name in a folder, or an open file."""

import contextlib
import errno
import os
from typing import NamedTuple

from cachefs.model import join
from cachefs.source.descriptors import DESCRIPTOR_FLAGS
from cachefs.source.paths import SAFE_OPEN, Moved, Paths, Place
from cachefs.source.source_file import SourceFile
from cachefs.system.syscalls import descriptor_path

_PASSED_FLAGS = DESCRIPTOR_FLAGS | os.O_DIRECTORY | os.O_DSYNC

# A file by its place, or by a descriptor if it may have none.
Target = Place | SourceFile


class NameIn(NamedTuple):
    folder: Place
    name: bytes


def path_of(about: object) -> bytes:
    """For the log. It is empty for anything but a place or a name."""
    if isinstance(about, NameIn):
        return join(about.folder.path, about.name)
    return about.path if isinstance(about, Place) else b""


def reach(paths: Paths, target: Target) -> contextlib.AbstractContextManager[int]:
    if isinstance(target, Place):
        return paths.at(target)
    return target.descriptor.borrowed(os.O_PATH)


def open_target(paths: Paths, target: Target, flags: int) -> int:
    how = os.O_PATH if flags & os.O_PATH else flags & _PASSED_FLAGS | SAFE_OPEN
    if isinstance(target, SourceFile):
        return target.run(lambda fd: os.open(descriptor_path(fd), how), os.O_PATH)
    try:
        return paths.open_unchecked(target, how)
    except OSError as error:
        if error.errno == errno.ENXIO:  # a FIFO or socket has taken its name
            raise Moved(target) from None
        raise
