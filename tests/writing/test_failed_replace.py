"""The SMB client deletes a rename's target, tries again, and may fail once more."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cachefs.source import protected
from cachefs.source.paths import Paths


@pytest.fixture
def protector(tmp_path):
    journal = SimpleNamespace(save=lambda *_: None, load=lambda *_: None)
    fd_store = SimpleNamespace(inherit=lambda _: None, hold=lambda *_: None)
    paths = Paths(os.fsencode(tmp_path), 8, journal, fd_store)
    yield protected.Protector(paths, count=3, age=3600), paths.root
    os.close(paths.root)


@pytest.mark.parametrize("left", [None, b"old", b"new"])
def test_a_replace_that_fails_loses_no_version(tmp_path, protector, left):
    protector, folder = protector
    path = tmp_path / "model"
    path.write_bytes(b"old")

    def fail():
        if left != b"old":
            path.unlink()
        if left == b"new":
            path.write_bytes(left)
        raise OSError(errno.EACCES, "refused")

    def replace():
        with protector.keeping(folder, b"model", "replaced"):
            fail()

    # In a thread, as in the daemon, since it sets its thread's umask.
    with ThreadPoolExecutor(1) as thread, pytest.raises(PermissionError):
        thread.submit(replace).result()
    assert path.read_bytes() == (left or b"old")
    assert [kept.size for kept in protector.find(b"model")] == ([3] if left == b"new" else [])
