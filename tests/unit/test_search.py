"""The search for a moved file, while another machine goes on renaming."""

import os
import time

import pytest

from cachefs.journal import FdStore, Journal
from cachefs.source.paths import Paths, Place
from cachefs.source.search import search


@pytest.mark.parametrize(
    ("renames", "now_at"),
    [
        ([("b", "c")], "c/deep/file"),
        ([("b/deep/file", "a/other")], "a/other"),
        ([("b", "c"), ("a", "b")], "c/deep/file"),
        ([("b/deep", "a/deep")], "a/deep/file"),
    ],
)
def test_a_rename_during_the_search_does_not_hide_a_file(tmp_path, monkeypatch, renames, now_at):
    for folder in "a", "b/deep":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "b/deep/file").touch()
    paths = Paths(bytes(tmp_path), 1, Journal(), FdStore())
    lost = Place(None, b"a/file", paths.stat(paths.root, b"b/deep/file"))
    open_path, due = paths.open_path, list(renames)

    def open_after_renames(path, flags):
        while path == b"b" and due:
            time.sleep(0.02)  # a tick of the file system's clock
            os.rename(*(tmp_path / name for name in due.pop(0)))
        return open_path(path, flags)

    monkeypatch.setattr(paths, "open_path", open_after_renames)
    assert search(paths, [lost]) == {lost: now_at.encode()}
    os.close(paths.root)
