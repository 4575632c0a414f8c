"""A call goes to the folder that it names, wherever that has moved and whatever took its name."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from core.jobs import outcome, repeating, tally
from core.states import EXPIRING, outwait_ttl
from reading.probes import describe, opened, run

FILES = ["removed", "rewritten", "renamed", "chmodded", "truncated", "linked", "read"]


def populate(folder, text):
    (folder / "empty").mkdir(parents=True)
    for name in (*FILES, f"only {text}"):
        (folder / name).write_text(text)


def look_around():
    return [os.stat(name).st_ino for name in (".", *os.listdir())]


def work_by_relative_names():
    calls = {
        "list": lambda: sorted(os.listdir()),
        "read": Path("read").read_text,
        "create": lambda: Path("created").write_text("by the job"),
        "rewrite": lambda: Path("rewritten").write_text("by the job"),
        "unlink": lambda: os.unlink("removed"),
        "rename": lambda: os.rename("renamed", "new name"),
        "mkdir": lambda: os.mkdir("made"),
        "rmdir": lambda: os.rmdir("empty"),
        "chmod": lambda: os.chmod("chmodded", 0o600),
        "chmod .": lambda: os.chmod(".", 0o700),
        "truncate": lambda: os.truncate("truncated", 1),
        "link": lambda: os.link("linked", "hard"),
        "symlink": lambda: os.symlink("read", "soft"),
        "list again": lambda: sorted(os.listdir()),
    }
    return {name: outcome(call) for name, call in calls.items()}


@pytest.mark.parametrize("moved", ["project/run", "project"])
@pytest.mark.parametrize(
    "when",
    ["here", "within the ttl", "within the ttl, unseen", "after the ttl", "after a new lookup"],
)
def test_a_jobs_calls_go_to_the_folder_that_it_is_in(anywhere, stock, work, start_job, moved, when):
    at = anywhere(stock.folder(), *(EXPIRING if when.startswith("after") else ()))
    job, control = start_job(), start_job()
    populate(work / "control", "old")
    control(os.chdir, work / "control")
    populate(at.real / "project/run", "old")
    job(os.chdir, at.seen / "project/run")
    inode = job(os.stat, ".").st_ino
    if not when.endswith("unseen"):
        job(look_around)

    root = at.seen if when == "here" else at.real
    (root / moved).rename(root / "old")
    populate(root / "project/run", "new")
    old = Path("old", Path("project/run").relative_to(moved))
    usurper = describe(at.real / "project")
    if when.startswith("after"):
        outwait_ttl()
    if when == "after a new lookup":
        assert (at.seen / "project/run/read").read_text() == "new"

    answers = job(work_by_relative_names)
    assert describe(at.real / "project") == usurper
    assert answers == control(work_by_relative_names)
    assert describe(at.real / old, times=False) == describe(work / "control", times=False)
    assert job(os.stat, ".").st_ino == inode
    if not when.startswith("within"):
        assert (at.seen / old).stat().st_ino == inode
        assert job(os.getcwd) == str(at.seen / old)


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_a_working_directory_outlasts_a_chmod_and_a_move_to_another_folder(
    anywhere, kit, start_job, side
):
    at, job = anywhere(kit, *EXPIRING), start_job()
    root = at.seen if side == "here" else at.real
    job(os.chdir, at.seen / "job")
    inode = job(os.stat, ".").st_ino
    (root / "job").chmod(0o750)
    (root / "job").rename(root / "out/job")
    outwait_ttl()
    job(Path("result").write_text, "done")
    assert (at.real / "out/job/result").read_text() == "done"
    for info in (job(os.stat, "."), (at.seen / "out/job").stat()):
        assert (info.st_ino, info.st_mode & 0o777) == (inode, 0o750)
    assert not (at.seen / "job").exists()


def test_a_job_whose_folder_was_deleted_makes_nothing_in_its_successor(anywhere, kit, start_job):
    at, job = anywhere(kit), start_job()
    populate(at.real / "run", "old")
    job(os.chdir, at.seen / "run")
    job(look_around)
    # Made first, or it could get the inode number of the one that it replaces.
    populate(at.real / "next", "new")
    shutil.rmtree(at.real / "run")
    (at.real / "next").rename(at.real / "run")
    before = describe(at.real)
    job(work_by_relative_names)
    assert describe(at.real) == before


def rename_to_and_fro(one, other):
    one.rename(other)
    other.rename(one)


def count_names():
    return len(os.listdir())


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_every_listing_is_whole_while_a_folder_above_is_renamed(anywhere, stock, start_job, side):
    at, job = anywhere(stock.folder(), "--ttl", "0"), start_job()
    root = at.seen if side == "here" else at.real
    populate(at.real / "parent/child", "old")
    job(os.chdir, at.seen / "parent/child")
    whole = len(os.listdir(at.real / "parent/child"))
    with repeating(rename_to_and_fro, root / "parent", root / "other"):
        assert job(tally, 200, count_names) == {whole: 200}


def dig(depth):
    for level in range(depth):
        os.mkdir(f"{level:0100}")
        os.chdir(f"{level:0100}")
    Path("draft").write_text("at the bottom")
    os.rename("draft", "file")
    os.chmod("file", 0o600)
    return os.listdir(), Path("file").read_text()


@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_folders_nest_deeper_than_the_longest_path(anywhere, stock, start_job, side):
    at, job = anywhere(stock.folder(), "--ttl", "0"), start_job()
    job(os.chdir, at.seen if side == "here" else at.real)
    assert job(dig, 50) == (["file"], "at the bottom")
    job(os.chdir, "/")
    assert run("find", ".", cwd=at.seen) == run("find", ".", cwd=at.real)
    show = ("-type", "f", "-execdir", "cat", "{}", ";")
    assert run("find", at.seen, *show, env={"PATH": os.defpath}) == "at the bottom"
    run("rm", "-rf", *at.seen.iterdir())
    assert os.listdir(at.real) == []


def test_a_job_in_a_replaced_folder_goes_on_making_names(site, kit):
    """As tar does, which needs EEXIST for a folder that is there."""
    (kit / "work").mkdir()
    at = site(kit, "--ttl", "1h", slow=False)
    with opened(at.seen / "work", os.O_PATH) as folder:
        (kit / "work/taken").mkdir()
        (kit / "work").rename(kit / "moved")
        (kit / "work/free").mkdir(parents=True)
        make = functools.partial(os.mkdir, dir_fd=folder)
        assert [outcome(make, name) for name in ("first", "taken", "free")] == [
            None,
            "EEXIST",
            None,
        ]


def test_a_name_that_has_moved_away_with_its_folder_can_be_made_by_its_old_path(site, kit):
    (kit / "work").mkdir()
    at = site(kit, "--ttl", "1h", slow=False)
    assert (at.seen / "work").is_dir()
    (kit / "work/job.lock").touch()
    (kit / "work").rename(kit / "moved")
    (kit / "work").mkdir()
    (at.seen / "work/job.lock").touch(exist_ok=False)
    assert os.listdir(kit / "work") == ["job.lock"]


@pytest.mark.parametrize("is_replaced", [False, True], ids=["moved", "replaced"])
@pytest.mark.parametrize("make", ["mkdir", "symlink", "link"])
def test_the_first_call_after_its_folder_moved_can_make_a_name(site, kit, make, is_replaced):
    """The kernel gives these calls no second try when the lookup of the new name fails."""
    (kit / "above/work").mkdir(parents=True)
    (kit / "above/work/old").touch()
    at = site(kit, "--ttl", "1h", slow=False)
    with opened(at.seen / "above/work", os.O_PATH) as folder:
        os.stat("old", dir_fd=folder)
        (kit / "above").rename(kit / "moved")
        if is_replaced:
            (kit / "above/work").mkdir(parents=True)
        if make == "link":
            os.link("old", "new", src_dir_fd=folder, dst_dir_fd=folder)
        else:
            getattr(os, make)(*["old"] * (make == "symlink"), "new", dir_fd=folder)
    assert os.path.lexists(kit / "moved/work/new")
    assert not os.path.lexists(kit / "above/work/new")
