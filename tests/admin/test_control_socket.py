"""Who may ask what of a shared mount, and what a bad request gets."""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import threading

from adminkit import ALICE, CAROL, SIZES, TRAIN, attempt, check, control_address, mounts_at, refusal

from rig.mounts import MIB, cachefs, is_running, report


def test_any_user_may_see_totals_and_warm_what_they_can_read(mount, tree, as_user):
    mounted = mount("--shared", source=tree)
    carol = as_user(CAROL)
    warmed = report("warm", mounted / "readme", mounted / "secret", check=False, **carol)
    assert [error["path"] for error in warmed["errors"]] == [str(mounted / "secret")]
    assert report("status", mounted.path, **carol)["cached_bytes"] == SIZES["readme"]


def test_only_the_owner_and_root_may_steer_a_mount_or_see_others_paths(mount, tree, as_user):
    mounted = mount("--shared", source=tree)
    carol = as_user(CAROL)
    mounted.run("pin", mounted / "secret")
    check(mounted.path, tree, TRAIN)
    before = mounted.status()

    for command, path in (
        ("flush", mounted.path),
        ("pin", mounted / "readme"),
        ("unpin", mounted / "secret"),
        ("verify", mounted.path),
        ("unmount", mounted.path),
    ):
        assert refusal(command, path, **carol)
    assert refusal("unmount", "--force", mounted.path, **carol)

    address = control_address(mounted.path)
    asks = [("ask", ".", address, {"op": op}) for op in ("status", "verify", "unmount")]
    allowed, *refused = attempt(CAROL, mounted.path, *asks)
    assert allowed["result"]["cached_bytes"] == before["cached_bytes"]
    assert all("error" in reply for reply in refused)

    with (mounted / "secret").open():
        assert "secret" in cachefs("top", mounted.path, "--json").stdout
        assert "secret" not in cachefs("top", mounted.path, "--json", **carol).stdout
    assert "secret" in json.dumps(before)
    assert "secret" not in json.dumps(allowed)
    after = mounted.status()
    assert (after["cached_bytes"], after["pins"]) == (before["cached_bytes"], before["pins"])
    assert len(mounts_at(mounted.path)) == 1


def test_ls_and_restore_have_the_callers_own_rights(mount, source, as_user):
    (source / "home").mkdir(mode=0o700)
    (source / "home/model.ckpt").write_text("weights")
    (source / "home/diary").write_text("private")
    for name in ("home", "home/model.ckpt", "home/diary"):
        os.chown(source / name, ALICE.uid, ALICE.gid)
    mounted = mount("--shared", "--protect", "*.ckpt")
    checkpoint = mounted / "home/model.ckpt"
    assert attempt(ALICE, mounted.path, ("unlink", "home/model.ckpt")) == [None]

    carol = as_user(CAROL)
    assert "diary" not in refusal("ls", mounted / "home", **carol)
    assert "ckpt" not in cachefs("restore", mounted.path, "--list", check=False, **carol).stdout
    assert refusal("restore", checkpoint, **carol)
    assert not (source / "home/model.ckpt").exists()

    assert report("restore", checkpoint, **as_user(ALICE))["restored"] == [str(checkpoint)]
    assert checkpoint.read_text() == "weights"
    assert checkpoint.stat().st_uid == ALICE.uid


def connect(address):
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(30)
    link.connect(address)
    return link


def test_a_malformed_or_oversized_request_gets_an_error_and_harms_nothing(mount, tree):
    mounted = mount(source=tree)
    check(mounted.path, tree, TRAIN)
    address = control_address(mounted.path)
    requests = [
        b"\n",
        b"status\n",
        b"\xff\xfe\x00\n",
        b"[]\n",
        b"null\n",
        b"{}\n",
        b'{"op": "dance"}\n',
        b'{"op": ["status"]}\n',
        b'{"op": "flush", "paths": 7}\n',
        b'{"op": "flush", "paths": [null]}\n',
        b"[" * 100_000 + b"\n",
        b'{"op": "status", "padding": "' + b"x" * 2 * MIB + b'"}\n',
    ]
    with connect(address), connect(address) as unfinished:
        unfinished.sendall(b'{"op": "sta')
        for request in requests:
            with connect(address) as link, link.makefile("rb") as replies:
                # An oversized request may be refused before all of it is sent.
                with contextlib.suppress(ConnectionError):
                    link.sendall(request)
                assert "error" in json.loads(replies.readline()), request[:40]
        with connect(address) as impatient:
            impatient.sendall(b'{"op": "verify"}\n')
        assert mounted.status()["cached_files"] == len(TRAIN)
    check(mounted.path, tree, TRAIN)


def test_commands_pass_over_a_socket_left_by_an_earlier_daemon_of_the_same_device(mount):
    mounted = mount()
    device = mounted.path.stat().st_dev
    prefix = f"\0cachefs/{os.major(device)}:{os.minor(device)}/"

    class Leftover(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(b'{"result": false}\n')

    with socketserver.UnixStreamServer(prefix + "0", Leftover) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            assert [mounted.status()["pid"] for _ in range(6)] == [mounted.pid] * 6
        finally:
            server.shutdown()


def test_a_daemon_that_is_still_saving_its_ledger_disowns_the_device_number(mount, slow, work):
    """The next mount may get that number, and its commands must not come here."""
    (work / "disk").mkdir()
    disk = slow(work / "disk")
    mounted = mount(cache=disk.path / "cache", expect="cache disk")
    address = control_address(mounted.path)

    def claims_the_mount():
        with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
            link.connect(address)
            link.sendall(b'{"op": "ping"}\n')
            return b"true" in link.recv(64)

    assert claims_the_mount()
    disk.set_link(latency=0.05)
    subprocess.run(["umount", mounted.path], check=True)
    while is_running(mounted.pid):
        assert not claims_the_mount()
