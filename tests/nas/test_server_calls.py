"""What the server is asked, against a job that reads it directly. Options are the defaults."""

import io
import os
import subprocess
import tarfile
import time

import h5py
import pytest
from exports import counted
from files import ARRAY, MIB, names, noise, read_afresh, same
from stage import CACHED

pytestmark = pytest.mark.on(mounters=CACHED)
DEFAULT_TTL = 5
CLIENTS_CACHE_SECONDS = 60


@pytest.fixture
def calls(site, record_property):
    """Call with a name and a function for the calls that it costs. The output shows them."""

    def count(name, function, *args):
        # A client with nothing to do still closes files late, and returns delegations.
        time.sleep(1.5)
        with counted(site.protocol) as traffic:
            function(*args)
            time.sleep(1.5)
        commands = f" of {traffic.smb_commands} commands" if traffic.smb_commands else ""
        record_property(name, f"{traffic.calls}{commands}")
        assert traffic.calls or not traffic.smb_commands, "the probe has missed them"
        return traffic.calls

    return count


def on_a_new_client(site, *options):
    """Of another machine: an NFSv4 server delegates a file to only one of a machine's mounts."""
    return site.stage.client(site.stack, *options, machine=2) / site.real.name


def written_to(site):
    """The folder on a new client, and on a new mount. Both have found their way to it."""
    folders = on_a_new_client(site), site.anew().seen
    for folder in folders:
        (folder / "first").write_bytes(b"")
        (folder / "first").unlink()
    return folders


def epoch(folder, contents):
    for name, data in contents.items():
        assert same((folder / name).read_bytes(), data)


def stamp_checks(site, contents):
    """NFSv4 sends no stamps with a read, nor with the close of a file that it has delegated."""
    return len(contents) * (site.protocol == "nfs4" and site.stage.mounter == "shared")


def test_small_files_cost_little_more_when_cold_and_a_tenth_when_warm(site, calls):
    contents = {f"clips{number % 2}/{number}": noise(number, 5000) for number in range(600)}
    site.put(contents)
    bare, cached = on_a_new_client(site), site.anew().seen
    direct = calls("bare cold", epoch, bare, contents)
    checks = stamp_checks(site, contents)
    assert (
        calls("cachefs cold", epoch, cached, contents) <= (1.1 if checks else 1.3) * direct + checks
    )
    time.sleep(DEFAULT_TTL)
    direct = calls("bare warm", epoch, bare, contents)
    # Where the server judges each open, a shared mount must ask it for each file once a TTL.
    asks_for_each = site.stage.mounter == "shared" and site.protocol != "nfs3"
    assert calls("cachefs warm", epoch, cached, contents) <= (
        1.1 * direct if asks_for_each else direct / 10
    )


def test_a_cold_stream_costs_a_tenth_more(site, calls):
    def stream(folder):
        with open(folder / "stream", "rb", buffering=0) as file:
            assert sum(map(len, iter(lambda: file.read(MIB), b""))) == 64 * MIB

    def requests(name, folder):
        with counted(site.protocol) as traffic:
            count = calls(name, stream, folder)
        assert traffic.read_bytes == 64 * MIB
        return count

    site.put({"stream": noise("stream", MIB) * 64})
    # All read 256 KiB a call, as this NFS server makes them. At SMB's default of 4 MiB a direct
    # reader makes 16 reads, and we ask for a chunk at a time.
    read_size = f"rsize={MIB // 4}"
    bare, cached = on_a_new_client(site, read_size), site.anew(options=[read_size]).seen
    assert requests("cachefs", cached) <= 1.1 * requests("bare", bare)


@pytest.mark.parametrize("count", [500, 5000])
def test_a_cold_listing_costs_at_most_1_3_times_as_much(site, calls, count):
    site.put({f"many/{number}": b"" for number in range(count)})
    bare, cached = on_a_new_client(site), site.anew().seen
    direct = calls("bare", names, bare / "many")
    assert calls("cachefs", names, cached / "many") <= min(1.3 * direct, 1.1 * direct + 5)


@pytest.mark.on(protocols=["nfs3"], mounters=["alice"])
def test_a_deep_listing_does_so_once_the_clients_cache_is_newer_than_the_mount(site, calls):
    """Until then the server vouches for each folder on the way."""
    for folder in "a", "a/b", "a/b/c":
        site.put({f"{folder}/file": b""})
    bare, cached = on_a_new_client(site), site.anew().seen
    time.sleep(CLIENTS_CACHE_SECONDS)
    direct = calls("bare", names, bare / "a/b/c")
    assert calls("cachefs", names, cached / "a/b/c") <= 1.3 * direct


def test_a_folder_for_each_file_costs_at_most_1_3_times_as_much(site, calls):
    contents = {"clips/index": b""} | {f"clips/{n}/clip": noise(n, 5000) for n in range(200)}
    site.put(contents)
    bare, cached = on_a_new_client(site), site.anew().seen
    checks = stamp_checks(site, contents)
    direct = calls("bare", epoch, bare, contents)
    assert calls("cachefs", epoch, cached, contents) <= 1.3 * direct + checks


def test_a_walk_costs_little_more_when_cold_and_after_the_ttl(site, calls):
    def walk(folder):
        assert sum(len(files) for _, _, files in os.walk(folder / "tree")) == len(contents)

    contents = {"tree/index": b""} | {f"tree/{number % 30}/{number}": b"" for number in range(300)}
    site.put(contents)
    bare, cached = on_a_new_client(site), site.anew().seen
    direct = calls("bare cold", walk, bare)
    assert calls("cachefs cold", walk, cached) <= 1.3 * direct
    time.sleep(DEFAULT_TTL)
    # A shared mount probes each folder for its user, and the first probe in a job asks the server.
    probes = 30 * (site.stage.mounter == "shared")
    direct = calls("bare warm", walk, bare)
    assert calls("cachefs warm", walk, cached) <= 1.3 * direct + probes


def test_a_warm_hdf5_open_costs_nothing(site, calls):
    def read(times):
        for _ in range(times):
            with h5py.File(cached / "table.h5") as table:
                assert table["rows"][-1] == ARRAY[-1]

    cached = site.anew("--ttl=inf").seen
    read_afresh(cached / "table.h5")
    read(1)
    # The count includes idle clients, which make a call now and then. Ours would be in each round.
    assert any(calls(f"round {number}", read, 20) == 0 for number in range(6))


def test_a_checkpoint_costs_at_most_1_3_times_as_much(site, calls):
    block = noise("checkpoint", MIB // 8)

    def save(path):
        with open(path, "wb", buffering=0) as file:
            for _ in range(64):
                file.write(block)
            os.fsync(file.fileno())

    bare, cached = written_to(site)
    direct, ours = calls("bare", save, bare / "bare.pt"), calls("cachefs", save, cached / "our.pt")
    assert same((site.real / "our.pt").read_bytes(), block * 64)
    assert ours <= 1.3 * direct


def test_an_untar_costs_at_most_1_3_times_as_much(site, calls):
    contents = {str(number): noise(number, 500 + 250 * number) for number in range(60)}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as packing:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            packing.addfile(member, io.BytesIO(data))

    def untar(folder):
        folder.mkdir()
        command = ["tar", "x", "--no-same-owner", "--no-same-permissions", "-C", folder]
        subprocess.run(command, input=archive.getvalue(), check=True)

    bare, cached = written_to(site)
    direct, ours = calls("bare", untar, bare / "bare"), calls("cachefs", untar, cached / "ours")
    assert {path.name: path.read_bytes() for path in (site.real / "ours").iterdir()} == contents
    assert ours <= 1.3 * direct
