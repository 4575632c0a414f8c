"""mount(8), fstab, systemd, shells, containers, and a mount over the source's own path."""

import errno
import importlib.metadata
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from adminkit import CAROL, TRAIN, attempt, check, mounts_at

from rig.mounts import CACHEFS, MIB, Mount, cachefs, report, settle, wait_until

UNIT = Path(__file__).parents[2] / "scripts/cachefs@.service"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def install(attach, work):
    """Call with one of the package's programs and a system folder, to have it there for a while."""

    def link(name, folder):
        (entry,) = importlib.metadata.entry_points(group="console_scripts", name=name)
        layer = work / f"layer-{name}"
        layer.mkdir()
        (layer / name).write_text(
            f"#!{sys.executable}\nimport sys, {entry.module}\n"
            f"sys.exit({entry.module}.{entry.attr}())\n"
        )
        (layer / name).chmod(0o755)
        folder = os.path.realpath(folder)
        attach("-t", "overlay", "-o", f"lowerdir={layer}:{folder}", "overlay", folder)

    return link


def own_places(work):
    return f"cache_dir={work}/cache,log_file={work}/log,min_free=0"


def test_mount_t_works_and_findmnt_and_df_show_the_source_and_type(install, tree, point, work):
    install("cachefs", "/usr/local/bin")
    options = f"cache_size=64M,shared,{own_places(work)}"
    run("mount", "-t", "fuse.cachefs", tree, point, "-o", options)
    assert report("status", point)["capacity_bytes"] == 64 * MIB
    assert attempt(CAROL, point, ("read", "readme")) == attempt(CAROL, tree, ("read", "readme"))

    (entry,) = mounts_at(point)
    assert (entry["source"], entry["fstype"]) == (str(tree), "fuse.cachefs")
    assert {"rw", "nosuid", "nodev"} <= set(entry["options"].split(","))
    row = run("df", "--output=source,fstype,size", point).splitlines()[1]
    assert row.split() == [str(tree), "fuse.cachefs", run("df", "--output=size", tree).split()[1]]
    run("umount", point)


def test_an_fstab_line_with_the_usual_options_mounts_once(install, tree, point, work):
    install("mount.fuse.cachefs", "/sbin")
    usual = "defaults,ro,noatime,_netdev,nofail,x-systemd.requires-mounts-for=/srv"
    fstab = work / "fstab"
    fstab.write_text(f"{tree} {point} fuse.cachefs {usual},ttl=5m,{own_places(work)} 0 0\n")
    run("mount", "--fstab", fstab, point)
    run("mount", "--fstab", fstab, "--all")

    (entry,) = mounts_at(point)
    assert "ro" in entry["options"].split(",")
    check(point, tree, TRAIN)
    with pytest.raises(OSError) as failure:
        (point / "new").touch()
    assert failure.value.errno == errno.EROFS


def test_an_fstab_line_names_several_cache_disks(install, attach, tree, point, work):
    install("mount.fuse.cachefs", "/sbin")
    attach("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/var/cache")
    options = f"cache_dir={work}/first,cache_dir={work}/second,log_file={work}/log"
    (work / "fstab").write_text(f"{tree} {point} fuse.cachefs {options},nofail 0 0\n")
    run("mount", "--fstab", work / "fstab", point)
    assert report("status", point)["cache_dirs"] == [f"{work}/first", f"{work}/second"]


def test_the_systemd_unit_verifies(install, work):
    install("cachefs", "/usr/local/bin")
    assert re.search(r"^Type=notify$", UNIT.read_text(), re.MULTILINE)
    shutil.copy(UNIT, work / "cachefs@data.service")
    assert "cachefs" not in run("systemd-analyze", "verify", work / "cachefs@data.service")


@pytest.fixture
def service(tree, point, places, work, spawn):
    """The main process, as systemd starts it, and its mount. Before 250 the unit ends with it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(work / "notify"))
        manager.settimeout(30)
        env = os.environ | {"NOTIFY_SOCKET": str(work / "notify")}
        main = spawn([*CACHEFS, "mount", tree, point, "--foreground", *places], env=env)
        assert b"READY=1" in manager.recv(4096).splitlines()
        yield main, Mount(tree, point, work / "cache").adopt()


def test_readiness_is_signalled_once_the_mount_serves(service, tree, point):
    main, _ = service
    check(point, tree, ["readme"])
    cachefs("unmount", point)
    assert main.wait(timeout=30) == 0


def test_a_services_main_process_outlives_keepers_and_daemons(service, tree):
    main, mounted = service
    (keeper,) = mounted.status()["keepers"]
    os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: set(mounted.status()["keepers"]) - {keeper}, "another keeper")
    mounted.crash()
    mounted.restart()
    check(mounted.path, tree, ["readme"])
    assert main.poll() is None
    main.terminate()
    assert main.wait(timeout=30) == 0
    assert mounts_at(mounted.path) == []


def test_a_service_fails_when_its_mount_dies(service):
    main, mounted = service
    status = mounted.status()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (status["pid"], *status["keepers"]):
            os.kill(pid, number)
    assert main.wait(timeout=30) == 1


def test_bash_completes_commands_and_flags(install):
    install("cachefs", "/usr/local/bin")

    def offers(*words):
        script = """
            eval "$(_CACHEFS_COMPLETE=bash_source cachefs)"
            COMP_WORDS=(cachefs "$@") COMP_CWORD=$#
            "$(complete -p cachefs | sed 's/.*-F \\([^ ]*\\).*/\\1/')" cachefs
            echo "${COMPREPLY[@]}"
        """
        env = os.environ | {"PATH": "/usr/local/bin:/usr/bin:/bin"}
        return set(run("bash", "-c", script, "bash", *words, env=env).split())

    assert offers("un") == {"unmount", "unpin"}
    assert offers("mount", "--cache") == {"--cache-dir", "--cache-size"}


def test_a_bind_mount_in_another_namespace_reads_writes_and_warms(mount, source, point):
    (source / "data").mkdir()
    (source / "data/shard").write_bytes(os.urandom(MIB))
    (source / "data/other").write_bytes(os.urandom(MIB))
    mounted = mount("--shared")
    settle(source)
    script = """
        mount --bind "$1/data" "$2" && umount --lazy "$1" && cd "$2" &&
        cmp shard "$3/data/shard" && cmp shard "$3/data/shard" && cp shard copy &&
        shift 3 && "$@" warm other
    """
    container = ("unshare", "--mount", "--pid", "--fork", "--mount-proc")
    run(*container, "sh", "-c", script, "sh", mounted.path, point, source, *CACHEFS)
    check(source / "data", mounted / "data", ["copy"])
    assert (source / "data/copy").stat().st_size == MIB
    assert mounted.status()["source_bytes"] == 2 * MIB


def test_a_mount_can_cover_the_sources_own_path(mount, slow, source):
    nas = slow()
    content = os.urandom(MIB)
    (source / "shard").write_bytes(content)
    (source / "latest").symlink_to(nas.path / "shard")
    mounted = mount(source=nas.path, path=nas.path)
    settle(source)
    assert mounts_at(nas.path)[-1]["fstype"] == "fuse.cachefs"
    assert mounted.report("warm", nas.path / "shard")["cached_bytes"] == MIB
    check(nas.path, source, ["shard"])
    same = (nas.path / "latest").read_bytes() == content
    assert same
    assert nas.counters().read_bytes == MIB
    (nas.path / "result").write_text("done")
    assert (source / "result").read_text() == "done"

    mounted.kill()
    mounted.start()
    mounted.stop()
    assert len(mounts_at(nas.path)) == 1
    assert (nas.path / "result").read_text() == "done"
