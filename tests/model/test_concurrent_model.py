"""The model test, briefly. `scripts/stress --only-model` runs it at length."""

import pytest

from modeltest.run import Run


@pytest.mark.parametrize(
    ("seed", "setting"), [(1, "plain"), (2, "local"), (3, "slow"), (4, "local")]
)
def test_concurrent_users_and_outside_changes_keep_the_promises(privileges, work, seed, setting):
    run = Run(work, seed, setting)
    run.go(seconds=5)
    if run.findings:
        pytest.fail(run.explain(), pytrace=False)
    assert run.counts["steps: audit_mount"] == 1
    assert run.counts["bytes checked"] > 0
