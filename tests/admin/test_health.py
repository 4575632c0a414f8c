"""status --check, doctor's view of a running mount, and the log's record of outages."""

import errno

from adminkit import TRAIN, check

from rig.mounts import MIB, cachefs, report, wait_until


def cause(mounted):
    """The one line of a failed check, which doctor must give too. None if the mount is fit."""
    done = cachefs("status", mounted.path, "--check", check=False)
    if done.returncode == 0:
        return None
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1 and str(mounted.path) in line
    return line


def doctors_finding(mounted):
    findings = report("doctor", mounted.source, "--cache-dir", mounted.cache.parent, check=False)
    (finding,) = [finding for finding in findings if finding["check"] == "mount"]
    return finding


def recoveries(mounted):
    return mounted.log.read_text().count("recovered")


def test_a_mount_fails_the_check_once_its_daemon_is_dead(mount, tree):
    mounted = mount(source=tree)
    assert not (mounted / "missing").exists()
    assert cause(mounted) is None and doctors_finding(mounted)["ok"]
    mounted.kill()
    assert "daemon" in cause(mounted)
    assert not doctors_finding(mounted)["ok"]
    assert cachefs("status", "--check", check=False).returncode == 1
    assert cachefs("status", "--check", tree, check=False).returncode == 1


def test_a_full_cache_disk_fails_the_check_only_if_nothing_fits(attach, work, mount, tree):
    disk = attach("-t", "tmpfs", "-o", "size=40m", "tmpfs", work / "disk")
    (disk / "other").write_bytes(bytes(34 * MIB))
    mounted = mount(source=tree, cache=disk / "cache", expect="full")
    check(mounted.path, tree, TRAIN)
    assert cause(mounted) is None
    mounted.stop()
    mounted.flags, earlier = ("--min-free", "10M"), len(mounted.warnings())
    mounted.start()
    assert "full" in cause(mounted)
    wait_until(lambda: mounted.warnings()[earlier:], "this daemon to log the fault")
    (disk / "other").unlink()
    wait_until(lambda: recoveries(mounted), "the recovery to be logged")
    assert cause(mounted) is None
    mounted.stop()


def test_each_outage_of_an_idle_source_fails_the_check_and_is_logged(mount, slow, tree):
    nas = slow(tree)
    mounted = mount(source=nas.path, expect="source")
    outages = nas.hang, lambda: nas.fail(errno.EHOSTDOWN), nas.hang
    for number, begin in enumerate(outages, 1):
        begin()
        assert "source is down" in cause(mounted)
        wait_until(lambda n=number: len(mounted.warnings()) >= n, "the outage to be logged")
        if number == 2:
            assert not doctors_finding(mounted)["ok"]
        nas.heal()
        wait_until(lambda n=number: recoveries(mounted) == n, "the recovery to be logged")
    assert cause(mounted) is None
