"""What doctor says of a source's mount options, and of updatedb."""

import errno
import json
import re

import pytest
from click.testing import CliRunner

from cachefs.cli import updatedb
from cachefs.cli.doctor import doctor
from cachefs.system import mounts
from rig.mounts import cachefs, report
from rig.seccomp import failing

NFS = "rw,vers=3,rsize=1048576,namlen=255,hard,proto=tcp,timeo=600,sec=sys,local_lock=none"
SMB = "rw,vers=3.1.1,cache=strict,username=a,soft,nounix,serverino,mapposix,actimeo=1"


def entry(path, kind, options="rw", source="server:/export"):
    return mounts.MountInfo(1, "0:1", b"/", str(path).encode(), kind, str(source).encode(), options)


@pytest.fixture
def examine(monkeypatch, work):
    """Call with a mount table and arguments for doctor's output on such a node."""
    monkeypatch.setattr(updatedb, "SETTINGS", work / "updatedb.conf")
    monkeypatch.setenv("PATH", str(work))

    def run(table, *args):
        monkeypatch.setattr(mounts, "table", lambda: [entry("/", "ext4"), *table])
        return CliRunner().invoke(doctor, list(map(str, args)), catch_exceptions=False).stdout

    return run


def warnings(text, check):
    found = [each for each in json.loads(text) if each["check"] == check and not each["ok"]]
    assert all(set(each) == {"check", "ok", "detail", "fix", "required"} for each in found)
    assert all(each["fix"] and not each["required"] for each in found)
    return [each["detail"] for each in found]


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("nfs", NFS, []),
        ("nfs", NFS + ",acregmin=1,acregmax=1,softreval", []),
        ("nfs4", NFS.replace("hard", "soft,nocto"), ["soft", "nocto"]),
        ("nfs4", NFS.replace("hard", "softerr"), ["softerr"]),
        ("nfs", NFS.replace("local_lock=none", "nolock,local_lock=all"), ["nolock"]),
        ("nfs", NFS.replace("=none", "=flock"), ["local_lock=flock"]),
        ("nfs", NFS + ",acregmin=600,acregmax=600,acdirmax=61", ["acregmax=600,acdirmax=61"]),
        ("cifs", SMB, []),
        ("cifs", SMB.replace("strict", "loose,nobrl"), ["nobrl", "cache=loose"]),
        ("smb3", SMB.replace("serverino", "nostrictsync"), ["noserverino", "nostrictsync"]),
        ("cifs", SMB.replace("actimeo=1", "actimeo=3600"), ["actimeo=3600"]),
        ("lustre", "rw,flock,lazystatfs", []),
        ("lustre", "rw,localflock,lazystatfs", ["localflock"]),
        ("lustre", "rw,lazystatfs", ["noflock"]),
    ],
)
def test_doctor_names_each_option_that_weakens_a_promise(examine, kind, options, named):
    said = warnings(examine([entry("/nas", kind, options)], "--json"), "source options")
    assert [re.search(r"has (\S+):", detail)[1] for detail in said] == named


def test_doctor_checks_the_given_source_or_those_in_use_or_all(examine, source):
    def checked(table, *args):
        said = warnings(examine(table, *args, "--json"), "source options")
        return [detail.split()[0] for detail in said]

    (source / "data").mkdir()
    paths = [str(source), str(source / "data/nested"), "/nas"]
    table = [entry(path, "nfs", "rw,soft") for path in paths]
    assert checked(table) == paths
    assert checked(table, source / "data") == paths[:2]
    assert checked([*table, entry("/nas", "fuse.cachefs", source="/nas")]) == ["/nas"]
    assert re.search(r"warn +source options", examine(table))


@pytest.mark.parametrize(
    ("settings", "owner", "warns"),
    [
        (None, 0, False),
        ('PRUNEFS="NFS cifs fuse.sshfs"\nPRUNEPATHS="/tmp /mnt/dat"', 0, True),
        ('# PRUNEFS="fuse.cachefs"', 0, True),
        ('PRUNEFS = "nfs FUSE.cachefs"', 0, False),
        ('PRUNEPATHS="/tmp /mnt"', 0, False),
        ('PRUNENAMES=".git data"', 0, False),
        ('PRUNEFS="tmpfs"', 0, False),
        ('PRUNEFS="nfs"', 1000, False),
    ],
)
def test_doctor_warns_of_an_updatedb_that_would_crawl_a_mount(examine, settings, owner, warns):
    if settings:
        updatedb.SETTINGS.write_text(settings)
    table = [entry("/mnt", "tmpfs"), entry("/mnt/data", "fuse.cachefs", f"rw,user_id={owner}")]
    said = warnings(examine(table, "--json"), "updatedb")
    assert ["/mnt/data" in detail for detail in said] == [True] * warns


def test_doctor_warns_of_an_updatedb_with_no_settings_before_any_mount(examine, work):
    (work / "updatedb").touch(0o755)
    assert len(warnings(examine([], "--json"), "updatedb")) == 1


def test_doctor_finds_the_source_beneath_a_running_mount(slow, mount):
    nas = slow()
    mount(source=nas.path, path=nas.path)
    found = [each for each in report("doctor", check=False) if each["check"] == "source options"]
    assert [each["ok"] for each in found if str(nas.path) in each["detail"]] == [True]


def test_doctor_refuses_a_missing_source_and_a_kernel_with_no_statx(privileges, work):
    assert "does not exist" in cachefs("doctor", work / "absent", check=False).stderr
    found = report("doctor", check=False, preexec_fn=failing(errno.EPERM, "statx"))
    assert [each["ok"] for each in found if "statx" in each["detail"]] == [False]
