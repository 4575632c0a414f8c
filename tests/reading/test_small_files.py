"""Small files go in batches, and the fast path answers their lookups."""

import os
import time

import pytest

from rig.mounts import settle, wait_until

pytestmark = pytest.mark.fast_only
COUNT, SIZE = 300, 5000


@pytest.fixture
def files(source):
    files = {f"file{number}": os.urandom(SIZE) for number in range(COUNT)}
    for name, data in files.items():
        (source / name).write_bytes(data)
    settle(source)
    return files


def read_all(mounted, names):
    return {name: (mounted / name).read_bytes() for name in names}


def test_a_few_opens_fetch_no_siblings_and_many_fetch_the_rest(files, mount):
    mounted, names = mount(), list(files)
    read_all(mounted, names[:10])
    assert mounted.status()["source_bytes"] == 10 * SIZE
    read_all(mounted, names[:100])
    wait_until(lambda: mounted.status()["cached_files"] > 110, "siblings to be fetched")
    assert read_all(mounted, names) == files


def test_batches_after_a_remount_fetch_only_what_was_damaged_or_changed(source, files, mount):
    mounted = mount()
    mounted.run("warm", mounted.path)
    mounted.stop()
    for cached in sorted(mounted.cache_files())[::30]:
        cached.write_bytes(bytes(SIZE))
    files["file299"] = os.urandom(SIZE)
    (source / "file299").write_bytes(files["file299"])
    mounted.start()
    assert read_all(mounted, files) == files
    assert mounted.status()["source_bytes"] in (10 * SIZE, 11 * SIZE)
    assert all("damaged" in line for line in mounted.warnings())
    mounted.log.write_text("")


def test_names_that_the_fast_path_answers_expire_and_follow_our_changes(source, files, mount):
    mounted = mount("--ttl", "0.5")
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        assert read_all(mounted, files) == files
    (mounted / "file0").unlink()
    (mounted / "file1").rename(mounted / "file2")
    assert not (mounted / "file0").exists() and not (mounted / "file1").exists()
    (source / "file3").unlink()
    (source / "file4").write_bytes(b"from elsewhere")
    time.sleep(0.6)
    assert not (mounted / "file3").exists()
    assert read_all(mounted, ["file2", "file4"]) == {
        "file2": files["file1"],
        "file4": b"from elsewhere",
    }
