"""The globs of --bypass, --immutable and --protect."""

import os
import re
import warnings
from collections.abc import Sequence

import pathspec

from cachefs.model import join, relative_to

# Only a glob that matches every name matches this one.
_ANY_NAME = b"\1any\1name\1"


def _as_line(glob: str) -> str:
    glob = glob.removeprefix(".") if glob.startswith("./") else glob
    return "\\" + glob if glob.startswith("#") else glob


def _compile(lines: Sequence[str]) -> pathspec.GitIgnoreSpec:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of `re`, about sets such as [a&&b]
        return pathspec.GitIgnoreSpec.from_lines(lines)


def check(glob: str) -> None:
    """Raises ValueError, also for a glob that pathspec would silently drop or misread."""
    try:
        patterns = _compile([_as_line(glob)]).patterns
    except (re.error, ValueError) as error:
        reason = error.msg if isinstance(error, re.error) else "it is incomplete"
        raise ValueError(f"'{glob}' is not a glob: {reason}") from None
    if re.search(r"\[:[a-z]+:]", glob):
        raise ValueError(f"'{glob}' has a named class; write a range such as [0-9]")
    if re.search(r"(?<!\\)\{.*,.*}", glob):
        raise ValueError(f"'{glob}' has braces, which stand for themselves; give each glob apart")
    if all(pattern.include is None for pattern in patterns):
        raise ValueError(f"'{glob}' can match nothing; close each [, and write * for all files")


class Patterns:
    """Globs as in .gitignore. One that starts with a path in `roots` starts at the top."""

    def __init__(self, globs: Sequence[str], roots: Sequence[bytes]) -> None:
        lines = []
        for glob in globs:
            inner = (relative_to(os.fsencode(glob), root) for root in roots)
            found = next((path for path in inner if path is not None), None)
            if found is not None:
                glob = "/" + (os.fsdecode(found) or "*")
            lines.append(_as_line(glob))
        self._spec = _compile(lines) if lines else None

    def __bool__(self) -> bool:
        return self._spec is not None

    def match(self, path: bytes) -> bool:
        return self._spec is not None and self._spec.match_file(os.fsdecode(path))

    def match_all_in(self, folder: bytes) -> bool:
        """As in .gitignore, nothing under a folder that matches can be excepted."""
        names = folder.split(b"/") if folder else []
        above = [b"/".join(names[: depth + 1]) + b"/" for depth in range(len(names))]
        return any(map(self.match, [*above, join(folder, _ANY_NAME)]))
