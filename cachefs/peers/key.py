"""The group's secret: its file, and the proofs that are made with it."""

import contextlib
import hmac
import os
import secrets
import stat
import time
from pathlib import Path

from cachefs.errors import REFUSED, UNSUPPORTED, UserError, cause, tolerate

MIN_BYTES, MAX_BYTES = 16, 4096
_ARRIVAL_SECONDS = 5.0


class Key:
    """Owns the group's secret, and the proofs that are made from it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._keyed: hmac.HMAC | None = None  # a copy costs far less than a new one

    def load(self) -> "Key":
        """Before its first use. It blocks, and the file may be on a NAS that hangs."""
        self._keyed = self._keyed or hmac.new(_read(self._path), digestmod="sha256")
        return self

    def derive(self, purpose: str, message: bytes = b"") -> bytes:
        assert self._keyed
        (proof := self._keyed.copy()).update(f"cachefs {purpose}\0".encode() + message)
        return proof.digest()

    def prove(self, purpose: str, message: bytes) -> bytes:
        return self.derive(purpose, message).hex().encode()

    def accepts(self, purpose: str, message: bytes, proof: bytes) -> bool:
        return hmac.compare_digest(self.prove(purpose, message), proof)


def default_path() -> Path:
    return Path(os.path.expanduser("~/.config/cachefs/peer.key"))


def _read(path: Path) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode):
                raise UserError(f"the peer key {path} is not a file")
            secret = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"the peer key {path}: {cause(error)}") from None
    if found.st_mode & 0o077:
        raise UserError(f"the peer key {path} is open to other users; chmod 600 it")
    # Anyone else can read such a file only if it is their own, whichever owner a share shows.
    if os.geteuid() == 0 and found.st_uid:
        raise UserError(
            f"for root's mount, the peer key {path} must belong to root: "
            "its owner could read all that the mount can. Make a new one"
        )
    if len(secret) > MAX_BYTES or len(secret := secret.strip()) < MIN_BYTES:
        raise UserError(f"the peer key {path} must have {MIN_BYTES} to {MAX_BYTES} bytes")
    return secret


def make_unless_there(path: Path) -> None:
    """Of all the nodes that do this at once in one shared folder, one wins."""
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _publish(path, f"{secrets.token_hex(32)}\n".encode())
        # An NFS client remembers for a while that the name was missing, unless it lists the folder.
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while not (path.exists() and path.read_bytes()) and time.monotonic() < deadline:
            os.listdir(path.parent)
            time.sleep(0.05)
    except OSError as error:
        raise UserError(
            f"cannot make the peer key {path}: {cause(error)}; give --peer-key"
        ) from None


def _publish(path: Path, secret: bytes) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        _create(draft, secret)
        with contextlib.suppress(FileExistsError):
            with tolerate(UNSUPPORTED | REFUSED):
                return os.link(draft, path)
            _create(path, secret)  # a share with no hard links: others may see it empty at first
    finally:
        draft.unlink(missing_ok=True)


def _create(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
