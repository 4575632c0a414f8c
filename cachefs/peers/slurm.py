"""--peers slurm: the nodes that run this command, their addresses, and this user's port."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable

from cachefs.errors import cause
from cachefs.peers import hosts
from cachefs.peers.hosts import Address, Listing

# Below the ports that the kernel hands out, and below torchrun's. Each source of a job takes one.
_FIRST_PORT, _PORTS_A_USER, _USERS = 20001, 8, 1000
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # the shell that salloc starts
_SCONTROL_SECONDS = 20
_NODE_LINE = re.compile(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", re.MULTILINE)


def is_meant(text: str) -> bool:
    return bool(re.fullmatch(r"slurm(:\w*)?", text.strip().lower()))


def group(text: str, warn: Callable[[str], None]) -> Listing:
    """`text` is "slurm" or "slurm:PORT". Raises ValueError."""
    port, me = hosts.parse_address(text, _own_port()).port, os.environ.get("SLURMD_NODENAME", "")
    nodes = _node_list(me.lower())
    names = _names(nodes)
    known = _addresses(nodes, warn)
    members = {name: str(Address(known.get(name, name), port)) for name in names}
    return Listing(tuple(dict.fromkeys(members.values())), members.get(me.lower()), me or None)


def _own_port() -> int:
    """By the user and not by the job: the port is part of what decides which node owns a file."""
    return _FIRST_PORT + os.getuid() % _USERS * _PORTS_A_USER


def _node_list(me: str) -> str:
    job = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")
    if not job:
        raise ValueError("'slurm' needs SLURM_JOB_NODELIST, which only a Slurm job has")
    step = os.environ.get("SLURM_STEP_NODELIST")
    # Open MPI's step has every node but the one on which mpirun runs.
    is_a_launchers = "OMPI_COMM_WORLD_SIZE" in os.environ
    if not step or is_a_launchers or os.environ.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return job
    # A batch script inherits the variable from the step in which sbatch was called.
    return step if _is_within(step, job) and (not me or me in _names(step)) else job


def _is_within(step: str, job: str) -> bool:
    try:
        in_job = _names(job)
    except ValueError:  # too large for a group, which its step need not be
        return True
    return set(_names(step)) <= set(in_job)


def _names(nodes: str) -> list[str]:
    return [hosts.parse_address(member).host for member in hosts.parse_list(nodes)]


def _addresses(nodes: str, warn: Callable[[str], None]) -> dict[str, str]:
    """Each node's NodeAddr, by its name. That is the name itself, unless the site sets one."""
    if not (scontrol := shutil.which("scontrol")):  # as in a container
        return {}
    try:
        shown = subprocess.run(
            [scontrol, "--all", "--oneliner", "show", "node", nodes],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SCONTROL_SECONDS,
            check=True,
        ).stdout
        found = _NODE_LINE.findall(shown)
        return {name.lower(): hosts.parse_address(address).host for name, address in found}
    except subprocess.CalledProcessError as error:
        reason = (error.stderr or error.stdout).strip().partition("\n")[0] or "it failed"
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_SCONTROL_SECONDS} s"
    except (OSError, ValueError) as error:
        reason = cause(error)
    warn(f"taking Slurm's node names for host names, since scontrol gave no addresses: {reason}")
    return {}
