"""A handle is open here while another machine changes its file: one version, or an error."""

import os
import time

import pytest
from exports import NFS
from files import MIB, append, comes_to, noise, opened, read_afresh, read_all, same
from stage import CACHED

from rig.jobs import outcome

pytestmark = pytest.mark.on(mounters=CACHED)
OLD = noise("old", 5 * MIB)
MIDDLE, PATCH, LINE = 2 * MIB + 5, b"from elsewhere", b"one more record\n"


def overwrite(path):
    with opened(path, os.O_WRONLY) as fd:
        os.pwrite(fd, PATCH, MIDDLE)


def patched(data):
    return data[:MIDDLE] + PATCH + data[MIDDLE + len(PATCH) :]


def warm_data(site):
    site.put({"data": OLD})
    assert same(read_afresh(site.seen / "data"), OLD)
    return site.seen / "data"


def test_a_handle_never_mixes_the_old_middle_with_a_new_end(site):
    with opened(warm_data(site)) as fd:
        assert same(read_all(fd), OLD)
        overwrite(site.other / "data")
        append(site.other / "data", LINE)
        site.outlast_caches()
        got = outcome(os.pread, fd, 100, len(OLD)), outcome(os.pread, fd, len(PATCH), MIDDLE)
        versions = (b"", OLD[MIDDLE : MIDDLE + len(PATCH)]), (LINE, PATCH)
        assert any(got[0] in ("ESTALE", end) and got[1] in ("ESTALE", mid) for end, mid in versions)
        assert comes_to(patched(OLD) + LINE, read_afresh, site.seen / "data")


def test_an_overwrite_shows_though_a_stream_of_writes_here_hides_it(site):
    ours = b"ours" * 100
    with opened(warm_data(site), os.O_WRONLY) as fd:
        for number in range(60):
            os.write(fd, ours)
            if number == 45:
                overwrite(site.other / "data")
    wanted = patched(ours * 60 + OLD[60 * len(ours) :])
    assert comes_to(wanted, (site.real / "data").read_bytes)
    assert comes_to(wanted, read_afresh, site.seen / "data")


def test_a_reader_gets_the_last_line_of_a_log_that_is_rotated(site):
    site.warm("small")
    with opened(site.seen / "small") as fd:
        size = len(read_all(fd))
        time.sleep(1)
        append(site.other / "small", LINE)
        (site.other / "small").rename(site.other / "small.1")
        (site.other / "small").write_bytes(b"the next log\n")
        assert comes_to(LINE, os.pread, fd, 100, size)


@pytest.mark.on(protocols=NFS, mounters=CACHED)
def test_a_reader_gets_the_last_line_of_a_log_that_goes_or_an_error(site):
    """The server forgets a file with its last name. SMB refuses both while it is open."""

    def is_told(fd, size):
        return outcome(os.pread, fd, 100, size) in (LINE, "ESTALE", "EIO")

    site.warm("big", "small")
    with opened(site.seen / "big") as deleted, opened(site.seen / "small") as replaced:
        sizes = {fd: len(read_all(fd)) for fd in (deleted, replaced)}
        time.sleep(1)
        for name in ("big", "small"):
            append(site.other / name, LINE)
        (site.other / "big").unlink()
        (site.other / "empty").replace(site.other / "small")
        for fd, size in sizes.items():
            assert comes_to(True, is_told, fd, size)


def test_utime_shows_at_once_on_a_file_that_was_rewritten_under_a_reader(site):
    site.warm("small")
    with opened(site.seen / "small"):
        (site.other / "small").write_bytes(b"rewritten")
        os.utime(site.seen / "small", (1e9, 1e9))
        found = (site.seen / "small").stat()
        assert (found.st_mtime, found.st_size) == (1e9, len(b"rewritten"))
