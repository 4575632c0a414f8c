"""The inode table's sets in C behave as dicts do."""

import random
import stat
import sys

import pytest

from cachefs.inodes.node import Directory, Node
from cachefs.model import Attrs
from cachefs.native._native import NodeSet


def packed(number, kind=stat.S_IFREG):
    return Attrs(number, 0, 0, 0, 0, kind, 1, 0, 0, 0, 0, 0).pack()


@pytest.mark.parametrize("most", [3, 40, 3000])
def test_names_and_ids_follow_a_dict_as_they_grow_and_shrink(most):
    rng, folder, table, model = (
        random.Random(most),
        Directory(1, packed(1, stat.S_IFDIR)),
        NodeSet(),
        {},
    )
    references = sys.getrefcount(folder)
    for share_of_adds in 0.9, 0.5, 0.02, 0.7, 0:
        for _ in range(5 * most):
            number = rng.randrange(most)
            name = b"\xff%d" % number * (1 + number % 50)
            assert folder.children.get(name) is table.get(number << 40) is model.get(name)
            if name not in model and rng.random() < share_of_adds:
                table.add(node := model.setdefault(name, Node(number << 40, packed(number))))
                node.attach(folder, name)
            elif name in model and rng.random() > share_of_adds:
                table.discard(node := model.pop(name))
                node.detach()
                assert (node.parent, node.name, node.attrs.ino) == (None, b"", number)
        assert list(folder.children.items()) == list(model.items())
        assert list(table) == [node.id for node in model.values()]
        assert sys.getrefcount(folder) == references + len(model)
