"""The slow source counts, delays and fails as the other tests assume."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.mounts import MIB, wait_until

DATA = os.urandom(4 * MIB)
USER, GROUP = 5001, 5002


@pytest.fixture
def nas(source, slow):
    (source / "data").write_bytes(DATA)
    (source / "other").write_bytes(b"other")
    return slow()


def can_read(path, groups=()):
    command = ["cat", path]
    done = subprocess.run(command, user=USER, group=USER, extra_groups=groups, capture_output=True)
    return done.returncode == 0


def test_counters_show_every_byte_of_every_pass(nas):
    for _ in range(2):
        assert (nas.path / "data").read_bytes() == DATA
    with open(nas.path / "new", "wb", buffering=0) as file:
        file.write(DATA)
        os.fsync(file.fileno())
        wait_until(lambda: nas.counters().open_files == 1, "the readers' releases")
    assert sorted(os.listdir(nas.path)) == ["data", "new", "other"]
    seen = nas.counters()
    assert (seen.read_bytes, seen.written_bytes) == (2 * len(DATA), len(DATA))
    assert (seen.opens, seen.fsyncs, seen.readdirs) == (3, 1, 1)
    assert seen.writes <= 5
    nas.reset()
    assert nas.counters().read_bytes == 0


def test_changes_and_attributes_are_those_of_the_backing_folder(nas, source):
    (nas.path / "folder").mkdir()
    (nas.path / "other").rename(nas.path / "folder/moved")
    os.link(nas.path / "folder/moved", nas.path / "hard")
    os.symlink("hard", nas.path / "soft")
    os.setxattr(nas.path / "hard", "user.note", b"x")
    os.truncate(nas.path / "hard", 8 * MIB)
    os.utime(nas.path / "hard", ns=(1, 1_234_567_891))
    os.utime(nas.path / "soft", ns=(1, 7), follow_symlinks=False)
    ours, theirs = (nas.path / "soft").stat(), (source / "folder/moved").stat()
    assert ours.st_ino == theirs.st_ino
    assert (ours.st_mtime_ns, ours.st_nlink, ours.st_size) == (1_234_567_891, 2, 8 * MIB)
    assert os.getxattr(source / "hard", "user.note") == b"x"
    assert os.listxattr(nas.path / "hard") == ["user.note"]
    with open(nas.path / "hard", "rb") as file:
        assert file.seek(0, os.SEEK_HOLE) < MIB


def test_an_open_file_outlives_its_replacement(nas, source):
    with open(nas.path / "data", "rb") as file:
        (source / "other").rename(source / "data")
        assert os.fstat(file.fileno()).st_nlink == 0
        assert file.read() == DATA
    assert (nas.path / "data").read_bytes() == b"other"


def test_requests_take_the_latency_and_readers_share_one_link(nas, source):
    (source / "other").write_bytes(DATA)
    nas.set_link(latency=0.1)
    start = time.monotonic()
    (nas.path / "data").stat()
    assert time.monotonic() - start >= 0.1
    nas.set_link(latency=0, bandwidth=4 * len(DATA))
    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: (nas.path / name).read_bytes(), ["data", "other"]))
    assert time.monotonic() - start >= 0.5


def test_300_hung_lookups_do_not_block_their_folder(nas):
    nas.hang("lookup", match="/stuck")
    with ThreadPoolExecutor(300) as pool:
        try:
            stuck = [pool.submit((nas.path / f"stuck{i}").exists) for i in range(300)]
            wait_until(lambda: nas.counters().lookups == 300, "all lookups to arrive")
            assert (nas.path / "other").read_bytes() == b"other"
            assert not any(lookup.done() for lookup in stuck)
        finally:
            nas.heal()
    assert not any(lookup.result() for lookup in stuck)


def test_a_hung_caller_can_be_killed(nas):
    nas.hang()
    reader = subprocess.Popen(["cat", nas.path / "data"])
    wait_until(lambda: nas.counters().faults == 1, "the lookup to be held up")
    reader.kill()
    assert reader.wait(30) == -9


def test_a_failure_meets_only_its_requests_and_ends_after_its_turns(nas):
    nas.fail(errno.ENOSPC, "open", match="data", times=2)
    assert (nas.path / "other").read_bytes() == b"other"
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            (nas.path / "data").read_bytes()
    assert (nas.path / "data").read_bytes() == DATA
    assert nas.counters().faults == 2


def test_one_kind_of_request_can_be_healed_alone(nas):
    nas.fail(errno.EIO, "open,unlink")
    nas.heal("open")
    assert (nas.path / "other").read_bytes() == b"other"
    with pytest.raises(OSError, match="Input/output"):
        (nas.path / "other").unlink()


def test_reads_fail_from_an_offset(nas):
    nas.fail(errno.EIO, "read", offset=3 * MIB)
    with open(nas.path / "data", "rb", buffering=0) as file:
        assert file.read(MIB) == DATA[:MIB]
        with pytest.raises(OSError, match="Input/output"):
            os.pread(file.fileno(), 1, 3 * MIB)
        nas.heal()
        assert file.readall() == DATA[MIB:]


@pytest.mark.parametrize("after", [False, True])
def test_a_failed_change_is_applied_only_if_it_fails_after(nas, source, after):
    nas.fail(errno.EIO, "unlink", after=after)
    with pytest.raises(OSError, match="Input/output"):
        (nas.path / "data").unlink()
    assert (source / "data").exists() != after


def test_a_flush_error_reaches_only_a_writer(nas):
    nas.fail(errno.EDQUOT, "flush")
    (nas.path / "data").open("r+b").close()
    with pytest.raises(OSError, match="quota"):
        (nas.path / "new").write_bytes(b"x")


def test_short_reads_return_the_right_bytes(nas):
    nas.short_reads(times=1)
    with open(nas.path / "data", "rb", buffering=0) as file:
        assert file.read(8192) == DATA[:4096]
        assert file.read(8192) == DATA[4096:12288]
    assert nas.counters().faults == 1


def test_modes_groups_and_server_rules_decide_for_each_caller(nas, source):
    os.chown(source / "data", 0, GROUP)
    (source / "data").chmod(0o640)
    assert can_read(nas.path / "data", [GROUP])
    assert not can_read(nas.path / "data")
    nas.allow(USER, "data")
    nas.deny(USER, "other")
    assert can_read(nas.path / "data")
    assert not can_read(nas.path / "other")
    assert (nas.path / "other").read_bytes() == b"other"
    nas.heal()
    assert can_read(nas.path / "other")


def test_root_can_be_squashed(source, slow):
    (source / "private").touch(0o600)
    with pytest.raises(PermissionError):
        (slow(squash_root=True).path / "private").read_bytes()


def test_a_killed_server_leaves_an_empty_folder_and_can_start_again(nas):
    nas.kill()
    assert os.listdir(nas.path) == []
    nas.start()
    assert (nas.path / "data").read_bytes() == DATA


def test_it_serves_more_files_than_it_has_descriptors(privileges, source):
    names = [str(number) for number in range(600)]
    for name in names:
        (source / name).write_text(name)
    script = """
import pathlib, resource, sys
from rig.slow import SlowSource
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
with SlowSource(*map(pathlib.Path, sys.argv[1:]), attr_timeout=60) as nas:
    print(*(path.read_text() for path in nas.path.iterdir()))
"""
    command = [sys.executable, "-c", script, source, source.with_name("nas")]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ":".join(sys.path)})
    assert sorted(output.decode().split()) == sorted(names)
