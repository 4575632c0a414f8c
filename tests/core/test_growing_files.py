"""The kernel pads a file's last page with zeros. No reader may see them once the file has grown."""

import contextlib
import mmap
import os
import signal
import time

import pytest

from reading.probes import opened
from rig.jobs import Job
from rig.mounts import MIB, settle, stopped

TTL, LINE = 0.05, b"one more line\n"
# Those whose replies tell the kernel a file's size.
CALLS = {
    "fstat": lambda path, fd: os.fstat(fd),
    "stat": lambda path, fd: os.stat(path),
    "listing": lambda path, fd: os.listdir(path.parent),
    "chmod": lambda path, fd: os.fchmod(fd, 0o600),
    "link": lambda path, fd: os.link(path, path.with_name(f"link{time.monotonic_ns()}")),
}


@pytest.fixture(params=["at rest", "still changing"])
def log(request, source):
    """The kernel drops its pages one by one, so with many the last one stays a while."""
    (source / "log").write_bytes(b"x" * (12 * MIB + 100))
    if request.param == "at rest":
        settle(source)
    return source / "log"


def _append(log):
    """Returns the old size, once the new one has to show."""
    with log.open("ab", buffering=0) as outside:
        size = outside.tell()
        outside.write(LINE)
    time.sleep(TTL)
    return size


def _first_bytes_from(fd, offset):
    """Unlike a read, sendfile never asks for the size, so it only sees what other calls bring."""
    reader, writer = os.pipe()
    while not os.sendfile(writer, fd, offset, 100):
        pass
    return os.read(reader, 100)


def test_a_reader_gets_an_append_whichever_call_brings_the_new_size(mount, log):
    path = mount(f"--ttl={TTL}", "--no-passthrough") / "log"
    with opened(path, os.O_RDWR) as fd:
        for name, call in [*CALLS.items()] * 3:
            size = len(os.pread(fd, 16 * MIB, 0))
            with Job(_first_bytes_from, fd, size) as reader:
                _append(log)
                call(path, fd)
                os.fstat(fd)
                assert reader.result(30) == LINE, name


def test_the_read_that_finds_an_append_gets_it(mount, log):
    """The kernel ignores the reply to that read's question, because a drop has come between."""
    with opened(mount(f"--ttl={TTL}", "--no-passthrough") / "log", os.O_RDWR) as fd:
        os.pread(fd, 16 * MIB, 0)
        for _ in range(5):
            assert os.pread(fd, 100, _append(log) - 1)[1:] == LINE


def test_the_next_daemon_shows_no_size_before_the_drop_either(mount, log):
    mounted = mount(f"--ttl={TTL}", "--no-passthrough", expect="took over")
    with opened(mounted / "log", os.O_RDWR) as fd:
        size = len(os.pread(fd, 16 * MIB, 0))
        with Job(_first_bytes_from, fd, size) as reader, contextlib.ExitStack() as stack:
            _append(log)
            with stopped(mounted.notifier()):
                asker = stack.enter_context(Job(os.fstat, fd))
                assert not asker.ends_within(0.3)
                os.kill(mounted.pid, signal.SIGKILL)
                assert not asker.ends_within(1.5)
            assert asker.result().st_size == size + len(LINE)
            assert reader.result(30) == LINE


def test_a_truncation_that_finds_an_append_keeps_its_size_and_a_mapped_write(mount, log):
    mounted, size = mount("--ttl=inf", "--no-passthrough"), log.stat().st_size
    with opened(mounted / "log", os.O_RDWR) as fd, mmap.mmap(fd, 1) as mapping:
        mapping[0] = 1
        _append(log)
        with stopped(mounted.notifier()):
            os.ftruncate(fd, size - 10)
        assert os.fstat(fd).st_size == size - 10
        assert os.pread(fd, 100, size - 20) == b"x" * 10
    assert log.read_bytes()[:2] == b"\1x"


PADDING_CLIENT = """
from cachefs.source import source_file

def read_fully(fd, offset, size, read=source_file.read_fully, known=[]):
    data = read(fd, offset, size)
    known.append(len(data))
    return data[: known[-2:][0]].ljust(len(data), bytes(1))

source_file.read_fully = read_fully
"""


def test_padding_from_the_sources_own_client_is_not_passed_on(mount, source, work):
    """NFS can give it to the read during which it learns the new size. This client always does."""
    (work / "sitecustomize.py").write_text(PADDING_CLIENT)
    mounted = mount("--ttl=inf", env=os.environ | {"PYTHONPATH": str(work)})
    (source / "log").write_bytes(LINE)
    with opened(mounted / "log") as fd:
        assert os.pread(fd, 100, 0) == LINE
        _append(source / "log")
        assert os.pread(fd, 100, 0) == LINE * 2


def test_an_append_with_zeros_of_its_own_is_fetched_about_once(mount, slow, source):
    nas, tail = slow(), (b"y" * 4095 + bytes(1)) * 2048
    mounted = mount("--ttl=inf", source=nas.path)
    (source / "log").write_bytes(LINE)
    with opened(mounted / "log") as fd:
        assert os.read(fd, 100) == LINE
        with open(source / "log", "ab") as outside:
            outside.write(tail)
        assert b"".join(iter(lambda: os.read(fd, MIB // 8), b"")) == tail
    assert nas.counters().read_bytes < 1.2 * len(tail)
