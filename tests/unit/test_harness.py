"""What decides which tests run, in which order, and with which rights."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import longest_first


def effective_capabilities(status):
    return int(status.partition("CapEff:")[2].split()[0], 16)


def of_this_thread_and_a_child():
    child = subprocess.check_output(["cat", "/proc/self/status"], text=True)
    return list(map(effective_capabilities, (Path("/proc/thread-self/status").read_text(), child)))


def test_a_test_that_asks_for_no_privileges_has_none():
    assert of_this_thread_and_a_child() == [0, 0]


def test_the_next_test_that_asks_for_them_has_them_back(privileges):
    assert all(of_this_thread_and_a_child())


@pytest.mark.parametrize(
    ("workers", "given", "wanted"),
    [(1, "abcX", "abcX"), (2, "abcdeXYZ", "XZabYcde"), (3, "aXbcdeY", "XaYbcde"), (4, "XY", "XY")],
)
def test_each_workers_stretch_starts_with_long_tests(monkeypatch, workers, given, wanted):
    monkeypatch.setattr(longest_first, "is_long", str.isupper)
    config, items = SimpleNamespace(workerinput={"workercount": workers}), list(given)
    longest_first.pytest_collection_modifyitems(config, items)
    assert "".join(items) == wanted
