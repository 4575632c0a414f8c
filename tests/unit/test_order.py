"""Following a job through its announced order, whatever the timing of the looks."""

import random

import pytest

from cachefs.admin.order import Item, Order, sample
from cachefs.cache.awaited import Uses

BUDGET, COUNT = 16, 200


class Follower:
    """Fills the window as the daemon does, with files of one byte."""

    def __init__(self, keys, seed):
        self.order, self.uses, self.now, self.random = Order(0), {}, 0, random.Random(seed)
        self.order.announce([Item(n, key, key) for n, key in enumerate(keys)], float("inf"), True)

    def seen(self, item):
        return Uses(1, 0, self.uses.get(item.key, 0))

    def open(self, key):
        self.now += 0.001
        self.uses[key] = self.now

    def catch_up(self, before=0):
        order = self.order
        for _ in range(3):
            self.now += 0.001
            for item in self.random.sample(list(order.window.values()), len(order.window)):
                if order.observe(item, self.seen(item), self.now):
                    order.leave(item, self.now)
            for item in order.skipped(BUDGET, before):
                order.leave(item, self.now)
            while order.queue and order.size < BUDGET:
                if order.enter(item := order.queue[0], self.now):
                    order.grow(item, 1)


KEYS = [b"%d" % number for number in range(COUNT)]


def overtaking(keys, chance):
    return [key for at in range(0, COUNT, 8) for key in chance.sample(keys[at : at + 8], 8)]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("job", ["all", "a third", "workers", "two epochs"])
def test_each_file_is_held_when_the_job_opens_it_and_the_order_ends(job, seed):
    listed = KEYS * 2 if job == "two epochs" else KEYS
    follower = Follower(listed, seed)
    opens = {"a third": KEYS[1::3], "workers": overtaking(KEYS, follower.random)}.get(job, listed)
    for key in opens:
        follower.catch_up()
        assert key in follower.order.window and not follower.order.is_over(follower.now)
        follower.open(key)
    follower.catch_up()
    assert follower.order.is_over(follower.now + 2)


def test_files_that_another_prefetch_has_touched_do_not_move_the_job():
    follower = Follower(KEYS, 0)
    for key in KEYS[8:100]:
        follower.open(key)
    for _ in range(COUNT):
        follower.catch_up()
    assert list(follower.order.window) == KEYS[:8] + KEYS[100:108]


def test_a_job_beyond_the_window_is_found_in_its_first_epoch():
    follower = Follower(KEYS * 2, 0)
    follower.catch_up()
    follower.open(KEYS[100])
    order, found = follower.order, set()
    for _ in range(1000):
        item = order.found_in_queue((each, follower.seen(each)) for each in sample(order.queue, 64))
        found.add(item and item.position)
    assert found == {None, 100}
