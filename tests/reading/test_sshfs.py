"""A real network file system as the source: sshfs to an sshd of our own on loopback."""

import contextlib
import getpass
import os
import socket
import subprocess
import time

import h5py
import lmdb
import numpy as np
import pytest

from reading.probes import noise, run
from reading.sites import ARRAY, RECORDS, Site
from rig.mounts import MIB, wait_until

# As root, sshd insists on /run/sshd. It gets one in a mount namespace of its own.
PRIVATE_RUN = 'mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$@"'


@contextlib.contextmanager
def background(*command):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def ssh_config(work):
    """A client configuration whose host `nas` is a running sshd that offers only SFTP."""
    for key in ("host_key", "user_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / key)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (work / "known_hosts").write_text(f"[127.0.0.1]:{port} {(work / 'host_key.pub').read_text()}")
    (work / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {work}/host_key
        AuthorizedKeysFile {work}/user_key.pub
        AuthenticationMethods publickey
        PidFile {work}/sshd.pid
        StrictModes no
        DisableForwarding yes
        Subsystem sftp internal-sftp
        ForceCommand internal-sftp
    """)
    (work / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        User {getpass.getuser()}
        IdentityFile {work}/user_key
        IdentitiesOnly yes
        IdentityAgent none
        UserKnownHostsFile {work}/known_hosts
        BatchMode yes
    """)
    wrapper = ["unshare", "-m", "sh", "-c", PRIVATE_RUN, "sh"] if os.geteuid() == 0 else []
    with background(*wrapper, "/usr/sbin/sshd", "-D", "-e", "-f", work / "sshd_config"):
        wait_until((work / "sshd.pid").exists, "sshd to listen")
        yield work / "ssh_config"


@pytest.fixture
def sshfs(work, kit, ssh_config):
    path = work / "sshfs"
    path.mkdir()
    options = "dir_cache=no,attr_timeout=0,entry_timeout=0"
    with background("sshfs", "-f", "-F", ssh_config, "-o", options, f"nas:{kit}", path):
        wait_until(path.is_mount, "sshfs to mount")
        yield path


def test_a_job_reads_writes_and_remounts_over_sshfs(sshfs, mount, kit):
    mounted = mount("--ttl", "0.2s", source=sshfs)
    at = Site(kit, mounted.path, mounted)
    names = ("big", "small", "sub/inner", "table.h5", "db/data.mdb")
    with h5py.File(at.seen / "table.h5") as table:
        assert np.array_equal(table["rows"], ARRAY)
    with lmdb.open(str(at.seen / "db")) as env, env.begin() as txn:
        assert dict(txn.cursor()) == RECORDS
    at.warm(*names)
    assert mounted.status()["source_bytes"] == sum((kit / name).stat().st_size for name in names)

    mounted.remount()
    at.warm(*names)
    assert mounted.status()["source_bytes"] == 0

    checkpoint = noise("checkpoint", 2 * MIB + 1)
    (at.seen / "next").write_bytes(checkpoint)
    (at.seen / "next").rename(at.seen / "big")
    (at.seen / "sub/inner").unlink()
    assert (kit / "big").read_bytes() == checkpoint
    assert os.listdir(kit / "sub") == []
    at.check("big")

    (kit / "small").write_text("changed on the server")
    time.sleep(0.3)
    at.check("small")
