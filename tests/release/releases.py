"""The code of earlier commits, ready to run. Needs the git history."""

import subprocess
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def check_out(commit, folder):
    """Returns the folder, from which `python -m cachefs` then runs that commit."""
    # The tests run as root, in a checkout that may belong to someone else.
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT]
    archive = subprocess.check_output([*git, "archive", commit, "cachefs"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    native = next(folder.glob("cachefs/*/_native.pyi")).parent
    gcc = ["gcc", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*gcc, *native.rglob("*.c"), "-o", native / "_native.so"], check=True)
    return folder
