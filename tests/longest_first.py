"""Each worker starts with its share of the long tests, so that none runs alone at the end."""

import pytest


def is_long(item):
    return bool(item.get_closest_marker("long") or item.get_closest_marker("stacks"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist's worksteal gives each worker one equal stretch, and steals from a stretch's end.

    The other tests keep their order, in which neighbours share mounts and files.
    """
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    long, rest = list(filter(is_long, items)), [item for item in items if not is_long(item)]
    ordered = []
    for worker in range(workers):
        first = long[worker::workers]
        room = max(0, (len(items) - len(ordered)) // (workers - worker) - len(first))
        ordered += first + rest[:room]
        del rest[:room]
    if workers > 1:
        items[:] = ordered + rest
