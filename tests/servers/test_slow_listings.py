"""A source on which the attributes of each listed name cost a call."""

import os

from cachefs.native.fast_path import list_folder
from reading.probes import opened


def test_a_page_ends_early_so_that_no_request_waits_for_thousands_of_calls(slow, source):
    names = [b"%03d" % number for number in range(100)]
    for name in names:
        (source / name.decode()).touch()
    with opened(slow(latency=0.005, no_readdirplus=True).path) as folder:
        pages = [page for page, _ in list_folder(folder, os.fstat(folder).st_dev, 0)]
    assert max(map(len, pages)) < len(names) / 2
    assert sorted(name for page in pages for name, _ in page) == names
