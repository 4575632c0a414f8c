"""The kernel tries a call once more after ESTALE, so the second try must not get it."""

import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from core.jobs import repeating, tally
from rig.mounts import MIB, settle


def read_whole(path):
    return path.read_bytes() == b"whole"


def replace(folder):
    (folder / "next").write_bytes(b"whole")
    (folder / "next").rename(folder / "status")
    time.sleep(0.004)


def replace_and_delete(folder):
    for _ in range(3):
        replace(folder)
    (folder / "status").unlink()
    time.sleep(0.01)


def test_a_file_that_comes_and_goes_is_whole_or_missing(mount, slow, source):
    mounted = mount("--ttl", "0", source=slow(latency=0.002).path)
    with repeating(replace_and_delete, source):
        outcomes = tally(150, read_whole, mounted / "status")
    assert True in outcomes and outcomes.keys() <= {True, "ENOENT"}


@pytest.mark.parametrize("held_by", ["a handle", "a second try"])
def test_an_open_takes_over_no_descriptor_of_a_file_that_was_replaced(mount, source, held_by):
    """On NFS its first read would get ESTALE."""

    def publish(text):
        (source / "next").write_bytes(text)
        (source / "next").rename(source / "status")

    mounted = mount("--ttl", "1h")
    publish(b"first")
    with open(mounted / "status", "rb") as first:
        if held_by == "a second try":
            first.close()
            (mounted / "status").stat()
            publish(b"second")
            assert (mounted / "status").read_bytes() == b"second"
        publish(b"last")
        assert (mounted / "status").read_bytes() == b"last"


def test_a_file_that_is_replaced_all_the_time_opens_in_a_folder_that_was_swapped(
    mount, slow, source
):
    for name in ("run", "other"):
        (source / name).mkdir()
    folders = [os.open(source / name, os.O_PATH) for name in ("run", "other")]
    mounted = mount("--ttl", "inf", source=slow(latency=0.002).path)

    def replace_in_both():
        for fd in folders:
            replace(source / f"/proc/self/fd/{fd}")

    def swap_and_read(number):
        assert not (mounted / f"run/absent{number}").exists()
        for old, new in (("run", "aside"), ("other", "run"), ("aside", "other")):
            (source / old).rename(source / new)
        return read_whole(mounted / f"run/link{number}")

    numbers = iter(range(25))
    for name in ("run", "other"):
        for number in range(25):
            (source / name / f"link{number}").symlink_to("status")
    with repeating(replace_in_both):
        assert tally(25, lambda: swap_and_read(next(numbers))) == {True: 25}
    for fd in folders:
        os.close(fd)


def test_a_second_try_of_a_cached_file_lets_no_later_write_follow_a_moved_file(mount, stock):
    source = stock.folder()
    for name in ("run", "other"):
        (source / name).mkdir()
        (source / name / "data").write_bytes(name[0].encode() * 2 * MIB)
    (source / "log").touch()
    settle(source)
    mounted = mount("--ttl", "inf", source=source)
    for name in ("log", "run/data"):
        (mounted / name).stat()
    with open(mounted / "other/data", "rb") as held:
        held.read()
        mounted.run("warm", mounted / "other/data")
        for old, new in (("run", "aside"), ("other", "run"), ("log", "log.1")):
            (source / old).rename(source / new)
        (source / "log").touch()
        assert (mounted / "run/data").read_bytes()[:1] == b"o"
        with open(mounted / "log", "r+") as log:
            log.write("new")
    assert [(source / name).read_text() for name in ("log", "log.1")] == ["new", ""]


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def texts(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


@pytest.mark.parametrize("flags", [(), ("--shared",)], ids=["one user", "shared"])
def test_a_call_with_two_paths_follows_neither_into_a_replaced_folder(mount, source, flags):
    """The thread's last call may have been sent back too, and for the name that this one makes."""
    remove = functools.partial(Path.unlink, missing_ok=True)
    firsts = os.fspath, Path.exists, remove
    cases = [
        *itertools.product([os.rename], firsts, ["best", "other"]),
        *itertools.product([os.link], firsts, ["other"]),
        (os.link, remove, "best"),  # else the name is in the way until the TTL ends
    ]
    for number, (*_, held) in enumerate(cases):
        lay_out(source / str(number), {"stage/model": "old", f"out/{held}": "old"})
    mounted = mount("--ttl", "1h", *flags)

    def publish(number, call, first, held):
        real, seen = source / str(number), mounted / str(number)
        for name in "stage/model", f"out/{held}":
            (seen / name).stat()
        for name in "stage", "out":
            (real / name).rename(real / f"old {name}")
            (real / name).mkdir()
        (real / "stage/model").write_text("new")
        first(seen / "out/best")
        call(seen / "stage/model", seen / "out/best")
        expected = {"old stage/model": "old", f"old out/{held}": "old", "out/best": "new"}
        return texts(real) == expected | ({"stage/model": "new"} if call is os.link else {})

    def in_a_new_thread(number):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(publish, number, *cases[number]).result()

    assert [case for number, case in enumerate(cases) if not in_a_new_thread(number)] == []


@pytest.mark.parametrize("is_known", [True, False], ids=["known", "unnoticed"])
@pytest.mark.parametrize("moved", ["run/stage", "run/stage/model"])
def test_a_link_is_not_to_a_file_that_has_moved(mount, source, moved, is_known):
    lay_out(source, {"run/stage/model": "old"})
    mounted = mount("--ttl", "1h")
    (mounted / "run/stage/model").stat()
    (source / moved).rename(source / "aside")
    lay_out(source, {"run/stage/model": "new"})
    if is_known:
        (mounted / "aside").stat()
    os.link(mounted / "run/stage/model", mounted / "run/best")
    assert (source / "run/best").read_text() == "new"


@pytest.mark.parametrize("flags", [(), ("--shared",)], ids=["one user", "shared"])
def test_fchdir_enters_an_open_folder_that_has_moved(mount, source, flags, monkeypatch):
    """It gets no second try. The source is asked, since the folder is another user's."""
    lay_out(source, {"stage/model": "old"})
    os.chown(source / "stage", 1234, 1234)
    mounted = mount("--ttl", "1h", *flags)
    folder = os.open(mounted / "stage", os.O_RDONLY)
    (source / "stage").rename(source / "aside")
    lay_out(source, {"stage/model": "new"})
    with monkeypatch.context() as until_back:
        until_back.chdir("/")
        try:
            os.fchdir(folder)
        finally:
            os.close(folder)
        assert Path("model").read_text() == "old"
