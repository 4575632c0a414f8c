"""Which tests need root, and --no-mount, which runs the others.

A test that mounts or switches users takes the `privileges` fixture, mostly through another
fixture. Every other test runs with root's capabilities dropped, so one that fails to say so fails.
"""

import contextlib
import os

import pytest

from rig.plain_user import no_capabilities

HINT = "It ran with no capabilities. If it mounts or switches users, give it `privileges`."


def pytest_addoption(parser):
    parser.addoption("--no-mount", action="store_true", help="only the tests that need no root")


@pytest.fixture(scope="session")
def privileges():
    """Lets a test mount, and switch users."""


def is_privileged(item):
    return "privileges" in item.fixturenames


def pytest_collection_modifyitems(config, items):
    if config.getoption("no_mount"):
        config.hook.pytest_deselected(items=list(filter(is_privileged, items)))
        items[:] = [item for item in items if not is_privileged(item)]


@contextlib.contextmanager
def rights_of(item):
    if is_privileged(item) or os.geteuid() != 0:
        yield
        return
    try:
        with no_capabilities():
            yield
    except Exception:
        item.add_report_section("call", "hint", HINT)
        raise


# Not the teardown, which may end a mount that earlier tests shared.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with rights_of(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with rights_of(item):
        return (yield)
