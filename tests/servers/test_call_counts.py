"""The calls that the server gets, against those of a job that reads it directly."""

import os
import time

import pytest

from reading.probes import noise
from rig.mounts import MIB, settle

CLIPS = {f"clips{number % 2}/{number}": noise(number, 5000) for number in range(400)}
STREAM_MIB = 256


@pytest.fixture(scope="module")
def dataset(stock):
    folder = stock.folder()
    for name, data in CLIPS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "stream").write_bytes(noise("stream", MIB) * STREAM_MIB)
    settle(folder)
    return folder


def cost(nas, job, folder):
    nas.reset()
    job(folder)
    return nas.counters().calls


def stream(folder):
    with open(folder / "stream", "rb", buffering=0) as file:
        assert sum(map(len, iter(lambda: file.read(MIB), b""))) == STREAM_MIB * MIB


def listing(folder):
    assert len(os.listdir(folder / "clips0")) == len(CLIPS) / 2


def epoch(folder):
    for name, data in CLIPS.items():
        assert (folder / name).read_bytes() == data


def test_a_cold_stream_costs_at_most_a_tenth_more(dataset, slow, mount):
    bare, nas = (slow(dataset, attr_timeout=60) for _ in range(2))
    made = mount(source=nas.path)
    assert cost(nas, stream, made.path) <= 1.1 * cost(bare, stream, bare.path)


# Lustre's listings bring no attributes, so there each stat is a call.
@pytest.mark.parametrize(("kind", "attr_timeout"), [("nas", 60), ("lustre", 0)])
def test_a_listing_costs_about_as_much(dataset, slow, mount, kind, attr_timeout):
    bare, nas = (slow(dataset, attr_timeout=attr_timeout, kind=kind) for _ in range(2))
    made = mount(source=nas.path)
    assert cost(nas, listing, made.path) <= cost(bare, listing, bare.path) + len(CLIPS) / 10


@pytest.mark.parametrize("flags", [(), ("--shared",)], ids=["own", "shared"])
def test_past_the_ttl_a_folder_that_is_only_listed_is_not_read_again(dataset, slow, mount, flags):
    nas = slow(dataset, attr_timeout=60, kind="nfs")
    made = mount("--ttl=1", *flags, source=nas.path)
    listing(made.path)
    for _ in range(2):
        time.sleep(1.1)
        cost(nas, listing, made.path)
        assert nas.counters().readdirs == 0


@pytest.mark.parametrize("kind", ["nfs", "cifs"])
def test_a_second_walk_reads_no_folder_twice(dataset, slow, mount, kind):
    def folders_read(folder):
        nas.reset()
        assert sum(len(files) for _, _, files in os.walk(folder)) == len(CLIPS) + 1
        return nas.counters().readdirs

    nas = slow(dataset, attr_timeout=60, kind=kind, latency=0.01)
    made = mount("--ttl=2", source=nas.path)
    first = folders_read(made.path)
    time.sleep(2.1)
    assert folders_read(made.path) <= first


@pytest.mark.parametrize("pause", [0, 1.1])
def test_a_listing_that_a_stat_of_each_name_follows_keeps_its_one_scan(dataset, slow, mount, pause):
    def long_listing(folder):
        paths = list((folder / "clips0").iterdir())
        time.sleep(pause)
        assert {path.stat().st_size for path in paths} == {5000}

    nas = slow(dataset, attr_timeout=1, kind="nfs")
    made = mount("--ttl=2", source=nas.path)
    long_listing(made.path)
    for _ in range(2):
        time.sleep(2.1)
        assert cost(nas, long_listing, made.path) <= len(CLIPS) / 20


def test_a_warm_epoch_past_the_ttl_costs_at_most_a_tenth(dataset, slow, mount):
    """On a NAS that is far enough for a scan to be worth its processor time."""
    bare, nas = slow(dataset, attr_timeout=60), slow(dataset, attr_timeout=60, latency=0.002)
    made = mount("--ttl=2", source=nas.path)
    epoch(bare.path)
    epoch(made.path)
    time.sleep(2)
    assert cost(nas, epoch, made.path) <= cost(bare, epoch, bare.path) / 10


def test_a_listing_of_names_alone_gives_each_kind_and_number(source, slow, mount):
    def seen(folder):
        return {
            entry.name: (entry.is_dir(), entry.is_file(), entry.is_symlink(), entry.inode())
            for entry in os.scandir(folder)
        }

    (source / "folder").mkdir()
    (source / "file").touch()
    (source / "link").symlink_to("folder")
    os.mkfifo(source / "fifo")
    nas = slow(source, kind="lustre")
    made = mount(source=nas.path)
    assert seen(made.path) == seen(nas.path)
    (source / "file").unlink()
    assert seen(made.path) == seen(nas.path)


@pytest.mark.parametrize("kind", ["nfs", "cifs"])
def test_no_stat_makes_the_client_flush_a_checkpoint_or_a_small_file(source, slow, mount, kind):
    """With a long TTL: a copy that expires meanwhile is worth one stat."""
    nas = slow(source, attr_timeout=60, kind=kind)
    made, block = mount("--ttl=1h", source=nas.path), noise("block", MIB // 8)
    for name, writes in ("checkpoint", 64), ("checkpoint", 64), ("small", 2):
        with open(made / name, "wb", buffering=0) as file:
            for _ in range(writes):
                file.write(block)
        assert (source / name).read_bytes() == block * writes
    assert nas.counters().stat_flushes == 0
