"""--immutable: trees that cost the source nothing once they are warm."""

import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from admin.adminkit import ALICE, attempt
from cachefs.cli.mount_options import expand
from cachefs.inodes.patterns import Patterns
from reading.probes import noise
from rig.mounts import MIB, make_kernel_forget, settle, wait_until

TTL = 0.2
FLAGS = (f"--ttl={TTL}", "--immutable=/env")
FILES = {"env/a": b"a", "env/lib/b": b"b", "env/lib/big": noise("big", 2 * MIB), "work/c": b"c"}


@pytest.fixture(scope="module")
def trees(stock):
    made = [stock.folder() for _ in range(20)]
    for root in made:
        for name, data in FILES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        (root / "env/unlisted").mkdir()
        (root / "env/link").symlink_to("lib/b")
        os.link(root / "env/a", root / "env/lib/twin")
        os.setxattr(root / "env/a", "user.note", b"note")
    settle(made[-1])
    return made


@pytest.fixture
def tree(trees):
    yield (root := trees.pop())
    shutil.rmtree(root)


def use(env):
    assert sorted(os.listdir(env / "lib")) == ["b", "big", "twin"]
    for name in ("a", "lib/b", "lib/big"):
        assert (env / name).read_bytes() == FILES[f"env/{name}"]
    assert (env / "link").read_bytes() == b"b"
    assert (env / "lib/twin").stat().st_size == 1
    assert os.getxattr(env / "a", "user.note") == b"note"
    for name in ("absent", ".git", "lib/absent", "unlisted/absent"):
        assert not (env / name).exists()


def test_a_warm_immutable_tree_costs_the_source_nothing(tree, slow, mount):
    nas = slow(tree / "env")
    made = mount(f"--ttl={TTL}", f"--immutable={nas.path}", source=nas.path)
    use(made.path)
    use(made.path)
    nas.reset()
    time.sleep(1.1)
    use(made.path)
    make_kernel_forget(made.path)
    time.sleep(TTL)
    use(made.path)
    assert nas.counters().calls == 0


def test_a_lock_elsewhere_in_the_mount_leaves_an_immutable_tree_warm(tree, slow, mount):
    nas = slow(tree)
    made = mount("--immutable=env/", "--ttl=1h", source=nas.path)
    use(made / "env")
    use(made / "env")
    with open(made / "work/c", "r+") as guard:
        assert guard.read() == "c"  # or the open's read-ahead could be counted below
        fcntl.flock(guard, fcntl.LOCK_EX)
        nas.reset()
        use(made / "env")
        counters = nas.counters()  # the stats are of the root, which is not immutable
        assert counters.calls == counters.getattrs < 3


def test_a_change_elsewhere_to_an_immutable_tree_shows_after_a_flush(tree, mount):
    made = mount(*FLAGS, source=tree)
    use(made / "env")
    assert (made / "work/c").read_bytes() == b"c"
    for name in ("env/lib/b", "env/lib/absent", "work/c"):
        (tree / name).write_bytes(b"changed")
    (tree / "env/lib/twin").unlink()
    time.sleep(1.1)
    assert (made / "work/c").read_bytes() == b"changed"
    assert (made / "env/lib/b").read_bytes() == b"b"
    made.run("flush", made / "env")
    assert (made / "env/a").read_bytes() == b"a"
    assert not (made / "env/lib/twin").exists()
    assert sorted(os.listdir(made / "env/lib")) == ["absent", "b", "big"]
    assert (made / "env/lib/b").read_bytes() == (made / "env/lib/absent").read_bytes() == b"changed"


def test_a_name_that_was_missing_a_moment_before_a_flush_shows_after_it(tree, mount):
    made = mount("--immutable=env", source=tree)
    assert not (made / "env/new").exists()
    (tree / "env/new").touch()
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(made.run, "flush", made / "env")
        while not flushed.done():
            (made / "env/new").exists()
            time.sleep(0.01)
    assert (made / "env/new").exists()


def test_a_flush_of_a_new_path_makes_it_show_in_an_immutable_tree(tree, mount):
    made = mount(*FLAGS, source=tree)
    use(made / "env")
    for name in ("lib/absent", ".git"):
        (tree / "env" / name).mkdir()
        made.run("flush", made / "env" / name)
        wait_until((made / "env" / name).is_dir, name, 5)
    assert "absent" in os.listdir(made / "env/lib")


def test_a_missing_name_is_remembered_in_an_immutable_folder_that_is_not_scanned(tree, slow, mount):
    nas = slow(tree / "env", kind="lustre")
    made = mount(f"--ttl={TTL}", "--immutable=*", source=nas.path)
    assert not (made / "lib/absent").exists()
    assert nas.counters().readdirs == 0
    nas.reset()
    time.sleep(2 * TTL)
    assert not (made / "lib/absent").exists()
    assert nas.counters().calls == 0
    (made / "lib/absent").touch()
    make_kernel_forget(made.path)
    assert (made / "lib/absent").exists()


def test_a_change_through_the_mount_to_an_immutable_tree_shows_at_once(tree, mount):
    env = mount(*FLAGS, source=tree) / "env"
    use(env)
    (env / "lib/absent").write_bytes(b"new")
    (env / "lib/b").write_bytes(b"longer")
    (env / "lib/big").rename(env / "absent")
    (env / "lib/twin").unlink()
    (env / ".git").mkdir()
    for folder in ("", "lib"):
        seen, real = env / folder, tree / "env" / folder
        assert sorted(os.listdir(seen)) == sorted(os.listdir(real))
        assert seen.stat().st_mtime_ns == real.stat().st_mtime_ns
    for name in ("lib/absent", "lib/b", "absent"):
        assert (env / name).read_bytes() == (tree / "env" / name).read_bytes()
    assert not (env / "lib/big").exists()


def test_a_folder_takes_the_rule_of_the_place_that_it_is_moved_to(tree, mount):
    made = mount(*FLAGS, source=tree)
    use(made / "env")
    assert (made / "work/c").read_bytes() == b"c"
    (tree / "work/c").write_bytes(b"changed")
    time.sleep(TTL)
    (made / "env/lib").rename(made / "lib")
    (made / "work").rename(made / "env/work")
    (tree / "lib/b").write_bytes(b"changed")
    for name in ("lib/b", "env/work/c"):
        wait_until(lambda name=name: (made / name).read_bytes() == b"changed", name, 5)


def test_bypass_wins_over_immutable(tree, mount):
    env = mount(*FLAGS, "--bypass=b", "--bypass=*.log", source=tree) / "env"
    use(env)
    for name in ("lib/b", "lib/new.log"):
        (tree / "env" / name).write_bytes(b"changed")
        assert (env / name).read_bytes() == b"changed"


def test_a_right_to_an_immutable_tree_ends_within_the_ttl(tree, slow, mount):
    nas = slow(tree)
    made = mount(*FLAGS, "--shared", source=nas.path)
    steps = ("list", "env/lib"), ("read", "env/lib/b"), ("stat", "env/lib/absent")
    allowed = attempt(ALICE, nas.path, *steps)
    assert attempt(ALICE, made.path, *steps) == attempt(ALICE, made.path, *steps) == allowed
    nas.deny(ALICE.uid, "/env/lib")
    time.sleep(TTL)
    assert attempt(ALICE, made.path, *steps) == attempt(ALICE, nas.path, *steps) != allowed


@pytest.mark.parametrize(
    ("glob", "covered"),
    [
        ("env", [b"env", b"env/lib", b"work/env"]),
        ("/env/", [b"env", b"env/lib"]),
        ("env/*", [b"env", b"env/lib"]),
        ("env/**", [b"env", b"env/lib"]),
        ("/nas", [b"", b"env", b"env/lib", b"work", b"work/env"]),
        ("*.h5", []),
    ],
)
def test_the_folders_that_a_glob_covers(glob, covered):
    folders = [b"", b"env", b"env/lib", b"work", b"work/env"]
    assert list(filter(Patterns([glob], [b"/nas"]).match_all_in, folders)) == covered


def test_immutable_is_an_fstab_option():
    assert expand(["-o", "immutable=env,immutable=*.h5"]) == ["--immutable=env", "--immutable=*.h5"]
