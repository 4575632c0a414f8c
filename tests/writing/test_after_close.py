"""FUSE reports a last close only afterwards. What a job does next must not meet our descriptor."""

import mmap
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from reading.probes import opened
from rig.jobs import Job, outcome
from rig.mounts import settle, wait_until

PROGRAM = Path(shutil.which("true")).read_bytes()


@pytest.mark.parametrize("by", ["source", "mount"])
@pytest.mark.parametrize(
    ("access", "mode"), [(os.O_WRONLY, 0o755), (os.O_RDWR, 0o555), (os.O_WRONLY, 0o644)]
)
def test_a_program_runs_as_soon_as_it_is_closed(mount, source, by, access, mode):
    mounted = mount()
    folder, outcomes = source if by == "source" else mounted.path, set()
    for number in range(40):
        with opened(mounted / f"p{number}", access | os.O_CREAT) as fd:
            os.fchmod(fd, mode)
            os.write(fd, PROGRAM)
        if not mode & 0o111:
            (folder / f"p{number}").chmod(0o755)
        outcomes.add(outcome(subprocess.call, folder / f"p{number}"))
    assert outcomes == {0}


def test_on_smb_the_server_has_no_open_file_once_close_returns(mount, slow):
    nas = slow(kind="cifs")
    mounted = mount(source=nas.path)
    for number in range(20):
        (mounted / f"f{number}").write_bytes(b"data")
        assert writers_of(mounted.processes(), nas.path / f"f{number}") == []


def descriptors_of(pids, path):
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    return [link for link in links if outcome(os.readlink, link) == str(path)]


def writers_of(pids, path):
    ours = descriptors_of(pids, path)
    return [link for link in ours if getattr(outcome(os.lstat, link), "st_mode", 0) & 0o200]


@pytest.fixture
def shards(source):
    names = [f"set{number}/{number}" for number in range(5)]
    for number, name in enumerate(names):
        (source / name).parent.mkdir()
        (source / name).write_bytes(bytes([number]) * (24 << 20))
        os.link(source / name, source / f"link{number}")
    settle(source)
    return names


def peek(path, times=1):
    """Of a large file, which the daemon then keeps for the next open."""
    for turn in range(times):
        with opened(path) as fd:
            assert os.pread(fd, 1, turn << 21) == bytes([int(path.name)])


def stream_a_part(path):
    """The kernel may report this close only once its own read-ahead has been answered."""
    with opened(path) as fd:
        for _ in range(2 + 2 * int(path.name)):
            assert len(os.read(fd, 1 << 20)) == 1 << 20


def peek_and_meet_another_name(path):
    peek(path, 3)
    (path.parent.parent / f"link{path.name}").stat()


def open_files_at(nas, change, work, path):
    """How many the server has when the work's change reaches it."""
    nas.reset()
    nas.hang(change)
    with Job(work, path) as job:
        wait_until(lambda: nas.counters().faults, "the change to reach the server")
        held = nas.counters().open_files
        nas.heal()
        job.result()
    return held


@pytest.mark.parametrize("use", [peek, stream_a_part, peek_and_meet_another_name])
@pytest.mark.parametrize("change", ["rename", "link", "rmdir"])
def test_a_closed_file_is_not_in_the_way_of_a_change(mount, slow, shards, change, use):
    """SMB moves no folder with an open file in it, and opens a file by one name at a time. NFS
    keeps an unlinked file in its folder while it is open.
    """
    nas = slow(kind="nfs" if change == "rmdir" else "cifs", bandwidth=100e6, latency=0.001)
    mounted = mount(source=nas.path)

    def work(path):
        use(path)
        if change == "rmdir":
            shutil.rmtree(path.parent)
        else:
            getattr(os, change)(path.parent if change == "rename" else path, f"{path.parent}.new")

    for name in shards:
        assert not open_files_at(nas, change, work, mounted / name)


def test_a_file_that_was_read_after_its_unlink_is_not_in_the_way_of_rmdir(mount, slow, shards):
    """Its close cancels what is being read ahead, but a call on the server runs to its end."""
    nas = slow(kind="nfs", bandwidth=10e6)
    mounted = mount(source=nas.path)

    def work(path):
        with opened(path) as fd:
            path.unlink()
            for _ in range(3 + 8 * int(path.name)):
                assert len(os.read(fd, 128 << 10)) == 128 << 10
        path.parent.rmdir()

    for name in shards:
        assert not open_files_at(nas, "rmdir", work, mounted / name)


def test_on_smb_a_file_that_was_opened_once_is_not_kept_from_other_machines(mount, slow, shards):
    """Kept for its next open, each would be held for two seconds."""
    nas = slow(kind="cifs")
    mounted = mount(source=nas.path)

    def is_let_go(name):
        peek(mounted / name)
        time.sleep(1)
        return not descriptors_of(mounted.processes(), nas.path / name)

    assert any(map(is_let_go, shards))


@pytest.mark.parametrize("meanwhile", ["nothing", "a pause", "a crash", "an unlink"])
def test_a_close_that_is_not_the_last_leaves_the_handle_working(mount, source, meanwhile):
    mounted = mount(expect="took over")
    with opened(mounted / "program", os.O_RDWR | os.O_CREAT) as fd:
        os.write(fd, PROGRAM)
        with opened(source / "program") as real, mmap.mmap(fd, 0) as mapped:
            os.close(os.dup(fd))
            {
                "nothing": lambda: None,
                "a pause": lambda: time.sleep(0.2),
                "a crash": mounted.crash,
                "an unlink": (source / "program").unlink,
            }[meanwhile]()
            os.write(fd, b"tail")
            os.close(os.dup(fd))
            mapped[4:8] = b"head"
            mapped.flush()
            assert os.read(real, 1 << 24) == PROGRAM[:4] + b"head" + PROGRAM[8:] + b"tail"
