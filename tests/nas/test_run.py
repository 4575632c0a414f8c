"""A plain user's default `cachefs run`, whose job works on the real client."""

import os
import sys
import zlib

import pytest
from exports import counted, new_folder
from files import MIB, noise
from people import ALICE

from rig.mounts import drop_pages, wait_until
from rig.running import Running

pytestmark = pytest.mark.on(mounters=["alice"])
EPOCH = "import zlib; [zlib.crc32(open(name, 'rb').read()) for name in {}]"


def start_job(site):
    options = {"python": sys.executable, "env": dict(os.environ), "cwd": "/"}
    home = new_folder("/var/tmp", ALICE)
    job = site.stack.enter_context(Running(site.source, home, "--ttl=1", **options))
    python = job.interpreter()
    site.stack.callback(python.close)
    python(f"os.chdir({str(site.source)!r})")
    return job, python


@pytest.mark.basic
def test_the_main_job(site, record_property):
    contents = {f"clips/{number}": noise(number, 20_000) for number in range(40)}
    contents |= {"shard": noise("shard", 3 * MIB), "log": b"first\n"}
    site.put(contents | {"old/part": noise("part", MIB) * 24, "last.pt": noise("pt", MIB) * 24})
    job, python = start_job(site)

    def epoch(name):
        drop_pages(*(site.source / name for name in contents))
        with counted(site.protocol) as traffic:
            assert python(EPOCH.format(list(contents))) == list(map(zlib.crc32, contents.values()))
            job.ask("settle", seconds=60)
        record_property(name, f"{traffic.calls} calls, {traffic.read_bytes} bytes")
        return traffic.read_bytes

    assert epoch("cold") <= 1.1 * sum(map(len, contents.values()))
    wait_until(lambda: job.status()["cached_files"] == len(contents), "all files to be cached")
    before = job.status()["preload_opens"]
    assert epoch("warm") == 0
    assert job.status()["preload_opens"] == before + len(contents)

    assert python("log = open('log', 'rb', 0); log.read()") == b"first\n"
    with open(site.other / "log", "ab") as log:
        log.write(b"second\n")
    (site.other / "clips/0").write_bytes(b"changed")
    site.outlast_caches()
    assert python("log.read(), open('clips/0', 'rb').read()") == (b"second\n", b"changed")

    # The daemon still has these open on the server when the job removes them.
    peek = "with open({!r}, 'rb') as file: file.read(10)\n".format
    assert python(peek("old/part") + "import shutil; shutil.rmtree('old')") is None
    python("with open('new.pt', 'wb') as file: file.write(b'weights')")
    assert python(peek("last.pt") + "os.replace('new.pt', 'last.pt')") is None
    assert (site.real / "last.pt").read_bytes() == b"weights"


@pytest.mark.on(protocols=["nfs4"], mounters=["alice"])
def test_pages_that_a_delegation_has_kept_too_long_are_not_cached(site):
    """After a rewrite through another mount of this machine, the client itself gives old bytes."""
    site.put({"data": noise("old", 20_000)})
    (site.source / "data").read_bytes()
    with open(site.stage.client(site.stack) / site.real.name / "data", "r+b") as file:
        file.write(new := noise("new", 20_000))
    site.outlast_caches()
    job, python = start_job(site)

    def read_and_cache():
        python("len(open('data', 'rb').read())")
        job.ask("settle", seconds=60)
        return job.status()["cached_files"]

    wait_until(read_and_cache, "the file to be cached")
    assert python(EPOCH.format(["data"])) == [zlib.crc32(new)]
