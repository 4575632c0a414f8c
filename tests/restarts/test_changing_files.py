"""The daemon dies while a job reads a file that another machine is still writing."""

import os
import time

import pytest

from core.states import EXPIRING, outwait_ttl
from reading.probes import opened
from rig.jobs import outcome
from rig.mounts import SETTLE_SECONDS, settle


@pytest.mark.parametrize("change", ["append", "rewrite"])
@pytest.mark.parametrize("has_rested", [False, True], ids=["changing", "at rest"])
def test_what_a_handle_read_before_tells_an_append_from_a_rewrite(
    mount, source, has_rested, change
):
    """Nothing of the file is cached, so only the journal knows what that was."""
    mounted = mount(*EXPIRING, "--no-fill", expect="took over|changed")
    (source / "log").write_bytes(b"first")
    with opened(mounted / "log") as fd:
        assert os.read(fd, 100) == b"first"
        if not has_rested:
            mounted.crash()
            os.fstat(fd)
        settle(source)
        assert os.read(fd, 100) == b""
        if has_rested:
            mounted.crash()
        with open(source / "log", "ab" if change == "append" else "r+b") as log:
            log.write(b" and more")
        outwait_ttl()
        expected = [b" and more"] if change == "append" else [b"", "ESTALE"]
        assert outcome(os.read, fd, 100) in expected


def test_a_file_is_not_cached_any_sooner(mount, source):
    mounted = mount(expect="took over")
    (source / "log").write_bytes(b"first")
    with opened(mounted / "log") as fd:
        mounted.crash()
        assert os.read(fd, 100) == b"first"
        is_cached = mounted.status()["cached_bytes"] > 0
        assert not is_cached or time.time() - (source / "log").stat().st_ctime > SETTLE_SECONDS
