"""The daemon checks an announced file ahead of the job, whose open then needs no source."""

import time

import pytest
from preloadkit import Place, running

from rig.mounts import wait_until

FLAGS = "--ttl", "1h", "--immutable", "frozen/"
HELPERS = """
import cachefs

def read(name):
    with open(name, "rb") as file:
        return file.read()
"""


@pytest.fixture(scope="module")
def job(grounds, nobody):
    with running(grounds.path, grounds.path.with_name("announcing"), nobody, *FLAGS) as made:
        yield made


@pytest.fixture
def at(job, grounds, folder):
    with Place(job, grounds, folder) as place:
        place(HELPERS)
        yield place


def announce(at, *names):
    """It returns once they are vouched for. The job stays at the start, so they stay awaited."""
    at.put(dict.fromkeys(names, b"old"))
    at(f"order = iter(cachefs.ahead({['/first', *names]!r})); next(order)")

    def need_no_source():
        opens = at.nas.counters().opens
        places = at(f"[opened(name) for name in {names!r}]")
        return set(places) == {"cache"} and at.nas.counters().opens == opens

    wait_until(need_no_source, "opens that do not ask the source")


def test_the_job_sees_its_own_changes(at):
    names = "rewritten", "removed", "replaced", "frozen/removed", "written late"
    announce(at, *names, "moved/file", "closed/file")
    at("with open('rewritten', 'r+b') as file: file.write(b'new')")
    at("os.unlink('removed'); os.unlink('frozen/removed')")
    at("open('draft', 'wb').write(b'new'); os.replace('draft', 'replaced')")
    assert [at(f"read({name!r})") for name in names[:4]] == [b"new", "ENOENT", b"new", "ENOENT"]
    assert at("os.rename('moved', 'away'); read('moved/file')") == "ENOENT"

    at("late = open('written late', 'r+b')")
    time.sleep(0.2)  # for the daemon to check it, while it is still the same
    at("late.write(b'new'); late.close()")
    time.sleep(0.6)  # and to find that the writer has gone
    assert at("read('written late')") == b"new"
    assert at("os.chmod('closed', 0); read('closed/file')") == "EACCES"


def test_a_folder_that_the_job_closes_hides_its_immutable_files(at):
    announce(at, "frozen/file")
    assert at("os.chmod('frozen', 0); read('frozen/file')") == "EACCES"


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_a_lock_of_any_process_of_the_job_shows_what_was_done_elsewhere(at, lock):
    announce(at, "guarded")
    (at.real / "guarded").write_bytes(b"new")
    at.process()(f"lock = open('lock', 'w'); fcntl.{lock}(lock, fcntl.LOCK_EX)")
    assert at("read('guarded')") == b"new"


def test_a_new_job_sees_what_was_done_before_it(at, grounds):
    announce(at, "file")
    (at.real / "file").write_bytes(b"new")
    places = "--cache-dir", at.job.cache, "--log-file", at.job.log
    command = "run", grounds.path, "--quiet", *FLAGS, *places, "--", "cat", at.seen / "file"
    assert at.job.cachefs(*command) == "new"
