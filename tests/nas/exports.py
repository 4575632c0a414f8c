"""The guest's servers: mount them, count their work, and cut them off."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

from people import ALICE, ROOT

EXPORT = Path("/srv/nas")
NFS = ("nfs3", "nfs4")
PROTOCOLS = (*NFS, "smb")


def sudo(*command, **options):
    ROOT.call(subprocess.run, command, check=True, timeout=120, text=True, **options)


def new_folder(parent, owner=ROOT):
    path = Path(owner.call(tempfile.mkdtemp, dir=parent))
    owner.call(path.chmod, 0o755)
    return path


def attach(protocol, place, *options, machine=1):
    """Mount the export with a cache of its own, as the machine of that number."""
    if protocol == "smb":
        kind, share = "cifs", "//127.0.0.1/nas"
        options += ("nosharesock", "user=alice,password=alice", f"uid={ALICE.uid},gid={ALICE.uid}")
    else:
        # NFSv4 mounts are one client, with one set of delegations, unless both the server's
        # address and the client's host name differ. NFSv3's lock callbacks need one address.
        version, host = ("3", 1) if protocol == "nfs3" else ("4.2", machine)
        kind, share = "nfs", f"127.0.0.{host}:{EXPORT}"
        options += ("nosharecache", f"vers={version}")
    mount = ("mount", "-t", kind, "-o", ",".join(options), share, place)
    sudo("unshare", "--uts", "sh", "-ec", 'hostname $0; exec "$@"', f"machine{machine}", *mount)
    return place


def detach(place):
    sudo("umount", "--lazy", place)


def makes_up_inode_numbers(place):
    """An SMB client starts to, for good, once the server's numbers have seemed to collide."""
    [line] = (
        line for line in Path("/proc/mounts").read_text().splitlines() if f" {place} " in line
    )
    return " cifs " in line and ",serverino" not in line


def make_clients_forget():
    """Drop every unused name and inode."""
    for _ in range(2):
        ROOT.call(Path("/proc/sys/vm/drop_caches").write_text, "2")


@dataclasses.dataclass
class Traffic:
    calls: int = 0  # round trips: a compound request of NFSv4 or SMB is one
    read_bytes: int = 0
    smb_commands: int = 0  # a lookup is three: an open, a query and a close


def _totals(protocol):
    if protocol == "smb":
        counters = "/sys/kernel/tracing/kprobe_profile", "/proc/fs/cifs/Stats"
        text = "".join(ROOT.call(Path(path).read_text) for path in counters)
        patterns = r"smb_request +(\d+)", r"^Bytes read: (\d+)", r"^SMBs: (\d+)"
    else:
        text = Path("/proc/net/rpc/nfsd").read_text()  # what nfsstat shows
        patterns = r"^rpc (\d+)", r"^io (\d+)"
    return [sum(map(int, re.findall(pattern, text, re.MULTILINE))) for pattern in patterns]


@contextlib.contextmanager
def counted(protocol):
    """Yield the Traffic of all clients during the block, which is filled in at its end."""
    traffic, before = Traffic(), _totals(protocol)
    yield traffic
    for field, old, new in zip(
        dataclasses.fields(Traffic), before, _totals(protocol), strict=False
    ):
        setattr(traffic, field.name, new - old)


def read_bytes(protocol):
    return _totals(protocol)[1]


def reconnect():
    sudo("nft", "flush", "ruleset")


@contextlib.contextmanager
def outage(packets="tcp dport { 445, 2049 }"):
    """The servers get no packet, as when a cable is pulled. Or only these packets are lost.

    Hold no file of a mount in this process: the child that ends the outage would hang in close.
    """
    rule = f"type filter hook input priority 0; {packets} drop;"
    sudo("nft", "-f", "-", input=f"table ip outage {{\n chain input {{\n {rule}\n }}\n}}\n")
    try:
        yield
    finally:
        reconnect()
