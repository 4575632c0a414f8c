"""Fixtures for the guest of `scripts/test --nas`.

A test that takes `site` runs for each protocol and each mounter, as that mount's user. The marker
`on` narrows them. Tests are sorted by their kind of mount, so each kind is mounted once.
A logged warning fails a test, unless its marker `logs` has a pattern for it.

The whole matrix takes too long, so most of it is marked `exhaustive` and left out unless asked for.
"""

import contextlib
import itertools
import re

import pytest
from exports import EXPORT, PROTOCOLS, new_folder, reconnect
from files import build_kit
from stage import CACHED, MOUNTERS, Stage

KINDS = list(itertools.product(PROTOCOLS, MOUNTERS))
QUICK_KINDS = [("nfs3", "root"), ("nfs4", "alice"), ("smb", "shared")]
USUAL_KINDS = [("nfs3", "shared"), ("nfs4", "root"), ("smb", "alice")]


def pytest_configure():
    if not EXPORT.is_dir():
        raise pytest.UsageError("run these tests with scripts/test --nas")


def marks_of(kind, basic, mounters):
    if quick := basic and kind in QUICK_KINDS:
        yield pytest.mark.quick
    about_users = not set(CACHED) <= set(mounters)
    if kind[1] == "bare" or not (quick or about_users or kind in USUAL_KINDS):
        yield pytest.mark.exhaustive


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        only = marker.kwargs if marker else {}
        mounters = only.get("mounters", MOUNTERS)
        basic = metafunc.definition.get_closest_marker("basic")
        kinds = [
            pytest.param(kind, marks=list(marks_of(kind, basic, mounters)))
            for kind in itertools.product(only.get("protocols", PROTOCOLS), mounters)
        ]
        metafunc.parametrize("kind", kinds, ids="-".join)


def pytest_collection_modifyitems(items):
    def place(item):
        return KINDS.index(item.callspec.params["kind"]) if "kind" in item.fixturenames else -1

    items.sort(key=place)


def pytest_pyfunc_call(pyfuncitem):
    if (site := pyfuncitem.funcargs.get("site")) is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    test = site.stage.user.start(pyfuncitem.obj, **arguments)
    try:
        test.result()
    finally:
        site.stage.stuck = not test.done()
        lines = site.stage.new_warnings()
        pyfuncitem.add_report_section("call", "cachefs log", "\n".join(lines))
    assert site.stage.usable(), "the daemon died"
    expected = [pattern for mark in pyfuncitem.iter_markers("logs") for pattern in mark.args]
    for line in lines:
        assert any(re.search(pattern, line) for pattern in expected), f"unexpected: {line}"
    return True


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """A run is long and may be cut short, so give each failure's reason and each figure at once."""
    if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
        print(f"\n    {crash.message.splitlines()[0][:200]}", end="", flush=True)
    if report.when == "call" and report.user_properties:
        figures = ", ".join(f"{name}: {value}" for name, value in report.user_properties)
        print(f"\n    {figures}", end="", flush=True)


@pytest.fixture(scope="session")
def stage_of():
    """Call with a kind for its Stage. One is mounted at a time, and replaced if a test broke it."""
    template, current = new_folder("/var/tmp"), None
    build_kit(template)

    def get(kind):
        nonlocal current
        if current and ((current.protocol, current.mounter) != kind or not current.as_new()):
            if current.stuck:
                reconnect()
            ended, current = current, None
            ended.close()
        if current is None:
            current = Stage(*kind, template)
            current.start()
        return current

    yield get
    if current:
        current.close()


@pytest.fixture
def site(stage_of, kind):
    with contextlib.ExitStack() as stack:
        yield stage_of(kind).site(stack)
