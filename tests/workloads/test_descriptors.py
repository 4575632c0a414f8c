"""What a DataLoader does with descriptors, without the DataLoader."""

import os
import resource
import socket

from reading.probes import opened, read_all
from rig.mounts import wait_until


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def test_a_handle_works_after_the_process_that_opened_and_sent_it_has_gone(site, kit):
    at = site(kit, slow=False)
    for _ in ("cold", "warm"):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if (pid := os.fork()) == 0:
                try:
                    socket.send_fds(theirs, [b"x"], [os.open(at.seen / "big", os.O_RDONLY)])
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
            ours.settimeout(10)
            _, [fd], _, _ = socket.recv_fds(ours, 1, 1)
        with open(fd, "rb"):
            assert read_all(fd) == (kit / "big").read_bytes()


def test_an_open_for_each_record_leaks_no_descriptor_in_the_job_or_the_daemon(site, kit):
    at, data = site(kit, slow=False), (kit / "big").read_bytes()
    at.check("array.npy")  # a daemon's first large file opens a descriptor that stays
    ours, daemons = descriptors("self"), descriptors(at.mount.pid)
    for offset in range(0, len(data), 3000):
        with opened(at.seen / "big") as fd:
            assert os.pread(fd, 3000, offset) == data[offset : offset + 3000]
    assert descriptors("self") <= ours
    wait_until(lambda: descriptors(at.mount.pid) <= daemons, "the daemon to close its files")


def test_the_daemon_raises_its_own_soft_limit(mount):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    mounted = mount(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)))
    assert resource.prlimit(mounted.pid, resource.RLIMIT_NOFILE) == (hard, hard)
