"""Fixtures that let a user who is not root run cachefs and mount."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from rig import plain_user


@pytest.fixture(scope="session")
def public():
    path = Path(tempfile.mkdtemp(prefix="cachefs-admin-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="session")
def as_user(privileges, public):
    """Call with a User to get subprocess options. The checkout may be closed to that user."""
    with plain_user.open_install(public) as open_options:

        def options(user, **variables):
            return user.options | open_options | {"env": open_options["env"] | variables}

        yield options


@pytest.fixture
def fuse_device(privileges, work):
    """Call with a mode to give /dev/fuse a node of this test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda mode: stack.enter_context(
            plain_user.fuse_device(Path(tempfile.mkdtemp(dir=work)), mode)
        )
