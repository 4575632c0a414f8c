"""A folder's rows are read only as far as a job has paid for, and say nothing of later names."""

from types import SimpleNamespace

import pytest
import trio

from cachefs.cache.folder_rows import FolderRows
from cachefs.cache.ledger import Ledger, Row

COUNT = 3000


@pytest.mark.parametrize("most", [10, COUNT])
def test_a_name_is_lacking_only_within_what_was_read(tmp_path, most):
    async def call(function):
        return function()

    ledger, rows = Ledger(tmp_path), FolderRows()
    for number in range(1, COUNT + 1):
        ledger.save(Row(number, b"/nas/%04d" % number, 0, 0, 0, 0, 0, 0, chunks=bytes(8)))
    trio.run(rows.read, SimpleNamespace(ledger=ledger, call=call), b"/nas", most)
    ledger.close()
    assert (b"2999" in rows) == (most == COUNT)
    assert rows.lacks(b"0005.new") and not rows.lacks(b"0005") and not rows.lacks(b"2999")
    assert rows.lacks(b"2999.new") == (most == COUNT)
