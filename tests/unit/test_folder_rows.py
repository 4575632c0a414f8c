"""A folder's rows are read only as far as a job has paid for, and say nothing of later names."""

import random
from types import SimpleNamespace

import pytest
import trio

from cachefs.cache.entry import ABSENT, READY
from cachefs.cache.folder_rows import FolderRows
from cachefs.cache.ledger import Ledger, Row

COUNT = 3000


async def call(function):
    return function()


@pytest.mark.parametrize("most", [10, COUNT])
def test_a_name_is_lacking_only_within_what_was_read(tmp_path, most):
    ledger, rows = Ledger(tmp_path), FolderRows()
    for number in range(1, COUNT + 1):
        ledger.save(Row(number, b"/nas/%04d" % number, 0, 0, 0, 0, 0, 0, chunks=bytes(8)))
    trio.run(rows.read, SimpleNamespace(ledger=ledger, call=call), b"/nas", most)
    ledger.close()
    assert (b"2999" in rows) == (most == COUNT)
    assert rows.lacks(b"0005.new") and not rows.lacks(b"0005") and not rows.lacks(b"2999")
    assert rows.lacks(b"2999.new") == (most == COUNT)


def test_each_name_gets_its_own_record_once_in_any_order(tmp_path):
    """Names that begin or end with one another lie side by side."""
    ledger, rows, shuffler = Ledger(tmp_path), FolderRows(), random.Random(1)
    names = [b"%d" % number for number in range(COUNT)] + [b"a" * n for n in range(1, 200)]
    files = {name: file for file, name in enumerate(names, 1)}
    for name, file in files.items():
        chunks = bytes([READY if file % 7 else ABSENT]) + file.to_bytes(16, "little")
        ledger.save(Row(file, b"/nas/" + name, 0, 1, 1, 0, 0, 0, name.ljust(68)[:68], 0, chunks))
    trio.run(rows.read, SimpleNamespace(ledger=ledger, call=call), b"/nas", len(names))
    ledger.close()
    for name in shuffler.sample(names, len(names)):
        file, is_same = files[name], shuffler.random() < 0.8
        assert name in rows and name + b"." not in rows
        taken = rows.take(name, (name if is_same else b"other").ljust(76), True)
        assert taken == ((file, file) if is_same and file % 7 else None)
        assert name not in rows and rows.take(name, name.ljust(76), True) is None
