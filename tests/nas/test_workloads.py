"""The four workloads that cachefs exists for, in small, and without their heavy libraries."""

import io
import os
import random
import resource
import signal
import socket
import subprocess

import h5py
import lmdb
import pytest
from files import ARRAY, BIG, MIB, comes_to, noise, opened, read_afresh, same
from people import ROOT
from stage import CACHED

from rig.jobs import Job, apart, together
from rig.mounts import wait_until

MAKEFILE = """
model.checkpoint: big
\tcat big > $@.tmp && mv $@.tmp $@ && touch saved && exec sleep 100
"""


def table(rows):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["rows"] = rows
    return buffer.getvalue()


@pytest.mark.on(mounters=CACHED)
@pytest.mark.logs("(dropped its cached copy|the cache disk failed): No such file or directory$")
def test_returnn_trainers_share_a_small_cache_with_a_tmp_cleaner(site):
    def train(rank):
        for number in random.Random(rank).sample(range(8), 8):
            with (
                h5py.File(tight.seen / f"features{number}.h5") as features,
                h5py.File(tight.seen / f"alignments{number}.h5") as alignments,
            ):
                assert (features["rows"][:] == ARRAY.repeat(3) + number).all()
                assert (alignments["rows"][:] == ARRAY[:1000] - number).all()

    def clean():
        script = 'while sleep 1; do find "$0" -name "*.chunks" -delete; done'
        os.execvp("sh", ["sh", "-c", script, tight.mount.cache])

    contents = {f"features{n}.h5": table(ARRAY.repeat(3) + n) for n in range(8)}
    site.put(contents | {f"alignments{n}.h5": table(ARRAY[:1000] - n) for n in range(8)})
    tight = site.anew("--cache-size=4M")
    # Only the cache's owner can clean it, and so only they can kill the cleaner.
    cleaner = site.stage.admin.call(Job, clean)
    site.stack.callback(site.stage.admin.call, cleaner.__exit__)
    together(*((train, rank) for rank in range(4)))


def test_lhotse_workers_pass_descriptors_and_none_is_lost(site):
    batches = 150

    def work(channel):
        for _ in range(batches):
            with opened(site.seen / "big") as fd:
                socket.send_fds(channel, [b"x"], [fd])
            channel.recv(1)

    def train():
        limit = len(os.listdir("/proc/self/fd")) + 40
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        ours, theirs = socket.socketpair()
        ours.settimeout(60)
        with Job(work, theirs):
            for offset in range(0, batches * 9000, 9000):
                _, [fd], _, _ = socket.recv_fds(ours, 1, 1)
                assert same(os.pread(fd, 9000, offset), BIG[offset : offset + 9000])
                os.close(fd)
                ours.send(b"x")

    def daemons():
        return len(ROOT.call(os.listdir, f"/proc/{site.mount.pid}/fd")) if site.mount else 0

    before = daemons()
    apart(train)
    assert comes_to(True, lambda: daemons() <= before + 5)


@pytest.mark.basic
@pytest.mark.on(mounters=CACHED)
def test_tesstrains_checkpoint_is_restored_after_make_deletes_it(site):
    checkpoint = site.seen / "model.checkpoint"
    (site.seen / "Makefile").write_text(MAKEFILE)
    checkpoint.write_text("an earlier checkpoint")
    os.utime(checkpoint, (1e9, 1e9))
    with subprocess.Popen(["make", "-C", site.seen], start_new_session=True) as make:
        wait_until(lambda: (site.real / "saved").exists() or make.poll(), "the trainer to save")
        assert make.poll() is None, "make failed"
        os.killpg(make.pid, signal.SIGTERM)
    assert not checkpoint.exists()
    site.mount.run("restore", checkpoint)
    assert same(read_afresh(checkpoint), BIG)
    assert same(read_afresh(site.other / checkpoint.name), BIG)


@pytest.mark.basic
@pytest.mark.on(mounters=CACHED)
@pytest.mark.parametrize("writemap", [False, True], ids=["write", "writemap"])
def test_digits_builds_an_lmdb_in_small_commits(site, writemap):
    records = {noise(number, 8).hex().encode(): noise(number, 1500) for number in range(750)}

    def build():
        pending = list(records.items())
        with lmdb.open(str(site.seen / "built"), map_size=MIB // 16, writemap=writemap) as env:
            while pending:
                try:
                    with env.begin(write=True) as txn:
                        txn.cursor().putmulti(pending[:25])
                    del pending[:25]
                except lmdb.MapFullError:
                    env.set_mapsize(env.info()["map_size"] * 2)

    def check(folder):
        with lmdb.open(str(folder / "built"), readonly=True, lock=False) as env, env.begin() as txn:
            return same(dict(txn.cursor()), records)

    apart(build)
    for folder in (site.real, site.other, site.seen):
        assert apart(check, folder)
