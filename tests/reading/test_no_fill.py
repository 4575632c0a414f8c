"""`--no-fill` caches only what is read."""

import os

import pytest

from reading.probes import noise, opened, python
from rig.mounts import MIB, settle, wait_until

GROUPS, COLUMNS = 3, 8


def test_a_file_that_stays_open_is_filled_only_without_the_flag(site, stock):
    (folder := stock.folder()).joinpath("large").write_bytes(content := noise("large", 12 * MIB))
    settle(folder)
    sparing, filling = site(folder, "--no-fill"), site(folder)
    with opened(sparing.seen / "large") as one, opened(filling.seen / "large") as other:
        for fd in one, other:
            for offset in 2 * MIB + 5, 9 * MIB + 5, 5 * MIB + 5:
                assert os.pread(fd, 100, offset) == content[offset : offset + 100]
        wait_until(lambda: filling.nas.counters().read_bytes >= len(content), "the fill")
        assert sparing.fetched() == 3 * MIB
    sparing.check("large")
    assert sparing.fetched() == 9 * MIB


@pytest.mark.stacks
def test_one_column_of_a_parquet_file_is_all_that_is_fetched(site, stock):
    folder = stock.folder()
    write = f"""if True:
        import sys, numpy, pyarrow, pyarrow.parquet
        values = numpy.random.default_rng(0).random(({COLUMNS}, {GROUPS} << 18))
        table = pyarrow.table(dict(zip("abcdefgh", values)))
        pyarrow.parquet.write_table(table, sys.argv[1], 1 << 18, use_dictionary=False)
        print(table["c"].to_numpy().sum())
    """
    read = """if True:
        import os, sys, pyarrow.parquet
        for _ in range(2):
            with open(sys.argv[1], "rb", buffering=0) as file:
                # What the kernel reads ahead looks like any read, and differs between its versions.
                for advice in os.POSIX_FADV_RANDOM, os.POSIX_FADV_DONTNEED:
                    os.posix_fadvise(file.fileno(), 0, 0, advice)
                print(pyarrow.parquet.ParquetFile(file).read(["c"])["c"].to_numpy().sum())
    """
    total = python(write, folder / "table.parquet")
    settle(folder)
    at = site(folder, "--no-fill")
    assert python(read, at.seen / "table.parquet").split() == [total] * 2
    # Each group's 2 MiB of the column touch three chunks. Then there is the footer.
    assert GROUPS * 2 * MIB <= at.fetched() <= (GROUPS * 3 + 2) * MIB


def test_the_siblings_of_files_that_are_read_are_not_fetched(site, stock):
    folder = stock.folder()
    for number in range(60):
        (folder / f"{number:02}").write_bytes(noise(number, 1000))
    settle(folder)
    sparing, filling = site(folder, "--no-fill"), site(folder)
    for at in sparing, filling:
        at.warm(*sorted(os.listdir(at.seen))[:30])
    wait_until(lambda: filling.nas.counters().read_bytes > 30_000, "a guess")
    assert sparing.fetched() == 30_000
