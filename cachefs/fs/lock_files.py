"""A lock often guards other files than its own, so those are checked again when it is taken."""

import contextlib

from cachefs.file.node import Directory, Node
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.nodes import Name, Tree
from cachefs.model import NEVER

_MOST_NAMES = 4096


class LockFiles:
    def __init__(self, tree: Tree, lifetimes: Lifetimes) -> None:
        self._tree, self._lifetimes = tree, lifetimes

    def guarding(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, the first open of each file and folder asks the server, as on NFS."""
        return self._lifetimes.under_lock()

    async def forget_names_near(self, node: Node) -> None:
        """Those that begin as the file's name does."""
        names = []
        if folder := node.parent:
            folder.attrs_checked = folder.vouched = NEVER
            folder.listed = None if folder.listed is None else NEVER
            stem = node.name.lstrip(b".").partition(b".")[0]
            is_short = len(folder.children) <= _MOST_NAMES
            for name, other in folder.children.items() if is_short else ():
                if other is not node and other.checked > NEVER and name.startswith(stem):
                    self._tree.expire(other)
                    names.append((folder, name))
        await self._forget(names)

    async def forget_own_name(self, node: Node) -> None:
        self._tree.expire(node)
        await self._forget(self._tree.names(node))

    async def _forget(self, names: list[Name]) -> None:
        # Before Linux 6.2, forgetting a folder's name would end the mounts on it.
        await self._lifetimes.expire_in_kernel(
            [at for at in names if not isinstance(at[0].children.get(at[1]), Directory)]
        )
