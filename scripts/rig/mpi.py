"""Making the wheel of mpi4py find Debian's MPICH."""

import sysconfig
from pathlib import Path


def environment(folder: Path) -> dict[str, str]:
    """The wheel asks for MPICH's own name of the library, which Debian has changed."""
    library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libmpich.so.12")
    (folder / "libmpi.so.12").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(folder)}
