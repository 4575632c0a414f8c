"""The NAS is mounted after cachefs starts. Nothing may land in the bare folder beneath it."""

import errno
import os
import subprocess
import time

import pytest
from adminkit import mounts_at, refusal

from rig.mounts import CACHEFS, cachefs, wait_until


@pytest.fixture
def configure(attach, work):
    """Call with a name under /etc and a text, to have that file for this test alone."""
    (layer := work / "etc").mkdir()

    def write(files):
        for name, text in files.items():
            (layer / name).parent.mkdir(parents=True, exist_ok=True)
            (layer / name).write_text(text)
        attach("-t", "overlay", "-o", f"lowerdir={layer}:/etc", "overlay", "/etc")

    return write


@pytest.fixture
def bare(work):
    """Where the NAS belongs. A job has left a folder there before."""
    (work / "nas/data").mkdir(parents=True)
    return work / "nas"


ANNOUNCEMENTS = {
    "fstab": {"fstab": "# the NAS\nserver:/export\t{bare}/ nfs nofail,_netdev 0 0\n"},
    "fstab by a symlink": {"fstab": "server:/export {link} nfs nofail 0 0\n"},
    "unit": {"systemd/system/nas.mount": "[Mount]\nWhat=server:/export\nWhere = {bare}\n"},
    "indirect map": {"auto.master": "+auto.master\n{bare} /etc/auto.nas --timeout=60\n"},
    "direct map": {
        "auto.master.d/nas.autofs": "/- file:/etc/auto.direct\n",
        "auto.direct": "{bare} -rw server:/export\n",
    },
}


@pytest.mark.parametrize("how", ANNOUNCEMENTS)
def test_a_source_whose_mount_is_announced_but_missing_is_refused(
    configure, bare, point, places, work, how
):
    (link := work / "the link").symlink_to(bare)
    names = {"bare": bare, "link": str(link).replace(" ", r"\040")}
    configure({name: text.format(**names) for name, text in ANNOUNCEMENTS[how].items()})
    said = refusal("mount", bare / "data", point, *places)
    assert f"nothing is mounted on {bare}" in said and "/etc/" in said
    assert mounts_at(point) == []


def test_run_and_doctor_refuse_it_too(configure, bare, places):
    configure({"fstab": f"server:/export {bare} nfs nofail 0 0\n"})
    job = ("--", "touch", bare / "checkpoint")
    assert "nothing is mounted" in refusal("run", bare, *places, *job, code=125)
    assert "nothing is mounted" in refusal("doctor", bare)
    assert os.listdir(bare) == ["data"]


def test_other_lines_of_fstab_are_no_obstacle(configure, attach, bare, point, places):
    """A container has the folder bound in, and the mount's own line names the source's path."""
    data = attach("-t", "tmpfs", "tmpfs", bare / "data") / "set"
    data.mkdir()
    lines = [f"server:/export {bare} nfs", f"{data} {data} fuse.cachefs", f"#a {data} nfs", "x"]
    configure({"fstab": "\n".join([*lines, f"server:/more {data}2 nfs", "/dev/x none swap"])})
    cachefs("mount", data, point, *places)


def test_a_service_waits_for_the_nas(configure, attach, bare, source, point, places, spawn):
    configure({"fstab": f"server:/export {bare} nfs nofail 0 0\n"})
    command = [*CACHEFS, "mount", bare, point, "--foreground", *places]
    service = spawn(command, stderr=subprocess.PIPE, text=True)
    assert "waiting" in service.stderr.readline()
    assert mounts_at(point) == []
    attach("--bind", source, bare)
    wait_until(lambda: mounts_at(point), "the mount")
    (point / "checkpoint").write_text("weights")
    assert (source / "checkpoint").read_text() == "weights"
    cachefs("unmount", point)


@pytest.mark.parametrize("where", ["nas/data", "nas", "."])
def test_a_nas_that_is_mounted_over_the_source_stops_all_changes(mount, attach, work, where):
    top = attach("-t", "tmpfs", "tmpfs", work / "top")
    (top / "nas").mkdir()
    (bare := attach("-t", "tmpfs", "tmpfs", top / "nas") / "data").mkdir()
    mounted = mount(source=bare, expect="was mounted over|took over|source: ")
    with (mounted / "log").open("wb", buffering=0) as log:
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", top / where], check=True, timeout=30)
        try:
            for change in (lambda: log.write(b"line"), (mounted / "checkpoint").touch):
                with pytest.raises(OSError) as failure:
                    change()
                assert failure.value.errno == errno.ENODEV
            mounted.crash()
            with pytest.raises(OSError):
                (mounted / "run").mkdir()
            done = cachefs("status", mounted.path, "--check", check=False)
            assert done.returncode == 1 and "was mounted over" in done.stdout
        finally:
            subprocess.run(["umount", top / where], check=True, timeout=30)
    assert {file.name: file.read_bytes() for file in bare.iterdir()} == {"log": b""}
    wait_until(lambda: not mounted.status()["source_problem"], "the source to be back")
    (mounted / "checkpoint").write_text("weights")


def test_mounts_that_show_the_same_files_change_nothing(mount, attach, source):
    (source / "data").mkdir()
    mounted = mount(source=source / "data")
    attach("--bind", source, source)
    mount(source=source, path=source)
    (mounted / "checkpoint").write_text("weights")
    assert mounted.status()["source_problem"] is None


def test_a_nas_on_top_of_a_mount_that_covers_its_source_is_noticed(mount, bare):
    mount(source=bare, path=bare, expect="was mounted over")
    inside = os.open(bare, os.O_PATH)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", bare], check=True, timeout=30)
    try:
        with pytest.raises(OSError) as failure:
            os.mkdir("run", dir_fd=inside)
        assert failure.value.errno == errno.ENODEV
    finally:
        os.close(inside)
        subprocess.run(["umount", bare], check=True, timeout=30)


def test_a_bind_mount_whose_folder_was_renamed_is_still_the_source(attach, mount, source, work):
    (source / "first").mkdir()
    mounted = mount(source=attach("--bind", source / "first", work / "bound"))
    (source / "first").rename(source / "second")
    attach("-t", "tmpfs", "tmpfs", work / "unrelated")
    time.sleep(1.5)  # for the daemon to look at the changed mounts
    (mounted / "file").write_text("saved")
    assert (source / "second/file").read_text() == "saved"
