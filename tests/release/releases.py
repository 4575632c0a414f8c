"""The code of earlier commits, ready to run. Needs the git history."""

import subprocess
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def compile_module(native, module, *flags):
    """`_table` and `_preload` each have a folder, which an early commit lacks."""
    apart = {f"_{name}": {*native.glob(f"src/{name}/*.c")} for name in ("table", "preload")}
    sources = apart.get(module, {*native.rglob("*.c")}.difference(*apart.values()))
    gcc = "gcc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *flags
    if sources:
        subprocess.run([*gcc, *sources, "-o", native / f"{module}.so"], check=True)


def check_out(commit, folder):
    """Returns the folder, from which `python -m cachefs` then runs that commit."""
    # The tests run as root, in a checkout that may belong to someone else.
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT]
    archive = subprocess.check_output([*git, "archive", commit, "cachefs"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    native = next(folder.glob("cachefs/*/_native.pyi")).parent
    for module in "_native", "_table":
        compile_module(native, module, "-fvisibility=hidden")
    return folder
