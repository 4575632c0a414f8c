"""Usage: user_probe.py FOLDER STEPS

STEPS is a JSON list of [action, name, argument...]. Prints a JSON list with the result of each
step, or the name of its errno.
"""

import ctypes
import errno
import hashlib
import json
import os
import socket
import sys
from pathlib import Path


def describe(path):
    found = os.lstat(path)
    return [found.st_uid, found.st_gid, oct(found.st_mode)]


def append(path):
    with open(path, "ab") as file:
        file.write(b"+")


def connect(path):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(path))


def openat2(path):
    how = (ctypes.c_uint64 * 3)(os.O_RDWR, 0, 0)
    call = ctypes.CDLL(None, use_errno=True).syscall
    if call(437, -100, bytes(path), how, ctypes.c_size_t(ctypes.sizeof(how))) < 0:
        raise OSError(ctypes.get_errno(), "openat2")


def ask(_, address, request):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        link.sendall(json.dumps(request).encode() + b"\n")
        return next(reply for reply in map(json.loads, link.makefile()) if "progress" not in reply)


ACTIONS = {
    "read": lambda path: hashlib.sha256(path.read_bytes()).hexdigest(),
    "list": lambda path: sorted(os.listdir(path)),
    "stat": describe,
    "access": lambda path: [os.access(path, mode) for mode in (os.R_OK, os.W_OK, os.X_OK)],
    "open_rw": lambda path: open(path, "r+b").close(),
    "open": lambda path, flags: os.close(os.open(path, flags | os.O_NONBLOCK)),
    "openat2": openat2,
    "connect": connect,
    "append": append,
    "create": lambda path: path.touch(exist_ok=False),
    "mkdir": os.mkdir,
    "symlink": lambda path: os.symlink("anywhere", path),
    "link": lambda path, name: os.link(path, path.with_name(name)),
    "rename": lambda path, name: os.rename(path, path.with_name(name)),
    "unlink": os.unlink,
    "truncate": os.truncate,
    "chmod": os.chmod,
    "chown": os.chown,
    "utime": lambda path: os.utime(path, (1, 1)),
    "getxattr": lambda path: os.getxattr(path, "user.note").decode(),
    "setxattr": lambda path: os.setxattr(path, "user.note", b"mine"),
    "ask": ask,
}


def outcome(folder, action, name, *arguments):
    try:
        return ACTIONS[action](Path(folder, name), *arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


if __name__ == "__main__":
    os.umask(0o022)
    print(json.dumps([outcome(sys.argv[1], *step) for step in json.loads(sys.argv[2])]))
