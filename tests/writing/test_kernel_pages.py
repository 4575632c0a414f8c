"""A page that the kernel drops and reads again during a write would lose that write."""

import mmap
import multiprocessing
import os

import pytest

from reading.probes import noise, opened
from rig.mounts import wait_until

FORK = multiprocessing.get_context("fork")


def keep_opening(path, opens):
    while True:
        with opened(path) as fd:
            os.fstat(fd)
            os.pread(fd, 8, 0)
        opens.value += 1


@pytest.mark.parametrize("start", ["cold", "warm", "still changing"])
def test_a_mapping_shows_each_write_while_others_open_and_read(anywhere, kit, start):
    at = anywhere(kit)
    if start == "still changing":
        (kit / "small").write_bytes(noise(1, 20_000))
    if start == "warm":
        at.warm("small")
    assert lost_writes(at.seen / "small") == []


def lost_writes(path):
    opens, lost = FORK.RawValue("q"), []
    others = [FORK.Process(target=keep_opening, args=(path, opens)) for _ in range(2)]
    with (
        opened(path, os.O_RDWR) as fd,
        mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapping,
    ):
        try:
            for other in others:
                other.start()
            wait_until(lambda: opens.value, "the others to read")
            for number in range(400):
                os.pwrite(fd, b"%08d" % number, 0)
                if mapping[:8] != b"%08d" % number:
                    lost.append(number)
        finally:
            for other in others:
                other.kill()
                other.join()
    return lost


def test_a_handle_on_a_still_changing_file_sees_an_overwrite_made_elsewhere(anywhere, kit):
    at = anywhere(kit)
    (at.real / "new").write_bytes(b"first")
    with opened(at.seen / "new") as fd:
        assert os.pread(fd, 5, 0) == b"first"
        (at.real / "new").write_bytes(b"other")
        assert os.pread(fd, 5, 0) == b"other"


@pytest.mark.parametrize("flags", [(), ("--shared",)], ids=["own", "shared"])
def test_an_idle_writer_hides_no_overwrite_of_a_still_changing_file(anywhere, kit, flags):
    at = anywhere(kit, *flags)
    (at.real / "new").write_bytes(b"first")
    with opened(at.seen / "new", os.O_RDWR) as fd:
        assert os.pread(fd, 5, 0) == b"first"
        (at.real / "new").write_bytes(b"other")
        os.utime(at.real / "new", (1, 1))  # two writes within one clock tick share their stamps
        assert (at.seen / "new").read_bytes() == b"other"


def test_before_linux_6_6_a_bypassed_file_keeps_each_write_while_others_open_it(mount, kit, work):
    (work / "sitecustomize.py").write_text(
        "from cachefs.fuse import session\nsession._DIRECT_IO_ALLOW_MMAP = 0"
    )
    made = mount("--bypass=small", source=kit, env=os.environ | {"PYTHONPATH": str(work)})
    assert lost_writes(made / "small") == []
    with opened(made / "small", os.O_RDWR) as fd:
        os.pwrite(fd, b"first", 0)
        assert (made / "small").read_bytes()[:5] == b"first"
        with open(kit / "small", "r+b") as outside:
            outside.write(b"other")
        os.utime(kit / "small", (1, 1))  # two writes within one clock tick share their stamps
        assert (made / "small").read_bytes()[:5] == b"other"
