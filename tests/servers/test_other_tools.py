"""What rsync and pjdfstest expect of a folder, and errors that must name their folder."""

import errno
import os
import socket
import struct
import subprocess

import pytest

from admin.adminkit import ALICE, CAROL, ROOT, attempt, refusal
from reading.probes import describe, opened, run

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def test_rsync_copies_the_attributes_of_a_file_with_capabilities(anywhere, kit, work):
    os.setxattr(kit / "sub/inner", "security.capability", NET_RAW)
    os.setxattr(kit / "sub/inner", "user.note", b"kept")
    seen = anywhere(kit).seen / "sub"
    run("rsync", "-aX", f"{seen}/", work / "copy")
    assert os.getxattr(work / "copy/inner", "user.note") == b"kept"
    assert describe(work / "copy", times=False) == describe(seen, times=False)


def test_rsync_preallocates(anywhere, kit):
    copy = ["rsync", "--preallocate", kit / "big", anywhere(kit).seen / "copy"]
    done = subprocess.run(copy, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert (kit / "copy").read_bytes() == (kit / "big").read_bytes()


def test_a_fifos_mode_holds_on_a_shared_mount(anywhere, kit):
    def opens(user):
        command = ["sh", "-c", ': <> "$0"', pipe]
        done = subprocess.run(command, capture_output=True, timeout=60, **user.options)
        return done.returncode == 0

    pipe = anywhere(kit, "--shared").seen / "pipe"
    os.mkfifo(pipe, 0o600)
    os.chown(pipe, ALICE.uid, ALICE.gid)
    assert (opens(ALICE), opens(CAROL)) == (True, False)
    with opened(pipe, os.O_RDWR | os.O_NONBLOCK) as held:
        assert not opens(CAROL)
        pipe.write_bytes(b"still one pipe")
        assert os.read(held, 100) == b"still one pipe"
    pipe.chmod(0o066)
    assert (opens(ALICE), opens(CAROL)) == (False, True)


def test_a_fifo_or_socket_shows_to_all_and_opens_for_nobody_whom_the_source_refuses(mount, source):
    """Any descriptor of a FIFO can be opened again through /proc, so each takes both rights."""
    steps = []
    for mode in (0o600, 0o604, 0o602, 0o066):
        pipe, plug = f"pipe{mode:o}", f"socket{mode:o}"
        os.mkfifo(source / pipe)
        with socket.socket(socket.AF_UNIX) as link:
            link.bind(str(source / plug))
        for name in (pipe, plug):
            os.chown(source / name, ALICE.uid, ALICE.gid)
            (source / name).chmod(mode)
        steps += [("stat", pipe), ("open", pipe, os.O_RDWR)]
        steps += [("stat", plug), ("connect", plug)]
    made = mount("--shared")
    for user in (ROOT, ALICE, CAROL):
        assert attempt(user, made.path, *steps) == attempt(user, source, *steps)
    ways = [os.O_RDONLY, os.O_WRONLY, os.O_PATH]
    ways_in = [("open", pipe, flags) for pipe in ("pipe604", "pipe602") for flags in ways]
    ways_in += [("open", "socket604", os.O_PATH), ("openat2", "pipe600")]
    assert set(attempt(CAROL, made.path, *ways_in)) == {"EACCES"}
    assert attempt(ALICE, made.path, ("openat2", "pipe600")) == [None]


@pytest.mark.parametrize("command", ["warm", "pin"])
def test_a_folder_that_cannot_be_read_is_named(machine, as_user, command):
    site = machine("--shared")
    (site.real / "sub/closed").mkdir()
    site.nas.fail(errno.EACCES, "readdir", match="/closed")
    (site.real / "private/closed").mkdir(parents=True)
    (site.real / "private").chmod(0o700)
    for asked in ("sub/closed", "sub"):
        assert "closed: Permission denied" in refusal(command, site.seen / asked)
    for asked in ("private", "private/closed"):
        said = refusal("warm", site.seen / asked, **as_user(CAROL))
        assert f"{asked}: Permission denied" in said
