"""The daemon dies while the source has a change in hand: before it takes it, or just after."""

import errno
import os
import signal

import pytest

from rig.jobs import Job, outcome
from rig.mounts import settle, wait_until


def append(path):
    with open(path, "ab", buffering=0) as file:
        assert file.write(b"line\n") == 5


def create(path):
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444), "wb") as file:
        file.write(b"made")


def describe(folder):
    return {
        path.name: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.iterdir()
    }


def has_changed(folder, before):
    try:
        return describe(folder) != before
    except FileNotFoundError:  # a name went while we looked
        return True


def furnish(folder):
    (folder / "empty").mkdir(parents=True)
    (folder / "file").write_bytes(b"line\n")


# By the source's call.
CHANGES = {
    "write": lambda at: append(at / "file"),
    "create": lambda at: create(at / "new"),
    "mkdir": lambda at: (at / "new").mkdir(),
    "symlink": lambda at: (at / "new").symlink_to("file"),
    "link": lambda at: os.link(at / "file", at / "new"),
    "unlink": lambda at: (at / "file").unlink(),
    "rmdir": lambda at: (at / "empty").rmdir(),
    "rename": lambda at: (at / "file").rename(at / "new"),
    "setattr": lambda at: os.truncate(at / "file", 2),
}


def die_in(call, job, mounted, nas, when_stopped):
    nas.reset()
    nas.hang(call)
    with Job(*job) as caller:
        wait_until(lambda: nas.counters().faults, f"the source to get {call}")
        os.kill(mounted.pid, signal.SIGSTOP)
        when_stopped()
        os.kill(dead := mounted.pid, signal.SIGKILL)
        wait_until(lambda: mounted.adopt().pid != dead, "the next daemon")
        nas.heal()
        caller.result()


@pytest.mark.parametrize("has_landed", [False, True], ids=["before", "after"])
def test_each_change_is_made_once_and_succeeds(mount, slow, source, work, has_landed):
    for call in CHANGES:
        furnish(source / call)
        furnish(work / "plain" / call)
    mounted = mount(source=(nas := slow()).path, expect="took over|not answering")
    for call, change in CHANGES.items():
        change(work / "plain" / call)
        real, expected = source / call, describe(work / "plain" / call)

        def land(real=real, before=describe(real)):  # noqa: B008
            if has_landed:
                nas.heal()
                wait_until(lambda: has_changed(real, before), "the change to land")

        die_in(call, (change, mounted / call), mounted, nas, land)
        assert (call, describe(real), describe(mounted / call)) == (call, expected, expected)


def test_an_append_is_found_among_those_of_another_machine(mount, slow, source):
    (source / "log").write_bytes(b"line\n")
    mounted = mount(source=(nas := slow()).path, expect="took over")

    def land_between_others():
        with open(source / "log", "ab", buffering=0) as other:
            other.write(b"theirs\n")
            nas.heal()
            wait_until(lambda: (source / "log").stat().st_size > 12, "the append to land")
            other.write(b"theirs\n")

    die_in("write", (append, mounted / "log"), mounted, nas, land_between_others)
    assert (source / "log").read_bytes() == b"line\ntheirs\nline\ntheirs\n"
    assert (mounted / "log").read_bytes() == (source / "log").read_bytes()


def test_a_rename_whose_file_has_vanished_since_gets_eio(mount, slow, source):
    (source / "file").touch()
    mounted = mount(source=(nas := slow()).path, expect="took over|outcome is not known")
    rename = os.rename, mounted / "file", mounted / "new"
    with pytest.raises(OSError) as failure:
        die_in("rename", rename, mounted, nas, (source / "file").unlink)
    assert failure.value.errno == errno.EIO


def test_a_file_that_another_machine_wrote_meanwhile_is_not_taken_for_ours(mount, slow, source):
    mounted = mount(source=(nas := slow()).path, expect="took over")
    with pytest.raises(FileExistsError):
        theirs = source / "new"
        die_in("create", (create, mounted / "new"), mounted, nas, lambda: theirs.write_text("x"))
    assert theirs.read_text() == "x"


def test_an_append_that_was_found_is_not_taken_for_the_next(mount, slow, source, stack):
    mounted = mount("--bypass", "log", source=(nas := slow()).path, expect="took over|not answer")
    log = stack.enter_context((mounted / "log").open("ab", buffering=0))
    log.write(b"head\n")
    nas.hang("write")
    with Job(lambda: [log.write(b"line\n") for _ in range(2)]) as caller:
        wait_until(lambda: nas.counters().faults, "the first append")
        os.kill(mounted.pid, signal.SIGSTOP)
        nas.heal()
        wait_until(lambda: b"line" in (source / "log").read_bytes(), "it to land")
        nas.reset()
        nas.hang("write")
        os.kill(mounted.pid, signal.SIGKILL)
        wait_until(lambda: nas.counters().faults, "the second append")
        mounted.crash()
        nas.heal()
        caller.result()
    assert (source / "log").read_bytes() == b"head\nline\nline\n"


def test_an_attribute_that_must_be_new_is_not_in_its_own_way(mount, slow, source):
    (source / "file").touch()
    mounted = mount("--ttl", "1h", source=(nas := slow()).path, expect="took over")
    assert outcome(os.getxattr, mounted / "file", "user.tag") == "ENODATA"  # now it is remembered

    def land():
        nas.heal()
        wait_until(lambda: os.listxattr(source / "file"), "the change to land")

    call = os.setxattr, mounted / "file", "user.tag", b"ours", os.XATTR_CREATE
    die_in("xattr", call, mounted, nas, land)
    assert os.getxattr(mounted / "file", "user.tag") == b"ours"
    with pytest.raises(FileExistsError):
        call[0](*call[1:])


def test_a_rename_of_a_name_that_only_the_kernel_remembers_succeeds(mount, slow, source):
    (source / "first").touch()
    os.link(source / "first", source / "second")
    settle(source)
    mounted = mount("--ttl", "1h", source=(nas := slow()).path, expect="took over")
    for name in ("first", "second", "first"):
        (mounted / name).stat()
    mounted.crash()
    for name in ("first", "second"):

        def land(name=name):
            nas.heal()
            wait_until((source / f"{name}.new").exists, "the rename to land")

        mounted.run("flush", mounted / "missing", check=False)  # it waits until all is recalled
        die_in("rename", (os.rename, mounted / name, mounted / f"{name}.new"), mounted, nas, land)
