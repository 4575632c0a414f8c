"""A bind mount of one file holds its node for good: the kernel never looks the name up again."""

import os
import time

import pytest

from core import states
from core.states import EXPIRING, outwait_ttl, warm_up
from reading.probes import opened, read_all


@pytest.fixture
def at(site, kit):
    made = site(kit, *EXPIRING, slow=False, expect="took over")
    warm_up(made, "job/cold")
    return made


@pytest.fixture
def bound(at, work, attach):
    (work / "bound").touch()
    return attach("--bind", at.seen / "job/cold", work / "bound")


def is_current(path, at):
    real = at.real / "job/cold"
    return (path.stat().st_size, path.read_bytes()) == (real.stat().st_size, real.read_bytes())


@pytest.mark.parametrize("crashes", [False, True])
def test_it_takes_an_append_beside_a_reader(at, bound, crashes):
    with opened(bound) as reader, opened(bound, os.O_WRONLY | os.O_APPEND) as writer:
        os.write(writer, b"first")
        assert read_all(reader)[-5:] == b"first"
        os.dup2(writer, reader)
        if crashes:
            at.mount.crash()
        os.write(writer, b"second")
        assert is_current(bound, at) and is_current(at.seen / "job/cold", at)
    assert (at.real / "job/cold").read_bytes()[-11:] == b"firstsecond"


def test_it_opens_for_update_right_after_a_reader_has_closed(at, bound):
    for number in range(5):
        bound.read_bytes()
        with open(bound, "r+b") as file:
            file.write(b"%d" % number)
        assert is_current(bound, at)


def test_a_descriptor_of_a_reader_opens_again_for_appending(at):
    with opened(at.seen / "job/cold") as reader:
        states.append(f"/proc/self/fd/{reader}")
        assert read_all(reader) == (at.real / "job/cold").read_bytes()


@pytest.mark.parametrize("change", [states.append, states.truncate])
@pytest.mark.parametrize("side", ["here", "elsewhere"])
def test_it_goes_on_after_its_name_has_got_another_node(at, bound, change, side):
    with opened(bound):
        states.apply(change, at, side, "cold")
        outwait_ttl()
        at.check("job/cold")
    time.sleep(0.5)
    for _ in range(2):
        states.append(at.real / "job/cold")
        outwait_ttl()
        assert is_current(bound, at)
        states.append(bound)
        assert is_current(at.seen / "job/cold", at)
