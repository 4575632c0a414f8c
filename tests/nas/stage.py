"""One kind of mount, which many tests share, and the folder of it that one test gets."""

import collections
import contextlib
import dataclasses
import os
import shutil
import time
from pathlib import Path

from exports import EXPORT, attach, counted, detach, makes_up_inode_numbers, new_folder
from files import CONTENTS, read_afresh, same
from people import ALICE, NOBODY, ROOT

from rig.mounts import SETTLE_SECONDS, Mount, drop_pages, is_running

CACHED = ("root", "alice", "shared")
# `bare` is the kernel's client with no cachefs, which proves a test right.
MOUNTERS = ("bare", *CACHED)
TTL = 1
KITS_AHEAD = 3


class Stage(contextlib.ExitStack):
    """Two machines' clients of one server. Closing it unmounts all that it mounted."""

    def __init__(self, protocol, mounter, template):
        super().__init__()
        self.protocol, self.mounter, self._template = protocol, mounter, template
        self.user = ROOT if mounter == "root" else ALICE
        self.admin = ALICE if mounter == "alice" else ROOT
        # Who the user is to the server: NFS squashes root, and all of SMB is one login.
        self.owner = NOBODY if mounter == "root" and protocol != "smb" else ALICE
        self.stuck = True  # until it has started
        self._kits = collections.deque()
        self._lines_seen = {}  # for each mount, how many of its warnings were handed out

    def start(self):
        self._kits.extend(self._new_kit() for _ in range(KITS_AHEAD))
        self.source = self.client(self, "actimeo=1")
        self.other = self.client(self, "actimeo=1", machine=2)
        self.mount = self.cachefs(self, self.source, f"--ttl={TTL}", "--protect=*.checkpoint")
        self.stuck = False

    def as_new(self):
        return self.usable() and not makes_up_inode_numbers(self.source)

    def usable(self):
        return not self.stuck and (self.mount is None or is_running(self.mount.pid))

    def client(self, stack, *options, machine=1):
        place = attach(self.protocol, new_folder("/mnt"), *options, machine=machine)
        stack.callback(detach, place)
        return place

    def cachefs(self, stack, source, *flags):
        if self.mounter == "bare":
            return None
        if self.mounter == "shared":
            flags += ("--shared",)
        work = new_folder("/var/tmp", self.admin)
        mount = Mount(source, work / "mount", work / "cache", "--cache-size=500M", *flags)
        stack.callback(self.admin.call, mount.destroy)
        self._lines_seen[mount] = 0
        stack.callback(self._lines_seen.pop, mount)
        return self.admin.call(mount.start)

    def new_warnings(self):
        """What the live mounts have logged since the last call."""
        lines = []
        for mount, seen in self._lines_seen.items():
            warnings = mount.warnings()
            lines += warnings[seen:]
            self._lines_seen[mount] = len(warnings)
        return lines

    def site(self, stack):
        """Kits are made ahead of need, so that they age while other tests run."""
        self._kits.append(self._new_kit())
        real, made = self._kits.popleft()
        stack.callback(shutil.rmtree, real, ignore_errors=True)
        time.sleep(max(0, made + SETTLE_SECONDS - time.time()))
        return Site(self, stack, real, self.source / real.name, self.other / real.name, self.mount)

    def _new_kit(self):
        folder = new_folder(EXPORT, self.owner)
        self.owner.call(shutil.copytree, self._template, folder, dirs_exist_ok=True)
        return folder, time.time()


@dataclasses.dataclass
class Site:
    """One folder: on the server's disk, on this machine's client, and on another machine's."""

    stage: Stage
    stack: contextlib.ExitStack
    real: Path
    source: Path
    other: Path
    mount: Mount | None

    @property
    def seen(self):
        """The way to the folder that is under test."""
        return self.mount.path / self.real.name if self.mount else self.source

    @property
    def protocol(self):
        return self.stage.protocol

    def anew(self, *flags, options=()):
        """The same folder, on a client and a cachefs mount that last for this test."""
        client = self.stage.client(self.stack, *options)
        mount = self.stage.cachefs(self.stack, client, *flags)
        return dataclasses.replace(self, source=client / self.real.name, mount=mount)

    def command(self, *args):
        return self.stage.admin.call(self.mount.run, *args)

    def put(self, contents, owner=None, mode=0o644):
        """Make files on the server's disk, and wait until they count as unchanging."""
        owner = owner or self.stage.owner
        ROOT.call(self._put, contents, owner.uid, mode)
        time.sleep(SETTLE_SECONDS)

    def warm(self, *names):
        for name in names:
            assert same(read_afresh(self.seen / name), CONTENTS[name])

    def refetched(self, name, data):
        """Read a file past all pages in memory. Returns the bytes that the server sent."""
        drop_pages(self.source / name)
        with counted(self.protocol) as traffic:
            assert same(read_afresh(self.seen / name), data)
        return traffic.read_bytes

    def is_warm(self, name, data):
        """For `assert`. With no cachefs, it only checks the bytes."""
        fetched = self.refetched(name, data)
        assert not (self.mount and fetched), f"the server sent {fetched} bytes of {name} again"
        return True

    def outlast_caches(self):
        time.sleep(TTL + 1.5)

    def _put(self, contents, uid, mode):
        for name, data in contents.items():
            path = self.real / name
            if not path.parent.exists():
                path.parent.mkdir()
                os.chown(path.parent, uid, uid)
            path.write_bytes(data)
            path.chmod(mode)
            os.chown(path, uid, uid)
