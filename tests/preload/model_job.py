"""The files of test_model.py, and the job's processes that read and write them.

Each word of a file says which file, generation and place it belongs to, so any byte can be judged.
The board holds each file's last generation that is complete on the source.
"""

import collections
import mmap
import os
import random
import select
import time

import numpy as np

FILES = 32


def is_the_jobs(number):
    return number % 4 == 0


def words_of(number):
    return 150_000 if number % 8 < 2 else 12_000


def words(number, generation, start, end):
    return (
        np.arange(start, end, dtype=np.uint64) | np.uint64(number + 1 << 56 | generation << 32)
    ).tobytes()


def open_board(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)


def change(folder, number, board, chance):
    """Replace a file, rewrite it in place, or append to it."""
    path, generation = f"{folder}/{number}", int(board[number])
    way = chance.choice(["replace", "rewrite", "append"])
    size = os.path.getsize(path) // 8
    if way == "append":
        with open(path, "ab", 0) as file:
            file.write(words(number, generation, size, size + 64))
        return
    with open(f"{path}.new", "wb", 0) if way == "replace" else open(path, "r+b", 0) as file:
        file.write(words(number, generation + 1, 0, size))
        os.fchmod(file.fileno(), 0o666)
    if way == "replace":
        os.replace(f"{path}.new", path)
    board[number] = generation + 1


def judge(number, data, least, is_one_version):
    found = np.frombuffer(data[: len(data) // 8 * 8], np.uint64)
    assert len(found) >= words_of(number), f"file {number} is short: {len(data)}"
    assert (found >> 56 == number + 1).all(), f"file {number} has zeros or another's bytes"
    assert (found & 0xFFFFFFFF == np.arange(len(found))).all(), f"file {number} is out of order"
    generations = found >> 32 & 0xFFFFFF
    assert generations.min() >= least, f"file {number} is stale: {generations.min()} < {least}"
    assert not is_one_version or generations.min() == generations.max(), f"file {number} is mixed"


def is_asked_to_stop(requests):
    return select.select([requests], [], [], 0.01)[0]


def read(seed, board_path, behind, requests):
    """Returns how often each kind of descriptor was read."""
    chance, board, held = random.Random(seed), open_board(board_path), []
    seen = collections.Counter()
    while not is_asked_to_stop(requests):
        number = chance.randrange(FILES)
        least = int(board[number])
        fd = os.open(str(number), os.O_RDONLY)
        kind, size = behind(fd), words_of(number) * 8
        pages = mmap.mmap(fd, size, prot=mmap.PROT_READ) if kind == "cache" else None
        held.append((number, least, fd, kind, os.pread(fd, size // 2, 0), pages))
        if len(held) < 6:
            continue
        number, least, fd, kind, start, pages = held.pop(chance.randrange(len(held)))
        try:
            data = start + os.pread(fd, 1 << 21, len(start))
            # The job's own writes show at once, so those may well be mixed.
            is_one_version = kind == behind(fd) == "cache" and not is_the_jobs(number)
            judge(number, data, least, is_one_version)
            if pages:
                judge(number, pages[:], least, not is_the_jobs(number))
            seen[kind] += 1
        except OSError as error:  # a handle on the mount cannot reach a version that is gone
            assert kind == "mount" and board[number] > least, (kind, number, error)
        os.close(fd)
    return dict(seen)


def write(seed, board_path, requests):
    chance, board, count = random.Random(seed), open_board(board_path), 0
    while not is_asked_to_stop(requests):
        time.sleep(0.7)
        number = chance.choice([n for n in range(FILES) if is_the_jobs(n)])
        with open(str(number), "rb", 0) as reader:
            inode = os.fstat(reader.fileno()).st_ino
            change(".", number, board, chance)
            if inode == os.stat(str(number)).st_ino:
                judge(number, reader.read(), int(board[number]), True)
        count += 1
    return count
