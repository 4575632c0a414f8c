"""A `cachefs run` that stays, so that many programs can be started as parts of its job."""

import ast
import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from cachefs.control import client
from cachefs.system import mounts
from rig.mounts import is_running, wait_until

# Runs each piece of code that it is sent, and answers with the value of its last expression.
_INTERPRETER = """
import ast, errno, fcntl, json, mmap, os, sys
_requests, _answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for _line in _requests:
    _code = ast.parse(json.loads(_line))
    _last = _code.body.pop().value if isinstance(_code.body[-1], ast.Expr) else ast.Constant(None)
    try:
        exec(compile(_code, "job", "exec"))
        _value = eval(compile(ast.fix_missing_locations(ast.Expression(_last)), "job", "eval"))
    except OSError as _error:
        _value = errno.errorcode.get(_error.errno, repr(_error))
    print(repr(_value), file=_answers, flush=True)
"""


class Interpreter(subprocess.Popen[str]):
    """A Python process. Call it with code to get its last value, or the name of its errno."""

    def __call__(self, code: str) -> Any:
        assert self.stdin and self.stdout
        print(json.dumps(code), file=self.stdin, flush=True)
        answer = self.stdout.readline()
        assert answer, f"it ended with status {self.wait()} at: {code}"
        return ast.literal_eval(answer)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self:
            pass


def interpreter(command: list[Any], options: dict[str, Any]) -> Interpreter:
    """`command` ends with a Python and its flags."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return Interpreter([*map(str, command), "-c", _INTERPRETER], text=True, **pipes, **options)


class Running(contextlib.ExitStack):
    """`options` are those of `rig.mounts.cachefs`, and `home` is for the cache and the log."""

    def __init__(self, source: Path, home: Path, *flags: object, **options: Any) -> None:
        super().__init__()
        self.source, self.cache, self.log = source, home / "cache", home / "log"
        self._python, self._options = options.pop("python"), options
        home.mkdir(exist_ok=True)
        os.chown(home, options.get("user", -1), options.get("group", -1))
        places = "--cache-dir", self.cache, "--log-file", self.log
        command = "-m", "cachefs", "run", source, "--quiet", *places, *flags, "--"
        self._job = interpreter([self._python, *command, self._python, "-IS"], options)
        self.callback(self._end)
        self.env = self._job("dict(os.environ)")
        self.pid = self._job("os.getpid()")
        self.point = Path(self.env["CACHEFS_MOUNTS"])
        self.mount = mounts.holding(bytes(self.point))
        self._entering: list[str] = []
        for kind, flag in ("user", "--user"), ("mnt", "--mount"):
            if os.readlink(f"/proc/{self.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
                self._entering.append(flag)

    def options(self, **variables: str) -> dict[str, Any]:
        return self._options | {"env": self.env | variables}

    def inside(self, *command: object) -> list[str]:
        """What to run, with `options`, for a command to be part of the job."""
        enter = ["nsenter", f"--target={self.pid}", "--preserve-credentials", *self._entering]
        return [*(enter if self._entering else ()), *map(str, command)]

    def run(self, *command: object, **options: Any) -> str:
        options = self.options() | {"capture_output": True, "text": True, "timeout": 120} | options
        done = subprocess.run(self.inside(*command), **options)
        assert done.returncode == 0, f"{command} exited {done.returncode}: {done.stderr}"
        return done.stdout

    def cachefs(self, *arguments: object) -> str:
        return self.run(self._python, "-m", "cachefs", *arguments)

    def interpreter(self, **variables: str) -> Interpreter:
        return interpreter(self.inside(self._python, "-S"), self.options(**variables))

    def ask(self, op: str, *paths: Path, **options: Any) -> Any:
        inner = [bytes(path.relative_to(self.source)).removeprefix(b".") for path in paths]
        return client.call(self.mount, op, inner, **options)

    def status(self) -> dict[str, Any]:
        return self.ask("status")

    def warm(self, path: Path) -> None:
        report = self.ask("warm", path)
        assert not report["errors"] and not report["shortfall_bytes"], report

    def warnings(self) -> list[str]:
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [line for line in lines if " INFO " not in line]

    def await_unmount(self) -> None:
        """After the end of the last job that shares the mount."""
        wait_until(lambda: not is_running(self._daemon), "the job's daemon to end")

    def _end(self) -> None:
        self._daemon = self.status()["pid"]
        self._job.communicate(timeout=120)
