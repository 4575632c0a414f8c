"""cachefs installs outside the checkout, in each way that the docs name, and mounts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_mounts_from_a_wheel_an_sdist_and_a_git_url(privileges, work, source, monkeypatch):
    # The C code is compiled three times, and optimising it would be most of this test's work.
    (compiler := work / "cc").write_text('#!/bin/sh\nexec gcc "$@" -O0 -g0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    project, venv, mountpoint = work / "project", work / "venv", work / "mount"
    leftovers = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(CHECKOUT / "cachefs", project / "cachefs", ignore=leftovers)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, project)
    git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step)
    run(sys.executable, "-m", "build", "--outdir", work / "dist", project)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (source / "file").write_bytes(b"data")
    mountpoint.mkdir()
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    cachefs = venv / "bin/cachefs"
    outside = {"cwd": "/", "env": {"PATH": os.defpath}}
    places = "--cache-dir", work / "cache", "--log-file", work / "log"

    [wheel], [sdist] = work.glob("dist/*.whl"), work.glob("dist/*.tar.gz")
    for package in (wheel, sdist, f"git+file://{project}"):
        run(*pip, "install", "--no-compile", package)
        run(cachefs, "mount", source, mountpoint, *places, **outside)
        try:
            assert (mountpoint / "file").read_bytes() == b"data"
            status = json.loads(run(cachefs, "status", mountpoint, "--json", **outside))
            assert f"{venv}/lib" in Path(f"/proc/{status['pid']}/maps").read_text()
            assert status["read_path"] != "python"
        finally:
            run(cachefs, "unmount", "--force", mountpoint, **outside)
        run(*pip, "uninstall", "--yes", "nas-cachefs")
