"""A source on which the attributes of each listed name cost a call."""

import os

from cachefs.journal import FdStore, Journal
from cachefs.native.fast_path import list_folder
from cachefs.source.paths import Paths, Place, closing
from cachefs.source.scans import scan
from reading.probes import opened


def test_a_page_ends_early_so_that_no_request_waits_for_thousands_of_calls(slow, source):
    names = [b"%03d" % number for number in range(100)]
    for name in names:
        (source / name.decode()).touch()
    with opened(slow(latency=0.005, no_readdirplus=True).path) as folder:
        pages = [page for page, _ in list_folder(folder, os.fstat(folder).st_dev, 0)]
    assert max(map(len, pages)) < len(names) / 2
    assert sorted(name for page in pages for name, _ in page) == names


def test_a_listing_may_take_longer_than_the_timeout(mount, slow, source):
    names = {f"{number:03}" for number in range(300)}
    for name in names:
        (source / name).touch()
    nas = slow(latency=0.02, attr_timeout=60, no_readdirplus=True)
    assert set(os.listdir(mount("--source-timeout=4", source=nas.path).path)) == names


def test_pages_of_one_name_count_their_waits(slow, source):
    """Or the slowest of all sources would seem to bring a whole folder with each call."""
    for number in range(4):
        (source / str(number)).touch()
    nas = slow(latency=0.11, no_readdirplus=True)
    paths = Paths(bytes(nas.path), 1, Journal(), FdStore())
    with closing(paths.root):
        pages = list(scan(paths, list_folder, Place(None, b"", paths.first_attrs)))
    assert sum(waits for _, waits in pages) >= 4
