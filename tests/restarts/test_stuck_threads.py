"""What a killed daemon had begun can still be waiting in the kernel."""

import fcntl
import os
import signal
from pathlib import Path

from rig.jobs import Job
from rig.mounts import is_running, wait_until


def is_dropping_pages(notifier):
    waits = Path(f"/proc/{notifier}/task").glob("*/wchan")
    return any("folio" in path.read_text() for path in waits)


def test_a_write_goes_on_though_a_drop_of_its_page_waits_for_the_reply(mount, slow, source, stack):
    (source / "file").write_bytes(bytes(9000))
    mounted = mount(source=(nas := slow()).path, expect="took over|not answering")
    file = stack.enter_context((mounted / "file").open("r+b", buffering=0))
    fcntl.flock(file, fcntl.LOCK_EX)
    nas.hang("write")
    stack.callback(mounted.run, "unmount", "--force", mounted.path)  # or a failure would hang
    # A write of part of a page keeps it locked, and an unlock has the daemon drop the pages.
    writer = stack.enter_context(Job(os.pwrite, file.fileno(), b"part", 5))
    wait_until(lambda: nas.counters().faults, "the source to get the write")
    unlocker = stack.enter_context(Job(fcntl.flock, file.fileno(), fcntl.LOCK_UN))
    wait_until(lambda: is_dropping_pages(mounted.notifier()), "the notifier to wait for the page")
    os.kill(dead := mounted.pid, signal.SIGKILL)
    wait_until(lambda: mounted.adopt().pid != dead, "the next daemon")
    nas.heal()
    assert (writer.result(20), unlocker.result(20)) == (4, None)
    wait_until(lambda: not is_running(dead), "the last daemon to be gone")
    assert (source / "file").read_bytes()[5:9] == b"part"
    file.close()


def test_an_append_that_lands_after_the_next_daemon_has_started_is_made_once(mount, slow, source):
    (source / "log").touch()
    mounted = mount(source=(nas := slow()).path, expect="took over|not answering")
    nas.hang("write")
    with open(mounted / "log", "ab", buffering=0) as file, Job(file.write, b"line\n") as writer:
        wait_until(lambda: nas.counters().faults, "the source to get the write")
        calls = nas.counters().calls
        nas.set_link(latency=4)
        nas.heal()
        wait_until(lambda: nas.counters().calls > calls, "the write to set out")
        nas.set_link(latency=0)
        mounted.crash()
        assert writer.result() == 5
    assert (source / "log").read_bytes() == b"line\n"
