"""The mount has the source's names, attributes, errors and bytes, however a program asks."""

import errno
import mmap
import os

import h5py
import numpy as np
import pytest

from reading.probes import describe, fails_with, forget, noise, opened, python, read_afresh, run
from reading.samples import EDGE_SIZES, ISLANDS, ODD_NAMES, TERABYTE
from rig.mounts import MIB


@pytest.fixture
def at(site, library):
    return site(library)


@pytest.fixture
def direct(site, library):
    """With no slow source in between, absolute links of the library lie inside the source."""
    return site(library, slow=False)


def test_names_attributes_and_data_match_the_source(at):
    for _ in ("cold", "warm"):
        assert describe(at.seen / "tree") == describe(at.real / "tree")
    assert os.statvfs(at.seen).f_blocks == os.statvfs(at.mount.source).f_blocks


def test_errors_match_the_source(at):
    for name, code in {
        "missing": errno.ENOENT,
        "dangling": errno.ENOENT,
        "plain/below": errno.ENOTDIR,
        "deep": errno.EISDIR,
        "loop": errno.ELOOP,
        "n" * 256: errno.ENAMETOOLONG,
    }.items():
        for root in (at.real, at.seen):
            with fails_with(code):
                (root / "tree" / name).read_bytes()
    with fails_with(errno.ENODATA):
        os.getxattr(at.seen / "tree/plain", "user.missing")


def test_reads_at_chunk_edges_and_past_the_end_give_the_sources_bytes(at):
    for size in EDGE_SIZES:
        data = noise(size, size)
        offsets = [size + MIB, size, max(0, size - 1), MIB - 1, MIB, 0]
        for _ in ("cold", "warm"):
            with opened(at.seen / f"sizes/{size}") as fd:
                for offset in offsets:
                    for length in (1, 2, 4097, 3 * MIB):
                        forget(fd)
                        assert os.pread(fd, length, offset) == data[offset : offset + length]


def test_a_sparse_terabyte_reads_right_past_4_gb_and_moves_little(at):
    with opened(at.seen / "sparse") as fd:
        assert os.fstat(fd).st_size == TERABYTE
        for offset in ISLANDS:
            assert os.pread(fd, 8192, offset) == noise(offset, 8192)
        for offset in range(1 << 33, TERABYTE, 1 << 37):
            assert os.pread(fd, 2 * MIB, offset) == bytes(2 * MIB)
        assert os.pread(fd, MIB, TERABYTE - 5) == noise(ISLANDS[-1], 8192)[-5:]
    at.mount.run("warm", at.seen / "sparse")
    assert at.fetched() <= 32 * MIB


def test_odd_names_are_distinct_listed_and_readable(at):
    folder = os.fsencode(at.seen / "names")
    assert sorted(os.listdir(folder)) == sorted(ODD_NAMES)
    for name in ODD_NAMES * 2:
        assert read_afresh(folder + b"/" + name) == name


def test_hard_links_are_one_file_fetched_once(at):
    at.warm("linked", "parts/linked")
    assert (at.seen / "linked").samefile(at.seen / "parts/linked")
    assert not (at.seen / "linked").samefile(at.seen / "large")
    assert (at.seen / "linked").stat().st_nlink == 2
    assert at.fetched() == 2 * MIB


def test_symlinks_into_the_source_land_in_the_mount(site, kit, stock):
    at = site(kit, "--rewrite-symlinks", slow=False)
    targets = {
        "relative": "../big",
        "absolute": kit / "big",
        "out-and-back": f"../../../{stock.root.name}/{kit.name}/big",
        "chain": "absolute",
    }
    for name, target in targets.items():
        (kit / "sub" / name).symlink_to(target)
    (kit / "sub/folder").symlink_to(kit)
    for name in (*targets, "folder/big"):
        assert (at.seen / "sub" / name).samefile(at.seen / "big"), name
        at.check(f"sub/{name}")
    assert os.readlink(at.seen / "sub/relative") == "../big"


def test_symlinks_out_of_the_source_reach_what_they_reach_from_it(site, kit, work):
    at = site(kit, slow=False)
    (work / "outside").write_text("outside")
    (kit / "absolute").symlink_to(work / "outside")
    (kit / "relative").symlink_to(os.path.relpath(work / "outside", kit))
    (kit / "folder").symlink_to(os.path.relpath(work, kit))
    for name in ("absolute", "relative", "folder/outside"):
        assert (at.seen / name).samefile(work / "outside"), name


def test_hdf5_virtual_datasets_and_external_links_follow_symlinks(direct):
    rows = np.arange(100_000)
    for _ in ("cold", "warm"):
        with h5py.File(direct.seen / "joined/all.h5") as joined:
            assert np.array_equal(joined["virtual"], [rows, rows + 1])
            assert np.array_equal(joined["external"], rows + 1)


def by_o_direct(path, out):
    with opened(path, os.O_RDONLY | os.O_DIRECT) as fd, mmap.mmap(-1, 4 * MIB) as aligned:
        out.write_bytes(aligned[: os.preadv(fd, [aligned], 0)])


def by_o_noatime(path, out):
    with opened(path, os.O_RDONLY | os.O_NOATIME) as fd:
        out.write_bytes(os.read(fd, 4 * MIB))


def by_sendfile(path, out):
    with opened(path) as fd, open(out, "wb") as copy:
        while os.sendfile(copy.fileno(), fd, None, MIB + 1):
            pass


def by_cp_sparse(path, out):
    run("cp", "--sparse=always", path, out)


def by_private_mapping(path, out):
    with opened(path) as fd, mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as mapping:
        out.write_bytes(mapping)
        mapping[:5] = b"mine!"


@pytest.mark.parametrize(
    "copy", [by_o_direct, by_o_noatime, by_sendfile, by_cp_sparse, by_private_mapping]
)
def test_other_ways_to_read_give_the_same_bytes(site, kit, work, copy):
    at = site(kit)
    for _ in ("cold", "warm", "warm again"):
        copy(at.seen / "big", work / "copy")
        assert (work / "copy").read_bytes() == (kit / "big").read_bytes()


def test_copy_file_range_copies_within_the_mount(site, kit):
    at = site(kit)
    for name in ("cold", "warm"):
        with opened(at.seen / "big") as fd, open(at.seen / name, "wb") as copy:
            while os.copy_file_range(fd, copy.fileno(), MIB + 1):
                pass
        assert (kit / name).read_bytes() == (kit / "big").read_bytes()


def test_a_binary_runs_cold_and_warm(at):
    for _ in ("cold", "warm"):
        assert run(at.seen / "bash", "-c", "echo $((6 * 7))") == "42\n"
        at.warm("bash")


def test_a_reader_with_a_sigchld_handler_sees_no_eintr(site, kit):
    at = site(kit)
    at.nas.set_link(latency=0.1, bandwidth=0)
    # Python's own calls retry after EINTR, which would hide it.
    code = """if True:
        import ctypes, os, signal, subprocess, sys
        libc, caught = ctypes.CDLL(None, use_errno=True), []
        signal.signal(signal.SIGCHLD, lambda *_: caught.append(1))
        def disturbed(call, *args):
            child = subprocess.Popen(["sleep", "0.03"])
            result = call(*args)
            assert result >= 0, os.strerror(ctypes.get_errno())
            child.wait()
            return result
        path, buffer = os.fsencode(sys.argv[1]), ctypes.create_string_buffer(4096)
        disturbed(libc.access, path, os.R_OK)
        fd = disturbed(libc.open, path, os.O_RDONLY | os.O_DIRECT)
        os.lseek(fd, 3 << 20, os.SEEK_SET)
        count = disturbed(libc.read, fd, buffer, 4096)
        print(len(caught), buffer.raw[:count].hex())
    """
    assert python(code, at.seen / "big") == "3 " + (kit / "big").read_bytes()[3 * MIB :].hex()
