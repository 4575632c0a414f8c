"""FUSE reports a last close only afterwards. What a job does next must not meet our descriptor."""

import mmap
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from reading.probes import opened
from rig.jobs import outcome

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


def writers_of(pids, path):
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    ours = [link for link in links if outcome(os.readlink, link) == str(path)]
    return [link for link in ours if getattr(outcome(os.lstat, link), "st_mode", 0) & 0o200]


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
