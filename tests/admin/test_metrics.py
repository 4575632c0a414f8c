"""The metrics of several mounts on one port, the alert rules, and errors that jobs get."""

import contextlib
import errno
import http.client
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from adminkit import TRAIN, check
from prometheus_client.parser import text_string_to_metric_families

from cachefs import version
from rig.mounts import cachefs, wait_until

RULES = Path(__file__).parents[2] / "scripts/prometheus/alerts.yml"


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def page_at(address):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as link:
        try:
            link.request("GET", "/metrics")
            return link.getresponse().read().decode()
        except ConnectionError:
            return ""


def value(address, name, mounted, **labels):
    labels["mountpoint"] = str(mounted.path)
    families = text_string_to_metric_families(page_at(address))
    samples = (sample for family in families for sample in family.samples)
    found = (s.value for s in samples if s.name == f"cachefs_{name}" and s.labels == labels)
    return next(found, None)


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_mounts_share_a_port_whichever_of_them_goes(mount, tree, work, address):
    odd = work / 'a "quoted"\\ näme'
    first, second, third = (
        mount("--metrics", address, source=tree, path=path, expect="died|killed|took over")
        for path in (None, odd, None)
    )
    check(second.path, tree, TRAIN)
    assert [value(address, "cached_files", made) for made in (first, second, third)] == [0, 4, 0]
    assert value(address, "build_info", second, version=version.VERSION) == 1

    os.kill(first.pid, signal.SIGKILL)
    wait_until(lambda: value(address, "restarts_total", first) == 1, "the restart to show")
    first.pid = first.status()["pid"]
    first.stop()
    wait_until(lambda: value(address, "up", second) == 1, "another mount to take the port")
    assert value(address, "up", first) is None
    third.kill()
    wait_until(lambda: value(address, "up", third) == 0, "the dead mount to show")


def test_a_daemon_starts_again_while_another_program_has_its_port(mount, tree, address):
    mounted = mount("--metrics", address, source=tree, expect="died|killed|took over")
    keepers = mounted.status()["keepers"]
    for pid in keepers:
        os.kill(pid, signal.SIGSTOP)
    os.kill(mounted.pid, signal.SIGKILL)
    with contextlib.ExitStack() as stack:

        def occupy():
            with contextlib.suppress(OSError):
                host, port = address.split(":")
                return stack.enter_context(socket.create_server((host, int(port))))

        try:
            wait_until(occupy, "the port to be free")
        finally:
            for pid in keepers:
                os.kill(pid, signal.SIGCONT)
        check(mounted.path, tree, TRAIN)
    wait_until(lambda: value(address, "restarts_total", mounted) == 1, "the port to be taken back")


def test_errors_and_latencies_are_counted_and_only_our_own_fail_the_check(
    mount, slow, tree, address
):
    nas = slow(tree, latency=0.011)
    mounted = mount("--metrics", address, "--source-timeout", "5", source=nas.path, expect="source")
    check(mounted.path, tree, TRAIN[:1])
    for name in ("source_call_seconds", "request_seconds"):
        quick = value(address, f"{name}_bucket", mounted, le="0.01")
        assert quick < value(address, f"{name}_count", mounted)
        assert value(address, f"{name}_sum", mounted) > 0.01

    nas.fail(errno.EDQUOT, ops="read", match="huge")
    with pytest.raises(OSError):
        (mounted / "huge").read_bytes()
    assert value(address, "errors_total", mounted, errno="EDQUOT") >= 1
    assert mounted.status()["errors"].keys() == {"EDQUOT"}
    cachefs("status", mounted.path, "--check")

    nas.hang()
    with pytest.raises(TimeoutError):
        (mounted / TRAIN[1]).read_bytes()
    nas.heal()
    wait_until(lambda: not mounted.status()["source_problem"], "the source to be back")
    done = cachefs("status", mounted.path, "--check", check=False)
    assert done.returncode == 1 and "--source-timeout" in done.stdout
    assert value(address, "own_errors_total", mounted) >= 1

    promtool("check", "metrics", input=page_at(address))
    mounted.stop()
    notices = [line for line in mounted.log.read_text().splitlines() if " INFO " in line]
    assert "started" in notices[0] and "stopped" in notices[-1]


def test_the_alert_rules_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", RULES.with_name("alerts_test.yml"))


def replay(work, pages, alert, firing):
    """Give Prometheus one page a minute from the mount's start, and ask which alerts fire."""
    series = {}
    for minute, page in enumerate(pages):
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        for sample in samples:
            labels = ",".join(f"{name}={json.dumps(text)}" for name, text in sample.labels.items())
            values = series.setdefault(f"{sample.name}{{{labels}}}", ["_"] * len(pages))
            # promtool's clock starts at 0.
            values[minute] = "0" if "start_time" in sample.name else f"{sample.value:f}"
    question = {
        "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
        "eval_time": f"{len(pages) - 1}m",
        "exp_samples": [{"labels": "{}", "value": 1}] * firing,
    }
    inputs = [{"series": name, "values": " ".join(values)} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [question]}
    (work / "replay.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", work / "replay.yml")


def test_a_mounts_first_errors_fire_the_alert(mount, slow, work, address):
    nas = slow()
    mounted = mount("--metrics", address, source=nas.path)
    before = page_at(address)
    nas.fail(errno.EDQUOT, ops="mkdir")
    for _ in range(5):
        with pytest.raises(OSError, match="quota"):
            (mounted / "run").mkdir()
    after = page_at(address)

    replay(work, [before] * 15, "CachefsSourceErrors", firing=False)
    replay(work, [before] * 15 + [after] * 2, "CachefsSourceErrors", firing=True)
    replay(work, [after] * 2, "CachefsSourceErrors", firing=True)  # before the first scrape
    replay(work, [after] * 15, "CachefsSourceErrors", firing=False)

    samples = [s for family in text_string_to_metric_families(before) for s in family.samples]
    assert set(re.findall(r"cachefs_\w+", RULES.read_text())) <= {s.name for s in samples}
    for code in re.search(r'errno=~"(.*?)"', RULES.read_text())[1].split("|"):
        assert [s.value for s in samples if s.labels.get("errno") == code] == [0]
