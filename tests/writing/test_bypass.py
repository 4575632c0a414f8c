"""--bypass: files that another machine keeps writing."""

import os
import subprocess

import pytest

from reading.probes import noise, opened
from rig.mounts import wait_until

FLAGS = ("--ttl", "inf", "--bypass", "*.log", "--bypass", "**/sub/")


@pytest.fixture
def at(site, kit):
    """On the disk itself: the slow source keeps pages while a file is open, as NFS does."""
    return site(kit, *FLAGS, slow=False)


def test_a_bypassed_file_is_never_cached_and_its_neighbours_are(site, kit):
    at = site(kit, *FLAGS)
    for name, fetches in (("sub/inner", 2), ("big", 1)):
        at.warm(name, name)
        assert at.fetched() == fetches * (at.real / name).stat().st_size
    (at.seen / "sub/written").write_bytes(noise(1, 50_000))
    at.check("sub/written")
    assert [entry["cached_bytes"] for entry in at.mount.report("ls", at.seen / "sub")] == [0, 0]


def test_a_bypassed_file_always_shows_its_present_size_and_bytes(at):
    seen, real = at.seen / "sub/inner", at.real / "sub/inner"
    with opened(seen) as fd:
        for data in (b"shorter", b"SHORTER", b"longer than before", b""):
            os.pread(fd, 100, 0)
            real.write_bytes(data)
            assert os.pread(fd, 100, 0) == data
            assert os.fstat(fd).st_size == seen.stat().st_size == len(data)
            assert seen.read_bytes() == data
    (at.real / "small").rename(real)
    at.check("sub/inner")


def test_a_file_renamed_to_a_bypassed_name_is_bypassed(at):
    at.warm("small")
    (at.seen / "small").rename(at.seen / "small.log")
    (at.real / "small.log").write_text("written elsewhere")
    assert (at.seen / "small.log").read_text() == "written elsewhere"


def test_a_passed_through_file_opens_after_a_rename_to_a_bypassed_name(mount, kit):
    mounted = mount(*FLAGS, source=kit)
    data = (mounted / "big").read_bytes()
    wait_until(lambda: not mounted.status()["open_handles"], "the cold handle to go")
    with opened(mounted / "big"):
        (mounted / "big").rename(mounted / "big.log")
        same = (mounted / "big.log").read_bytes() == data
        assert same


def test_tail_follows_a_log_that_another_machine_writes(at, work):
    out, text = work / "tail.out", ""
    with (
        open(at.real / "train.log", "w", buffering=1) as log,
        open(out, "w") as sink,
        subprocess.Popen(["tail", "-f", "-s", "0.05", at.seen / "train.log"], stdout=sink) as tail,
    ):
        try:
            for epoch in range(3):
                log.write(f"epoch {epoch}\n")
                text += f"epoch {epoch}\n"
                wait_until(lambda text=text: out.read_text() == text, "tail to print the line")
        finally:
            tail.terminate()
