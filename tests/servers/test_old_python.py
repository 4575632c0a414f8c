"""The scripts on a machine whose python3 is 3.9, as on RHEL 9."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
SHOW_CHOICE = (
    """. scripts/setup.sh; "$python" -c 'import sys; print(sys.version_info >= (3, 10))'"""
)


@pytest.fixture
def old(work):
    """A folder with a python3 that says it is 3.9."""
    (work / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 18, 'final', 0)")
    (work / "bin").mkdir()
    (work / "bin/python3").write_text(
        "#!/bin/sh\n"
        "case $1 in -V | --version) exec echo Python 3.9.18 ;; esac\n"
        f'PYTHONPATH={work} exec {os.path.realpath(sys.executable)} "$@"\n'
    )
    (work / "bin/python3").chmod(0o755)
    return work / "bin"


def shell(script, **variables):
    env = {"PATH": "/usr/bin:/bin"} | variables
    command = ["unshare", "--mount", "bash", "-ec", script]
    return subprocess.run(
        command, cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=60
    )


def test_the_scripts_find_a_newer_python(privileges, old):
    if not list(Path("/usr/bin").glob("python3.1[0-9]")):
        pytest.skip("the system has no newer Python")
    done = shell(f"mount -t overlay -o lowerdir={old}:/usr/bin overlay /usr/bin; {SHOW_CHOICE}")
    assert done.stdout == "True\n", done.stderr


def test_an_old_python_is_refused_with_the_way_to_name_another(privileges, old):
    done = shell(SHOW_CHOICE, PYTHON=str(old / "python3"))
    assert done.returncode != 0
    assert "3.10" in done.stderr
    assert "PYTHON" in done.stderr


def test_the_docs_say_how_to_name_another():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    assert any("PYTHON=" in page.read_text() for page in pages)
