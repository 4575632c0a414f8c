"""cachefs restore: list and bring back what --protect kept, with the caller's own rights."""

import functools
import os

from cachefs.control.protocol import Message
from cachefs.control.request import PathError, Request, about
from cachefs.errors import UserError
from cachefs.fs.nodes import NEVER, Directory
from cachefs.fs.vfs import Vfs
from cachefs.storage.kept import Kept


async def list_kept(vfs: Vfs, request: Request) -> list[Message]:
    return [
        {
            "id": kept.id,
            "path": os.fsdecode(kept.path),
            "size": kept.size,
            "kept_at": kept.kept_at,
            "reason": kept.reason,
        }
        for kept in await _find(vfs, request)
    ]


async def restore(vfs: Vfs, request: Request) -> Message:
    if vfs.config.read_only:
        raise UserError("the mount is read-only")
    wanted = request.options.get("id")
    newest = {
        kept.path: kept for kept in reversed(await _find(vfs, request)) if wanted in (None, kept.id)
    }
    if not newest:
        raise PathError(
            request.path, "nothing is kept for it" + (" with this id" if wanted else "")
        )
    restored, taken = [], []
    for path, kept in sorted(newest.items()):
        with about(path):
            try:
                await vfs.context.source.change(
                    request.who, functools.partial(vfs.keeper.restore, kept)
                )
            except FileExistsError:
                taken.append(path)
                continue
        await _announce(vfs, path)
        restored.append(path)
    if not restored:
        raise PathError(taken[0], "it exists, and a restore never overwrites; move it away first")
    return {"restored": list(map(os.fsdecode, restored)), "skipped": list(map(os.fsdecode, taken))}


async def _find(vfs: Vfs, request: Request) -> list[Kept]:
    path = request.path
    with about(path):
        return await vfs.context.source.ask(request.who, lambda: vfs.keeper.find(path), path)


async def _announce(vfs: Vfs, path: bytes) -> None:
    """Make the restored name show at once, though it was remembered as missing."""
    folder = vfs.tree.root
    for name in path.split(b"/"):
        if not isinstance(child := folder.children.get(name), Directory):
            break
        folder = child
    folder.listed, folder.attrs_checked = None, NEVER
    vfs.tree.touch((folder, name))
    await vfs.metadata.answers.briefly(
        functools.partial(vfs.kernel.expire_names, [(folder.id, name)])
    )
