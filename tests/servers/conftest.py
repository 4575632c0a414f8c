"""Machines that mount one folder through stand-in clients with the traits of real ones."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from admin.plain_users import as_user, fuse_device, public  # noqa: F401
from reading.sites import Site, anywhere, kit, module_mounts, site_on, stock  # noqa: F401
from rig.mounts import Mount
from rig.slow import SlowSource


@pytest.fixture
def machine(kit, slow, mount, is_plain):  # noqa: F811
    """Call with flags, and SlowSource's options, for the kit on a client and mount of its own."""

    def start(*flags, expect=None, **options):
        nas = slow(kit, **options)
        made = None if is_plain else mount(*flags, source=nas.path, expect=expect)
        nas.reset()
        return Site(kit, made.path if made else nas.path, made, nas)

    return start


# Not the session: tests of other modules list the mounts and caches that they see.
@pytest.fixture(scope="module")
def cluster(privileges, stock):  # noqa: F811
    """Call with `is_plain` and a number for that machine's client of the stock, and its mount."""
    made = {}
    with contextlib.ExitStack() as stack:

        def start(is_plain):
            work = Path(stack.enter_context(tempfile.TemporaryDirectory("", "cachefs-test-")))
            nas = stack.enter_context(SlowSource(stock.root, work / "nas", server_locks=True))
            if is_plain:
                return nas, None
            mount = Mount(nas.path, work / "mount", work / "cache", "--cache-size=1G", "--ttl=1h")
            stack.callback(mount.destroy)
            return nas, mount.start()

        def get(is_plain, number):
            if (is_plain, number) not in made:
                made[is_plain, number] = start(is_plain)
            return made[is_plain, number]

        yield get


def _visit(nas, mount, folder):
    earlier = len(mount.warnings()) if mount else 0
    yield Site(folder, (mount or nas).path / folder.name, mount, nas)
    nas.heal()
    assert not mount or mount.warnings()[earlier:] == []


@pytest.fixture
def here(cluster, is_plain, kit):  # noqa: F811
    """The kit on a machine whose server has locks. No TTL runs out, so only a lock refreshes it."""
    yield from _visit(*cluster(is_plain, 1), kit)


@pytest.fixture
def there(cluster, is_plain, kit):  # noqa: F811
    """The same, on a second machine."""
    yield from _visit(*cluster(is_plain, 2), kit)
