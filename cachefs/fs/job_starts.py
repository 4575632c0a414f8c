"""A job sees all that was done before it started, also on a mount that was there already."""

import contextlib

import trio

from cachefs.config import Config
from cachefs.errors import SourceChanged
from cachefs.file.node import Directory, Kernel
from cachefs.fs.answers import Answers
from cachefs.fs.lifetimes import Lifetimes
from cachefs.fs.metadata import Metadata
from cachefs.fs.nodes import ROOT, Name, Tree
from cachefs.model import Caller
from cachefs.native.index import Index

_SLACK_SECONDS = 1.0  # the kernel starts a timeout only when it has read our reply
_CHECKERS = 16


class JobStarts:
    def __init__(
        self,
        config: Config,
        tree: Tree,
        lifetimes: Lifetimes,
        metadata: Metadata,
        answers: Answers,
        index: Index,
        kernel: Kernel,
    ) -> None:
        self._tree, self._lifetimes, self._metadata = tree, lifetimes, metadata
        self._answers, self._index, self._kernel = answers, index, kernel
        self._shared = config.shared

    async def begin(self) -> None:
        """One deadline ends what we know. Only what the kernel holds now is expired by name."""
        tree, lifetimes = self._tree, self._lifetimes
        lifetimes.note_new_job()
        if self._shared:
            self._answers.void()
        await tree.until_all_recalled()
        cutoff = trio.current_time() - _SLACK_SECONDS
        lent = {node for node in tree.nodes.values() if node.lent > cutoff}
        lent.update(filter(None, map(tree.nodes.get, self._index.lent_nodes())))
        folders: list[tuple[Name, Directory]] = []
        names = [at for at in tree.take_lost_names() if at[0].children.get(at[1]) not in lent]
        self._kernel.expire_attrs(ROOT)
        for node in lent:
            if lifetimes.is_immutable(node):
                continue
            if isinstance(node, Directory):
                self._kernel.expire_attrs(node.id)
                if not self._kernel.expires_folders:
                    folders += [(at, node) for at in tree.names(node)]
                    continue
            names += tree.names(node)
        async with trio.open_nursery() as nursery:
            for _ in range(min(_CHECKERS, len(folders))):
                nursery.start_soon(self._find_gone, folders, names)
        await lifetimes.expire_in_kernel(names)

    async def _find_gone(self, folders: list[tuple[Name, Directory]], gone: list[Name]) -> None:
        """An old kernel ends the mounts on a name that it forgets, so it keeps the true ones."""
        while folders:
            at, folder = folders.pop()
            with contextlib.suppress(SourceChanged, PermissionError):
                if await self._metadata.lookup(*at, Caller(), anew=True) is not folder:
                    gone.append(at)
