"""A plain user's job on a NAS that counts its calls. A module's tests share one."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from preloadkit import Place, running

from admin.plain_users import public  # noqa: F401
from rig import plain_user
from rig.slow import SlowSource

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def nobody(privileges, public):  # noqa: F811
    (public / "preload").mkdir()
    with plain_user.open_install(public / "preload") as options:
        yield options | plain_user.AS_NOBODY


@pytest.fixture(scope="module")
def grounds(privileges):
    top = Path(tempfile.mkdtemp(prefix="cachefs-test-", dir="/var/tmp"))
    top.chmod(0o755)
    for name in ("device", "real"):
        (top / name).mkdir()
    os.chown(top / "real", plain_user.NOBODY, plain_user.NOBODY)
    nas = SlowSource(top / "real", top / "nas", server_locks=True)
    with plain_user.fuse_device(top / "device"), nas:
        yield nas
    shutil.rmtree(top)


@pytest.fixture(scope="module")
def shared_job(grounds, nobody):
    flags = "--ttl", "0.5", "--immutable", "frozen*/", "--bypass", "*.live"
    home = grounds.path.with_name("home")
    with running(
        grounds.path, home, nobody, *flags, expect="idle/data.mdb.*refused a write"
    ) as job:
        yield job


@pytest.fixture
def folder(grounds):
    """A new folder, as the NAS shows it."""
    name = f"test{next(_NUMBERS)}"
    (grounds.backing / name).mkdir()
    os.chown(grounds.backing / name, plain_user.NOBODY, plain_user.NOBODY)
    return grounds.path / name


@pytest.fixture
def at(shared_job, grounds, folder):
    with Place(shared_job, grounds, folder) as place:
        yield place


@pytest.fixture
def start(grounds, nobody, folder):
    """Call with flags for a job of the test's own. `with` ends it early, and the cache stays."""
    home = grounds.path.with_name(f"home-{folder.name}")
    with contextlib.ExitStack() as stack:

        def call(*flags, user=nobody, nas=None, **options):
            nas = stack.enter_context(nas) if nas else grounds
            own, seen = stack.enter_context(contextlib.ExitStack()), nas.path / folder.name
            job = own.enter_context(running(seen, home, user, *flags, **options))
            place = stack.enter_context(Place(job, nas, seen))
            place.push(own)
            return place

        yield call
