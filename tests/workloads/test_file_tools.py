"""cp, rsync, tar and git leave the same tree through the mount as on a plain folder."""

import os
import tarfile

import pytest

from reading.probes import describe, noise, run
from rig.mounts import MIB


@pytest.fixture
def at(site, stock):
    return site(stock.folder(), slow=False)


@pytest.fixture
def tree(work):
    root = work / "tree"
    (root / "deep/er").mkdir(parents=True)
    for name, size, mode in (
        ("empty", 0, 0o644),
        ("read-only", 5000, 0o444),
        ("deep/tool", 100, 0o755),
        ("deep/er/large", 2 * MIB + 1, 0o600),
    ):
        (root / name).write_bytes(noise(name, size))
        (root / name).chmod(mode)
    os.link(root / "read-only", root / "deep/twin")
    os.setxattr(root / "deep/tool", "user.origin", b"test")
    os.chown(root / "empty", 1234, 5678)
    (root / "link").symlink_to("deep/tool")
    for number, path in enumerate(root.rglob("*")):
        os.utime(path, ns=(0, 1_500_000_000_123_456_789 + number), follow_symlinks=False)
    return root


@pytest.mark.parametrize(
    "script",
    [
        'cp -a "$0/." "$1"',
        'rsync -aHX "$0/" "$1"',
        'tar c --posix --xattrs -C "$0" . | tar x --xattrs -C "$1"',
    ],
    ids=["cp", "rsync", "tar"],
)
def test_copies_keep_modes_owners_links_and_times(at, tree, work, script):
    (work / "back").mkdir()
    run("sh", "-c", script, tree, at.seen)
    run("sh", "-c", script, at.seen, work / "back")
    assert describe(at.real) == describe(at.seen) == describe(work / "back") == describe(tree)


@pytest.mark.parametrize("mode", ["--no-inplace", "--inplace"])
def test_rsync_updates_a_tree_and_then_finds_nothing_to_do(at, tree, mode):
    command = ("rsync", "-aH", "--no-whole-file", "--delete", "-i", mode, f"{tree}/", at.seen)
    run(*command)
    with open(tree / "deep/er/large", "r+b") as file:
        file.write(b"a new header")
    (tree / "empty").unlink()
    assert "large" in run(*command)
    assert run(*command, "--checksum") == ""
    assert (at.real / "deep/er/large").read_bytes() == (tree / "deep/er/large").read_bytes()
    assert not (at.real / "empty").exists()


def test_a_tar_shard_streams_and_seeks(at):
    samples = {f"{number:04}.jpg": noise(number, 30_000) for number in range(50)}
    for name, data in samples.items():
        (at.seen / name).write_bytes(data)
    run("tar", "cf", "shard.tar", "--remove-files", *samples, cwd=at.seen)
    for root in (at.real, at.seen):
        with tarfile.open(root / "shard.tar", "r|") as shard:
            assert {member.name: shard.extractfile(member).read() for member in shard} == samples
        with tarfile.open(root / "shard.tar") as shard:
            assert shard.extractfile("0031.jpg").read() == samples["0031.jpg"]


def git(folder, *args):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        env[f"GIT_{role}_NAME"], env[f"GIT_{role}_EMAIL"] = "Test", "test@example.invalid"
        env[f"GIT_{role}_DATE"] = "2020-01-01T00:00:00Z"
    return run("git", "-C", folder, *args, env=env)


def use_git(origin, clone):
    git(origin, "clone", "--template=", origin, clone)
    git(clone, "switch", "-c", "topic")
    git(clone, "mv", "deep", "moved")
    (clone / "empty").write_text("no longer")
    git(clone, "commit", "-am", "Move and edit")
    git(clone, "switch", "main")
    git(clone, "merge", "--no-ff", "topic")
    git(clone, "gc")
    git(clone, "fsck", "--strict")
    assert git(clone, "status", "--porcelain") == ""


def test_git_clones_commits_merges_and_packs(at, tree, work):
    git(tree, "init", "-b", "main")
    git(tree, "add", ".")
    git(tree, "commit", "-m", "Start")
    use_git(tree, work / "clone")
    use_git(tree, at.seen / "clone")
    git(at.real / "clone", "fsck", "--strict")
    assert git(at.real / "clone", "log", "--stat") == git(work / "clone", "log", "--stat")
    direct, mounted = (describe(root / "clone/moved", times=False) for root in (work, at.real))
    assert mounted == direct
