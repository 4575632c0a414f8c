"""Past the TTL a worker asks the source about each name that is used, and about no other."""

import os
import signal
import socket
import time
import urllib.request

import pytest

from admin.adminkit import ALICE
from rig.datasets import SmallFiles
from rig.jobs import Job, apart, outcome
from rig.mounts import SETTLE_SECONDS, wait_until
from rig.plain_user import become

TTL = 0.3
FEW, MANY = SmallFiles(200, 100, 200), SmallFiles(2000, 1, 2000)
FAR = 0.002


@pytest.fixture(scope="module")
def trees(stock):
    root = stock.folder()
    for name, tree in ("few", FEW), ("many", MANY):
        tree.write(root / name)
    time.sleep(SETTLE_SECONDS)
    return root


def read(root, tree, numbers=None):
    for number in numbers or range(tree.count):
        assert (root / tree.name(number)).read_bytes() == tree.content(number)


@pytest.fixture
def metered(mount):
    """Call as `mount`. Returns the mount, and a count of the requests that reached Python."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def requests():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as page:
            lines = page.read().decode().splitlines()
        return next(float(x.split()[-1]) for x in lines if "request_seconds_count" in x)

    return lambda *flags, **options: (mount("--metrics", address, *flags, **options), requests)


@pytest.mark.parametrize("flags", [(), ("--shared",)], ids=["one user", "shared"])
def test_unchanged_missing_and_unseen_names_need_no_handler(trees, slow, metered, flags):
    """A few do: the first in a folder or of a thread, and any that a busy machine delays."""
    nas = slow(trees, kind="nfs", no_readdirplus=True)
    made, requests = metered("--ttl=0.9", *flags, source=nas.path)
    made.run("warm", made / "few")

    def job():
        become(ALICE.uid if flags else 0)
        read(made / "few", FEW)
        time.sleep(1)
        before = requests()
        read(made / "few", FEW)
        for number in range(FEW.count):
            assert not (made / f"few/0000/absent{number}").exists()
            assert (made / "many" / MANY.name(number)).stat().st_size == MANY.size
        return requests() - before

    assert apart(job) < FEW.count / 2


def test_the_first_opens_after_a_remount_ask_about_no_other_file(trees, slow, mount):
    nas = slow(trees, kind="nfs", attr_timeout=3600)
    made = mount("--ttl=1h", source=nas.path)
    read(made / "many", MANY, sample := range(12))
    made.remount()
    for number in sample:  # the client forgets the atime of a file that was read
        (nas.path / "many" / MANY.name(number)).stat()
    nas.reset()
    read(made / "many", MANY, sample)
    assert (nas.counters().readdirs, nas.counters().opens) == (0, 0)
    assert len(sample) <= nas.counters().getattrs < 2 * len(sample)


def test_a_few_opens_in_a_large_folder_scan_nothing(trees, slow, mount):
    nas = slow(trees, kind="nfs", latency=FAR, attr_timeout=TTL / 2)
    made = mount(f"--ttl={TTL}", source=nas.path)
    for _ in range(4):
        read(made / "many", MANY, range(10))
        time.sleep(TTL)
    assert nas.counters().readdirs == 0


def test_scans_stop_where_each_name_costs_a_call(trees, slow, mount):
    nas = slow(trees, kind="nfs", latency=FAR, no_readdirplus=True)
    made = mount("--ttl=1", source=nas.path)
    names = [made / "few" / FEW.name(number) for number in range(FEW.count)]
    os.listdir(names[0].parent)
    for _ in range(2):  # after a listing the next visit may begin with a scan
        time.sleep(1)
        nas.reset()
        for name in names:
            name.stat()
    assert nas.counters().readdirs == 0


def test_an_epoch_begins_with_a_scan_however_slowly_the_last_one_ended(trees, slow, mount):
    nas = slow(trees, kind="nfs", attr_timeout=TTL)
    made = mount("--ttl=4", source=nas.path)
    names = [made / "few" / FEW.name(number) for number in range(FEW.count)]
    began = time.monotonic()
    for name in names[:150]:
        name.stat()
    time.sleep(max(0, began + 2.3 - time.monotonic()))
    names[150].stat()
    time.sleep(4.3)
    nas.reset()
    for name in names[:40]:
        name.stat()
    assert nas.counters().calls < 30


def swap_folder(folder):
    folder.rename(folder.with_name("old"))
    folder.mkdir()
    (folder / "link").write_text("new")


def link_folder(folder):
    folder.rename(folder.with_name("old"))
    folder.with_name("other").mkdir()
    (folder.with_name("other") / "link").write_text("new")
    folder.symlink_to("other")


def make_folder(folder):
    (folder / "file").unlink()
    (folder / "file").mkdir()


def retarget(folder):
    (folder / "other").write_text("new")
    (folder / "link").unlink()
    (folder / "link").symlink_to("other")


def rewrite_in_time(folder):
    found = (folder / "file").stat()
    (folder / "file").write_text("new")
    os.utime(folder / "file", ns=(found.st_atime_ns, found.st_mtime_ns))


def test_no_change_elsewhere_passes_for_none(source, mount):
    changes = [swap_folder, link_folder, make_folder, rewrite_in_time, retarget]
    changes.append(lambda folder: (folder / "file").unlink())
    folders = [f"{number}/data" for number in range(len(changes))]
    for folder in folders:
        (source / folder).mkdir(parents=True)
        (source / folder / "file").write_text("old")
        (source / folder / "link").symlink_to("file")
    time.sleep(SETTLE_SECONDS)
    made = mount(f"--ttl={TTL}")

    def texts(root):
        return [outcome((root / folder / "link").read_text) for folder in folders]

    for _ in range(3):
        assert texts(made.path) == ["old"] * len(changes)
        time.sleep(TTL)
    texts(made.path)
    for change, folder in zip(changes, folders, strict=True):
        change(source / folder)
    time.sleep(TTL + 0.1)
    assert texts(made.path) == texts(source) == ["new", "new", "EISDIR", "new", "new", "ENOENT"]


def test_a_lookup_outlives_the_daemon_whose_worker_waits_for_the_source(trees, slow, mount):
    nas = slow(trees)
    made = mount(f"--ttl={TTL}", source=nas.path, expect="took over|source")
    read(made / "few", FEW, [1, 2])
    time.sleep(TTL)
    nas.hang("lookup", FEW.name(2))
    with Job(read, made / "few", FEW, [2]) as reader:
        wait_until(lambda: nas.counters().faults, "the lookup to hang")
        os.kill(made.pid, signal.SIGKILL)
        nas.heal()
        reader.result()
    made.adopt()
