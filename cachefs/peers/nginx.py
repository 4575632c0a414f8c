"""This node's own nginx: started, watched, and started again."""

import contextlib
import errno
import functools
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trio

from cachefs import logs
from cachefs.errors import CACHE_DISK_FAULTS, UserError, cause, tolerate
from cachefs.peers import hosts, launch, nginx_conf, program
from cachefs.peers.hosts import Address
from cachefs.peers.key import Key
from cachefs.peers.listener import Listener
from cachefs.system.syscalls import descriptor_path
from cachefs.system.threads import in_thread

_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 2.0
_WATCH_SECONDS = 1.0
_RESOLVE_TICKS = 30
_ANYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}


def rehearse(nginx: Path) -> None:
    """Have it test a node's default configuration, with no port. Raises UserError."""
    with tempfile.TemporaryDirectory(prefix="cachefs-nginx-") as name:
        folder, member = Path(name), Address("127.0.0.1", hosts.DEFAULT_PORT)
        _configure(nginx, folder, [member], ["unix:in.sock"], secrets.token_bytes(32), tls=True)
        program.run(nginx, "-t", *nginx_conf.ARGUMENTS, folder=folder)


def _configure(
    nginx: Path,
    folder: Path,
    members: Sequence[Address],
    listen: Sequence[Address | str],
    tls_seed: bytes,
    tls: bool,
) -> None:
    config = nginx_conf.render(members, listen, program.examine(nginx, tls))
    (folder / nginx_conf.CONFIG).write_text(config)
    if tls:
        from cachefs.peers.tls import identity  # its import is slow

        (folder / nginx_conf.IDENTITY).write_bytes(identity(tls_seed, nginx_conf.TLS_NAME))


class Nginx:
    """Owns the nginx process and its folder."""

    def __init__(
        self,
        nginx: Path,
        folder: Path,
        members: Sequence[Address],
        me: Address,
        key: Key,
        tls: bool,
    ) -> None:
        self._program, self._folder, self._members, self._me = nginx, folder, members, me
        self._key, self._tls = key, tls
        self.problem: str | None = "nginx is starting"
        self.first_try = trio.Event()
        self._reported = trio.Event()
        self._has_lost_a_peer = False
        self.addresses: dict[Address, list[str]] = {}
        self._running = trio.CancelScope()
        self._process: subprocess.Popen[bytes] | None = None
        # A socket's path has room for 107 bytes. The number stays when the folder is made anew.
        self._folder_fd = os.open("/", os.O_PATH)
        self.outbound = f"{descriptor_path(self._folder_fd)}/{nginx_conf.OUTBOUND}"

    async def run(self, listener: Listener) -> None:
        with self._running:
            await self._keep_running(listener)

    async def next_report(self) -> None:
        """Wait until it has started or ended once more."""
        await self._reported.wait()

    def note_peers(self, any_is_lost: bool) -> None:
        """While one is lost, the names are resolved again now and then."""
        self._has_lost_a_peer = any_is_lost

    def stop(self) -> None:
        self._running.cancel()
        self._kill()

    async def _keep_running(self, listener: Listener) -> None:
        delay = _RETRY_SECONDS
        while True:
            try:
                problem = await self._run_once(listener)
            except (OSError, ImportError) as error:
                problem = f"cannot start nginx in {self._folder}: {cause(error)}"
            except UserError as error:
                problem = str(error)
            finally:
                self._kill()
            delay = min(2 * delay, _MAX_RETRY_SECONDS) if self.problem else _RETRY_SECONDS
            self._report(problem)
            await trio.sleep(delay)
            # A batch system ends nginx a moment before us, and a restart may find the port busy.
            logs.fault(bytes(self._program), problem)

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    def _report(self, problem: str | None) -> None:
        self.problem = problem
        self._reported.set()
        self._reported = trio.Event()
        self.first_try.set()

    async def _run_once(self, listener: Listener) -> str:
        """Returns why it ended."""
        self.addresses = await self._resolve()
        door = await in_thread(self._prepare, may_leave=True)
        with door:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listener.run, door)
                reasons: list[str] = []
                nursery.start_soon(self._watch, reasons)
                try:
                    ended = await in_thread(self._execute, may_leave=True)
                except OSError as error:
                    ended = f"cannot start nginx: {cause(error)}"
                reasons.append(ended)
                nursery.cancel_scope.cancel()
        return reasons[0]

    async def _resolve(self) -> dict[Address, list[str]]:
        return await in_thread(hosts.resolve, self._members, may_leave=True)

    async def _watch(self, reasons: list[str]) -> None:
        while not await self._has("nginx.pid"):  # which it writes once it listens
            await trio.sleep(0.01)
        forget = functools.partial((self._folder / nginx_conf.IDENTITY).unlink, missing_ok=True)
        with tolerate(CACHE_DISK_FAULTS):
            await in_thread(forget, may_leave=True)
        self._report(None)
        ticks = 0
        while not reasons:
            await trio.sleep(_WATCH_SECONDS)
            ticks += 1
            if not (await self._has(nginx_conf.OUTBOUND) and await self._has(nginx_conf.DAEMON)):
                reasons.append("nginx's folder was deleted")
            elif ticks % _RESOLVE_TICKS == 0 and self._has_lost_a_peer:
                found = await self._resolve()
                if any(ips and ips != self.addresses[each] for each, ips in found.items()):
                    reasons.append("a peer has a new address, so nginx starts again")
        self._kill()

    async def _has(self, name: str) -> bool:
        return await in_thread(os.path.exists, self._folder / name, may_leave=True)

    # All that follows blocks.

    def _prepare(self) -> socket.socket:
        """Write what nginx reads. Returns the socket on which it reaches us."""
        self._key.load()
        listen, folder = self._own_addresses(), self._folder
        known = [member for member, ips in self.addresses.items() if ips]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        fd = os.open(folder, os.O_PATH)
        os.dup2(fd, self._folder_fd, inheritable=False)
        os.close(fd)
        _configure(self._program, folder, known, listen, self._key.derive("tls"), self._tls)
        with contextlib.closing(socket.socket(socket.AF_UNIX)) as door:
            door.bind(f"{descriptor_path(self._folder_fd)}/{nginx_conf.DAEMON}")
            door.listen(4096)
            return door.dup()

    def _own_addresses(self) -> list[Address]:
        def is_loopback(number: str) -> bool:
            return ipaddress.ip_address(number).is_loopback

        me, everyone = self._me, [ip for ips in self.addresses.values() for ip in ips]
        if not self.addresses[me]:
            raise UserError(f"this node's name, {me.host}, does not resolve")
        numbers = list(filter(hosts.is_local, self.addresses[me]))
        # Debian gives a machine's own name a loopback address, and behind NAT it has a foreign one.
        if all(map(is_loopback, numbers)) and not all(map(is_loopback, everyone)):
            numbers = []
        # Its own line in /etc/hosts also hides the other family of addresses, which its peers try.
        if not numbers or me.host not in self.addresses[me]:
            families = {hosts.family_of(ip) for ip in everyone if not is_loopback(ip)}
            missing = families - set(map(hosts.family_of, numbers))
            numbers += filter(hosts.is_local, sorted(_ANYWHERE[each] for each in missing))
        if not numbers:
            raise UserError(f"cannot listen on {me}: this node has no such address")
        for number in numbers:
            try:
                # nginx itself would take seconds to give up.
                socket.create_server((number, me.port), family=hosts.family_of(number)).close()
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                if error.errno == errno.EADDRINUSE:
                    reason += "; if another job has it, give all nodes another port in --peers"
                raise UserError(f"cannot listen on {me}: {reason}") from None
        return [Address(number, me.port) for number in numbers]

    def _execute(self) -> str:
        """The kernel kills nginx when this very thread ends, as it does with the daemon."""
        tie = [sys.executable, "-I", "-S", launch.__file__, str(os.getpid())]
        self._process = process = subprocess.Popen(
            [*tie, str(self._program), *nginx_conf.ARGUMENTS],
            cwd=self._folder,
            env=program.environment(),
            stdin=subprocess.PIPE,  # its end kills nginx too
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        with process:
            last_words = program.last_words(process.stderr or ())
        return f"nginx ended: {last_words or f'status {process.returncode}'}"
