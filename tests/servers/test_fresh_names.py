"""What a call must see of another machine's changes, whatever the TTL and the client's cache."""

import fcntl
import os
import socket
import time
from pathlib import Path

import pytest

from rig.jobs import Job, outcome
from rig.mounts import MIB, SETTLE_SECONDS, cachefs, settle

NAMES = [f"f{number}" for number in range(40)]
CACHING_CLIENT = {"attr_timeout": 3600, "no_readdirplus": True}


@pytest.fixture(scope="module")
def trees(stock):
    made = [stock.folder() for _ in range(21)]
    for root in made:
        (root / "data/sub").mkdir(parents=True)
        for name in ("lock", *NAMES):
            (root / "data" / name).write_text("old")
    time.sleep(SETTLE_SECONDS)
    return made


@pytest.fixture
def tree(trees):
    return trees.pop()


def texts(folder):
    return {(folder / name).read_text() for name in NAMES}


def rewrite(folder):
    for name in NAMES:
        (folder / name).write_text("new")


@pytest.mark.parametrize("look", ["list", "stat"])
def test_nothing_from_the_clients_cache_vouches_for_a_file_under_a_lock(tree, slow, mount, look):
    nas = slow(tree, server_locks=True, **CACHING_CLIENT)
    seen = mount("--ttl=1", source=nas.path) / "data"
    assert texts(seen) == {"old"}
    for name in NAMES:  # the client forgets the atime of a file that was read, and so asks again
        (nas.path / "data" / name).stat()
    time.sleep(1)
    rewrite(tree / "data")
    with open(seen / "lock", "r+") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if look == "list":
            os.listdir(seen)
        else:
            for name in NAMES[:20]:
                (seen / name).stat()
            time.sleep(0.3)  # for the scan that a busy folder gets
        assert texts(seen) == {"new"}


@pytest.mark.parametrize("flags", [(), ("--immutable=*",)], ids=["mutable", "immutable"])
def test_nothing_from_the_clients_cache_vouches_for_a_file_after_a_flush(tree, slow, mount, flags):
    nas = slow(tree, **CACHING_CLIENT)
    made = mount("--ttl=1h", *flags, source=nas.path)
    made.run("pin", made / "data")
    assert texts(made / "data") == {"old"}
    for name in NAMES:
        (nas.path / "data" / name).stat()
    rewrite(tree / "data")
    made.run("flush", made.path)
    os.listdir(made / "data")
    assert texts(made / "data") == {"new"}


def test_a_new_mount_gets_past_the_clients_cache(tree, slow, mount):
    nas = slow(tree, **CACHING_CLIENT)
    made = mount(source=nas.path)
    assert texts(made / "data") == {"old"}
    made.stop()
    for name in NAMES:
        (nas.path / "data" / name).stat()
    rewrite(tree / "data")
    os.listdir(made.start() / "data")
    assert texts(made / "data") == {"new"}


def test_a_new_mount_shows_the_root_as_the_server_has_it(tree, slow, mount):
    nas = slow(tree, **CACHING_CLIENT)
    nas.path.stat()
    os.utime(tree, (1e9, 1e9))
    assert mount(source=nas.path).path.stat().st_mtime == 1e9


@pytest.mark.parametrize("kind", ["nfs", "unknown"])
def test_a_name_that_another_node_has_made_is_never_missing(tree, slow, mount, kind):
    here, there = (mount("--ttl=1h", source=slow(tree, kind=kind).path) / "data" for _ in "ab")
    for step in range(3):
        name = f"step{step}"
        assert name not in os.listdir(here)
        assert not (here / name).exists()
        (there / name).write_text(name)
        if step:
            assert (here / name).read_text() == name
        assert name in os.listdir(here)
    (there / "step0").unlink()
    assert "step0" not in os.listdir(here)


def test_a_miss_and_an_unchanged_listing_cost_one_call(tree, slow, mount):
    nas = slow(tree, kind="nfs", attr_timeout=3600)
    seen = mount("--ttl=1h", source=nas.path) / "data"
    os.listdir(seen)
    (seen / "first").exists()
    nas.reset()
    for number in range(10):
        assert not (seen / f"absent{number}").exists()
        assert len(os.listdir(seen)) == len(NAMES) + 2
    assert (nas.counters().calls, nas.counters().readdirs) == (20, 0)


def test_a_listing_past_the_ttl_hides_no_change(tree, slow, mount):
    """A rewrite leaves the folder's stamps as they are, and a new name can leave its mtime."""
    seen = mount("--ttl=1", source=slow(tree, kind="nfs").path) / "data"
    os.listdir(seen)
    (tree / "data/f0").write_text("longer")
    time.sleep(1.1)
    assert {entry.name: entry.stat().st_size for entry in os.scandir(seen)}["f0"] == 6
    assert os.listdir(seen / "sub") == []
    before = (tree / "data/sub").stat()
    (tree / "data/sub/new").touch()
    os.utime(tree / "data/sub", ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(1.1)
    assert os.listdir(seen / "sub") == ["new"]


MAKERS = {
    "mkdir": os.mkdir,
    "create": lambda path: path.touch(exist_ok=False),
    "symlink": lambda path: path.symlink_to("lock"),
    "link": lambda path: os.link(path.with_name("lock"), path),
}


@pytest.mark.parametrize("known_by", ["reading", "listing", "the fast path"])
def test_a_name_that_another_node_has_removed_can_be_made_at_once(tree, mount, known_by):
    made = mount("--ttl=1h", source=tree)
    seen = made / "data"
    if known_by == "the fast path":
        made.run("warm", seen)
    os.listdir(seen) if known_by == "listing" else texts(seen)
    for name, make in zip(NAMES, MAKERS.values(), strict=False):
        assert outcome(make, seen / name) == "EEXIST"
    for name, make in zip(NAMES[10:], MAKERS.values(), strict=False):
        (tree / "data" / name).unlink()
        make(seen / name)
        assert os.path.lexists(tree / "data" / name)


def test_a_folder_that_was_renamed_away_is_made_anew(tree, mount):
    seen = mount("--ttl=1h", source=tree) / "data/sub"
    for turn in range(3):
        os.makedirs(seen, exist_ok=True)
        (seen / "result").write_text(str(turn))
        (tree / "data/sub").rename(tree / f"data/old{turn}")
    assert [(tree / f"data/old{turn}/result").read_text() for turn in range(3)] == ["0", "1", "2"]


@pytest.mark.parametrize("start", ["run", "mount"])
def test_a_job_sees_all_that_was_done_before_it_started(tree, slow, mount, start):
    def begin_job():
        if start == "run":
            cachefs("run", made.path, "--", "true")
        else:
            made.start()

    nas = slow(tree, **CACHING_CLIENT)
    made = mount("--ttl=1h", source=nas.path)
    seen = made / "data"
    made.run("warm", seen)
    assert texts(seen) == {"old"}
    for name in NAMES:
        (nas.path / "data" / name).stat()
    rewrite(tree / "data")
    (tree / "data/f0").write_text("longer")
    begin_job()
    assert (seen / "f0").stat().st_size == 6
    os.listdir(seen)
    assert texts(seen) == {"new", "longer"}


def test_a_jobs_start_shows_removals_and_drops_no_data(tree, slow, mount):
    nas = slow(tree)
    made = mount("--ttl=1h", source=nas.path)
    assert texts(made / "data") == {"old"}
    assert (made / "data/lock").exists() and (made / "data/sub").exists()
    (tree / "data/lock").unlink()
    (tree / "data/sub").rmdir()
    nas.reset()
    made.start()
    assert not (made / "data/lock").exists() and not (made / "data/sub").exists()
    assert texts(made / "data") == {"old"}
    assert nas.counters().read_bytes == 0


def test_a_jobs_start_leaves_an_immutable_tree_alone(tree, slow, mount):
    nas = slow(tree)
    made = mount("--ttl=1h", "--immutable=*", source=nas.path)
    made.run("warm", made.path)
    assert texts(made / "data") == {"old"}
    made.start()
    nas.reset()
    assert texts(made / "data") == {"old"}
    assert nas.counters().calls == 0


@pytest.mark.parametrize("cause", ["a lock", "a new job"])
def test_a_source_that_stalls_shows_no_old_bytes_after(tree, slow, mount, cause):
    nas = slow(tree, server_locks=True)
    made = mount("--ttl=1h", source=nas.path, expect="source")
    assert texts(made / "data") == {"old"}
    rewrite(tree / "data")
    with open(made / "data/lock", "r+") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX) if cause == "a lock" else made.start()
        nas.hang("lookup,getattr,open,read,readdir")
        with Job((made / "data/f0").read_text) as reader:
            reader.ends_within(4)
            nas.heal()
            assert reader.result(30) == "new"


def save_after_makedirs(folder):
    os.makedirs(folder, exist_ok=True)
    (folder / "model").write_text("new")


def save_by_replace(folder):
    os.replace(folder / "next", folder / "model")


def chmod(folder):
    (folder / "model").chmod(0o600)


@pytest.mark.parametrize("is_made_again", [False, True])
@pytest.mark.parametrize("moved", ["run", "run/saves"])
@pytest.mark.parametrize("change", [save_after_makedirs, save_by_replace, chmod])
def test_no_change_by_path_lands_in_a_folder_that_was_moved_away(
    mount, source, change, moved, is_made_again
):
    def fill(text):
        (source / "run/saves").mkdir(parents=True, exist_ok=True)
        for name in ("model", "next"):
            (source / "run/saves" / name).write_text(f"{text} {name}")

    def archived():
        files = (path for path in (source / "archive").rglob("*") if path.is_file())
        return {path: (path.read_text(), path.stat().st_mode) for path in files}

    fill("old")
    seen = mount("--ttl=1h") / "run/saves"
    assert [(seen / name).read_text() for name in ("model", "next")] == ["old model", "old next"]
    (source / moved).rename(source / "archive")
    before = archived()
    if is_made_again:
        fill("fresh")
    first = outcome(change, seen)
    assert archived() == before
    if is_made_again:
        assert first is None
    if change is save_after_makedirs:
        # Its `stat` of the folder above may have come from the cache, which one failure ends.
        if first is not None:
            change(seen)
        assert (source / "run/saves/model").read_text() == "new"


def fail_a_read(source, seen):
    with open(seen / "notes", "rb", buffering=0) as notes:
        (source / "notes").write_bytes(b"")
        assert outcome(notes.read) == "ESTALE"


def fail_a_query(source, seen):
    handle = os.open(seen / "notes", os.O_PATH)
    (source / "notes").unlink()
    assert "notes" not in os.listdir(seen)
    assert outcome(os.getxattr, f"/proc/self/fd/{handle}", "user.x") == "ESTALE"
    os.close(handle)


def fail_an_open(source, seen):
    (seen / "notes").stat()
    (source / "notes").unlink()
    assert outcome(os.open, seen / "notes", os.O_RDONLY) == "ENOENT"


def in_a_new_folder(call, name, result=None):
    """The call's first try goes to the folder that had the name before."""

    def earlier(source, seen):
        assert (seen / "logs/old").is_dir()
        (source / "logs").rename(source / "old logs")
        (source / "logs/new").mkdir(parents=True)
        assert outcome(call, seen / "logs" / name) == result

    return earlier


EARLIER = {
    "read": fail_a_read,
    "query": fail_a_query,
    "open": fail_an_open,
    "change": in_a_new_folder(os.rmdir, "new"),
    "failed change": in_a_new_folder(os.rmdir, "old", "ENOENT"),
    "change of the same name": in_a_new_folder(os.unlink, "model", "ENOENT"),
    "stat": in_a_new_folder(os.path.isdir, "new", True),
}
LATER = {
    "unlink": os.unlink,
    "chmod": lambda path: path.chmod(0o600),
    "write": lambda path: path.write_text("new"),
    "rename": lambda path: path.rename(path.with_name("best")),
    "create": lambda path: path.with_name("next").touch(),
}


@pytest.mark.parametrize("earlier", EARLIER.values(), ids=EARLIER)
def test_nor_does_one_after_an_earlier_call_of_its_thread_got_estale(mount, source, earlier):
    for name in LATER:
        (source / name / "logs/old").mkdir(parents=True)
        (source / name / "logs/model").touch()
        (source / name / "run").mkdir()
        (source / name / "run/model").write_text("old")
        (source / name / "notes").write_bytes(bytes(3 * MIB))
    settle(source)
    mounted = mount("--ttl=1h", "--no-fill")
    for name, later in LATER.items():
        real, seen = source / name, mounted / name
        (seen / "run/model").stat()
        earlier(real, seen)
        (real / "run").rename(real / "archive")
        before = (real / "archive/model").stat()
        (real / "run").mkdir()
        (real / "run/model").write_text("fresh")
        later(seen / "run/model")
        assert outcome((real / "archive/model").stat) == before, name
        assert os.listdir(real / "archive") == ["model"], name


IN_A_FOLDER = {
    "replace": save_by_replace,
    "unlink": lambda folder: (folder / "model").unlink(),
    "mkdir": lambda folder: (folder / "more").mkdir(),
    "create": lambda folder: (folder / "more").write_text("new"),
    "link": lambda folder: os.link(folder / "model", folder / "more"),
}


@pytest.mark.parametrize("change", IN_A_FOLDER.values(), ids=IN_A_FOLDER)
def test_nor_does_one_that_is_on_its_way_when_the_new_name_is_found(mount, slow, source, change):
    """A mkdir that hangs holds the folder's lock, for which the change waits after its walk."""
    (source / "run/saves").mkdir(parents=True)
    for name in ("model", "next"):
        (source / "run/saves" / name).write_text(name)
    nas = slow(source)
    mounted = mount("--ttl=1h", source=nas.path)
    seen = mounted / "run/saves"
    assert sorted(path.read_text() for path in seen.iterdir()) == ["model", "next"]
    nas.hang("mkdir")
    with Job((seen / "first").mkdir) as first:
        assert not first.ends_within(0.5)
        (source / "run").rename(source / "archive")
        with Job(outcome, change, seen) as second:
            assert not second.ends_within(0.5)
            assert (mounted / "archive").is_dir()
            nas.heal()
            assert second.result(30) == "ENOENT"
    assert set(os.listdir(source / "archive/saves")) - {"first"} == {"model", "next"}

    folder = os.open(mounted / "archive/saves", os.O_PATH)
    change(Path(f"/proc/self/fd/{folder}"))
    os.close(folder)
    assert set(os.listdir(source / "archive/saves")) - {"first"} != {"model", "next"}


def test_a_counter_under_a_lock_file_made_with_o_excl_loses_no_update(tree, mount):
    """That is how git guards its index and its branches."""
    (tree / "data/count").write_text("0")
    made = mount("--ttl=1h", source=tree)
    for folder in [made / "data", tree / "data"] * 5:
        with open(folder / "count.lock", "x") as lock:
            lock.write(str(int((folder / "count").read_text()) + 1))
        os.replace(folder / "count.lock", folder / "count")
    assert (tree / "data/count").read_text() == "10"


def test_calls_that_get_no_second_try_work_in_a_folder_that_was_moved(mount, source):
    (source / "old/tmp").mkdir(parents=True)
    os.mkfifo(source / "old/tmp/pipe")
    mounted = mount("--ttl=1h")

    def bind(path):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))

    with open(mounted / "old/tmp/pipe", "r+b", buffering=0) as pipe:
        (source / "old").rename(source / "new")
        assert (mounted / "new/tmp").is_dir()
        for call in (bind, mounted / "new/tmp/socket"), (os.fchmod, pipe.fileno(), 0o600):
            with Job(outcome, *call) as job:  # a process that was never sent back
                assert job.result(30) is None
    assert (source / "new/tmp/socket").is_socket()
    assert (source / "new/tmp/pipe").stat().st_mode & 0o777 == 0o600
