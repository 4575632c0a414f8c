"""Tools that copy or compare symlinks, and links that other machines must follow."""

import os

import pytest

from reading.probes import run

GIT = ("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "safe.directory=*")


@pytest.fixture
def links(source, work):
    """The text of each link in a git work tree."""
    (source / "data").write_text("data")
    (work / "beside").write_text("beside")
    texts = {"absolute": str(source / "data"), "outward": "../beside", "near": "data"}
    for name, text in texts.items():
        (source / name).symlink_to(text)
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        run(*GIT, *step, cwd=source)
    return texts


@pytest.mark.parametrize("way", ["plain", "default", "over the source", "raw"])
def test_git_and_cp_see_the_sources_text(links, source, work, mount, way):
    if way == "raw":
        seen = mount("--raw-symlinks").path
    elif way == "default":
        seen = mount().path
    else:
        seen = source if way == "plain" else mount(path=source).path
    assert run(*GIT, "status", "--porcelain", cwd=seen) == ""
    run("cp", "-a", seen, work / "copy")
    for name, text in links.items():
        assert os.readlink(work / "copy" / name) == text
        assert (seen / name).lstat().st_size == len(text)


def test_by_default_only_a_link_that_would_lead_elsewhere_is_rewritten(links, source, work, mount):
    (work / "far").mkdir()
    (work / "far/beside").write_text("another file")
    (source / "back").symlink_to(f"../{source.name}/data")
    made = mount(path=work / "far/mount")
    assert made.status()["links_past_cache"] == 0
    for name in ("absolute", "near"):
        assert os.readlink(made / name) == links[name]
    for name in (*links, "back"):
        assert (made / name).read_text() == (source / name).read_text()
        assert (made / name).resolve().read_text() == (source / name).read_text()
        assert (made / name).lstat().st_size == len(os.readlink(made / name))
    assert made.status()["links_past_cache"] == 1
    assert "--rewrite-symlinks" in made.run("status", made.path).stdout


def test_the_size_of_a_rewritten_link_is_that_of_its_text(links, mount):
    made = mount("-o", "rewrite_symlinks")
    assert (made / "absolute").resolve() == made / "data"
    for name in links:
        assert (made / name).lstat().st_size == len(os.readlink(made / name))


def test_a_link_made_with_the_mounts_path_works_from_other_machines(source, mount):
    (source / "run/step-9").mkdir(parents=True)
    made = mount("--rewrite-symlinks")
    run("sh", "-c", 'ln -s "$PWD/step-9" latest', cwd=made / "run")
    assert (made / "run/latest").resolve() == made / "run/step-9"
    assert (source / "run/latest").resolve() == source / "run/step-9"


def test_a_links_size_is_right_after_a_listing_a_change_and_a_move(source, mount):
    (source / "run").mkdir()
    (source / "run/link").symlink_to(source / "data")
    made = mount("--ttl=inf", "--rewrite-symlinks")
    assert [entry.stat(follow_symlinks=False).st_size for entry in os.scandir(made / "run")] == [7]
    os.utime(made / "run/link", (1, 1), follow_symlinks=False)
    assert (made / "run/link").lstat().st_size == len("../data")
    (made / "deep").mkdir()
    (made / "run").rename(made / "deep/run")
    assert (made / "deep/run/link").lstat().st_size == len("../../data")


@pytest.mark.parametrize("rest", ["", "/", "/a/../b", "-beside/a", "/../beside"])
def test_a_new_link_reads_back_as_it_was_written(source, mount, rest):
    made = mount("--rewrite-symlinks")
    (made / "link").symlink_to(text := f"{made.path}{rest}")
    assert (os.readlink(made / "link"), (made / "link").lstat().st_size) == (text, len(text))
    stored = text if "beside" in rest else f"{source}/.{rest}"
    assert os.readlink(source / "link") == stored


@pytest.mark.parametrize("flags", [(), ("-o", "raw_symlinks")], ids=["default", "raw"])
def test_a_link_is_stored_as_it_was_written(source, mount, flags):
    made = mount(*flags)
    (made / "link").symlink_to(made / "data")
    assert (source / "link").readlink() == made / "data"


def test_the_two_flags_exclude_each_other(mount):
    with pytest.raises(AssertionError, match="not both"):
        mount("--raw-symlinks", "--rewrite-symlinks")
