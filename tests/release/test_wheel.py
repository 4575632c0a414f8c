"""A wheel from scripts/wheel, on a conda-forge Python that was built for glibc 2.12."""

import ast
import hashlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from release.test_packaging import CHECKOUT, run
from rig.mounts import MIB, Mount, cachefs, settle

# The modules whose contents depend on the headers that Python was compiled with.
THIN = "errno fcntl mmap os resource select signal socket stat termios time".split()  # noqa: SIM905
ELSEWHERE = {"cwd": "/", "env": {"PATH": os.defpath}}
LACKING = """
import importlib, json, sys, cachefs
names = [name.split(".") for name in sys.argv[1:]]
print(json.dumps([[m, name] for m, name in names if not hasattr(importlib.import_module(m), name)]))
"""
WORK = """
import fcntl, os, sys
os.chdir(sys.argv[1])
with open("file", "r+b") as file:
    fcntl.lockf(file, fcntl.LOCK_EX)
    with open("copy", "wb") as copy:
        assert os.copy_file_range(file.fileno(), copy.fileno(), 5000, 100, 7) == 5000
"""


def names_used():
    for path in (CHECKOUT / "cachefs").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.Import)]
        modules = {alias.name for node in imports for alias in node.names}.intersection(THIN)
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                yield f"{node.value.id}.{node.attr}"
            elif isinstance(node, ast.ImportFrom) and node.module in THIN:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def check_contents(wheel):
    assert "manylinux_2_28" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [metadata] = [archive.read(name) for name in names if name.endswith("/METADATA")]
    assert b"Requires-Dist: pyfuse3" not in metadata
    assert not any(name.startswith("pyfuse3") for name in names)
    for licence in ("NOTICE", "pyfuse3/LICENSE", "libfuse/LGPL2.txt"):
        assert any(name.endswith(f"/licenses/{licence}") for name in names)


def check_mount(work, source, python, data, *flags):
    name = "".join(flags)
    with Mount(
        source, work / "mount", work / f"cache{name}", *flags, python=python, **ELSEWHERE
    ) as mount:
        for _ in "cold", "warm":
            assert (mount / "file").read_bytes() == data
        assert mount.report("verify", mount.path)["bad_chunks"] == 0
        mount.run("restart", mount.path)
        mount.pid = mount.status()["pid"]
        assert (mount / "file").read_bytes() == data
        run(sys.executable, "-c", WORK, mount.path)
        assert (source / "copy").read_bytes() == bytes(7) + data[100:5100]
        (mount / "copy").unlink()
        maps = Path(f"/proc/{mount.pid}/maps").read_text().splitlines()
        assert {"nas_cachefs.libs" in line for line in maps if "libfuse" in line} == {True}
        assert mount.warnings() == []


@pytest.mark.stacks
@pytest.mark.timeout(900)
def test_a_wheel_needs_no_compiler_and_works_on_condas_python(privileges, work, source):
    data = os.urandom(3 * MIB)
    (source / "file").write_bytes(data)
    wheel = Path(run(CHECKOUT / "scripts/wheel", "--out", work, "3.12").strip())
    check_contents(wheel)
    python = work / "conda/bin/python"
    channel = "--override-channels", "--channel", "conda-forge"
    run("micromamba", "create", "--yes", *channel, "-p", work / "conda", "python=3.12.0", "pip")
    assert run(python, "-c", "import os; print(hasattr(os, 'O_PATH'))") == "False\n"
    run(python, "-I", "-m", "pip", "install", "--only-binary", ":all:", f"{wheel}[demo]")

    used = set(names_used())
    assert "os.O_PATH" in used
    lacking = json.loads(run(python, "-c", LACKING, *used, **ELSEWHERE))
    assert lacking == [], "add these to cachefs/system/backfill.py"
    settle(source)
    check_mount(work, source, python, data)
    check_mount(work, source, python, data, "--no-fast-path")
    job = "run", source, "--cache-dir", work / "job", "--", "sha256sum", source / "file"
    assert hashlib.sha256(data).hexdigest() in cachefs(*job, python=python, **ELSEWHERE).stdout
    cachefs(
        "run",
        source,
        "--cache-dir",
        work / "job",
        "--summary",
        work / "told",
        *job[4:],
        python=python,
        **ELSEWHERE,
    )
    assert json.loads((work / "told").read_text())["source_bytes"] == 0
    [library] = work.glob("conda/lib/python3.12/site-packages/cachefs/native/_preload*.so")
    maps = cachefs(*job[:5], "cat", "/proc/self/maps", python=python, **ELSEWHERE).stdout
    assert library.name in maps and "libpython" not in maps
    assert "Every record matched" in run(python.with_name("cachefs-demo"), **ELSEWHERE)
    cachefs("doctor", source, python=python, **ELSEWHERE)


@pytest.mark.parametrize("arguments", [["3.9"], ["three"], ["--out"]])
def test_the_script_refuses_bad_arguments_at_once(arguments):
    command = [CHECKOUT / "scripts/wheel", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert done.stderr.startswith(arguments[0])
