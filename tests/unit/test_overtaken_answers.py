"""A file in use here gets a name elsewhere, and is closed while the source is asked for that name.

A file that is replaced all the time does the same where inode numbers are used again.
"""

import os

import pytest
import trio

from cachefs.model import Caller
from unit.test_vfs_model import CALLER, Unmounted, look_up


async def second_try(vfs):
    return await vfs.retry.prepare((vfs.inodes.table.root, b"status"), None, is_opening=True)


async def lookup(vfs):
    return await look_up(vfs, b"status")


@pytest.mark.parametrize(("ask", "call"), [(second_try, "open_name"), (lookup, "look_up")])
def test_the_name_leads_to_the_new_file(tmp_path, monkeypatch, ask, call):
    parts = Unmounted(tmp_path, ttl=0)
    folder = parts.config.source
    (folder / "status").write_bytes(b"old")
    (folder / "next").write_bytes(b"newer")

    async def run():
        async with trio.open_nursery() as nursery:
            vfs = parts.vfs(nursery)
            await lookup(vfs)
            other = await look_up(vfs, b"next")
            handle = vfs.files.handles.get((await vfs.opener.open(other, os.O_RDONLY, CALLER)).fh)

            async def overtaken(*args):
                monkeypatch.undo()
                await vfs.namespace.refresher.revalidate(other, None)
                await vfs.io.release(handle)
                (folder / "next").rename(folder / "status")
                return await getattr(vfs.source, call)(*args)

            monkeypatch.setattr(vfs.source, call, overtaken)
            node = await ask(vfs)
            await vfs.opener.open(node, os.O_RDONLY, Caller(insists=True))
            assert await vfs.io.read(node, 0, 100) == b"newer"
            nursery.cancel_scope.cancel()

    trio.run(run)
