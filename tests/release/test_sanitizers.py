"""The fast path under the address and thread sanitizers, in a real mount under mixed load."""

import concurrent.futures
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import cachefs
from release.releases import compile_module
from rig.mounts import CACHEFS, MIB, Mount, drop_pages, settle, wait_until
from rig.slow import SlowSource

RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}


def build(folder, sanitizer):
    package = folder / "cachefs"
    shutil.copytree(
        Path(cachefs.__file__).parent, package, ignore=shutil.ignore_patterns("_native*.so")
    )
    flags = "-g1", "-O1", "-Wall", "-Wextra", "-Werror", f"-fsanitize={sanitizer}"
    compile_module(package / "native", "_native", *flags)


def work_on(mounted, files, seed):
    rng = random.Random(seed)
    for _ in range(150):
        name, data = rng.choice(files)
        offset = rng.randrange(len(data))
        with open(mounted / name, rng.choice(["rb", "rb", "rb", "r+b"]), buffering=0) as file:
            assert os.pread(file.fileno(), 200_000, offset) == data[offset : offset + 200_000]
            assert os.fstat(file.fileno()).st_size == len(data)
            if file.writable():
                os.pwrite(file.fileno(), data[offset : offset + 9000], offset)
        drop_pages(mounted / name)


def stream_from(path, data):
    for _ in range(3):
        assert path.read_bytes() == data
        drop_pages(path)


def stream_to(path, seed):
    rng, written = random.Random(seed), b""
    with open(path, "ab", buffering=0) as file:
        for _ in range(100):
            file.write(data := rng.randbytes(rng.choice([100] * 20 + [MIB])))
            written += data
            if rng.random() < 0.1:
                assert path.stat().st_size == len(written)
    assert path.read_bytes() == written


def unpack_into(folder):
    folder.mkdir()
    for number in range(60):
        with open(folder / str(number), "wb", buffering=0) as file:
            file.write(bytes([number]) * 5000)
            os.utime(file.fileno(), (number, number))
    assert [(folder / str(number)).stat().st_mtime for number in range(60)] == list(range(60))


@pytest.mark.long
@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_the_c_code_is_clean_under_load(privileges, work, source, sanitizer):
    build(work / "build", sanitizer)
    rng = random.Random(1)
    sizes = [1000, 100_000, MIB, 3 * MIB] * 6
    sizes += [20 * MIB]  # it has no room, so its reads get windows and permits
    files = [(f"file{number}", rng.randbytes(size)) for number, size in enumerate(sizes)]
    for name, data in files:
        (source / name).write_bytes(data)
    settle(source)
    runtime = subprocess.check_output(["gcc", f"-print-file-name={RUNTIMES[sanitizer]}"], text=True)
    # Python never frees everything, and its own threads are not built for the sanitizer.
    options = f"log_path={work}/report:detect_leaks=0:ignore_noninstrumented_modules=1"
    variables = [
        f"LD_PRELOAD={runtime.strip()}",
        *(f"{s}SAN_OPTIONS={options}" for s in ("A", "T", "UB")),
    ]
    mounted = Mount(source, work / "mount", work / "cache")
    mounted.path.mkdir()
    flags = ["--cache-dir", mounted.cache, "--log-file", mounted.log, "--cache-size", "16M"]
    # The sanitizers cannot place their shadow memory under a widely randomised address space.
    command = ["setarch", "-R", "env", *variables, *CACHEFS, "mount", source, mounted.path, *flags]
    (work / "far").mkdir()
    far = SlowSource(work / "far", source / "far", latency=0.002)  # its writes go unwatched
    with far, subprocess.Popen([*command, "--foreground"], cwd=work / "build") as daemon:
        try:
            wait_until(lambda: os.path.ismount(mounted.path), "the mount", 60)
            wait_until(
                lambda: not mounted.run("status", mounted.path, check=False).returncode, "it"
            )
            assert str(work / "build") in Path(f"/proc/{mounted.adopt().pid}/maps").read_text()
            with concurrent.futures.ProcessPoolExecutor(4) as pool:
                jobs = [pool.submit(work_on, mounted, files, seed) for seed in range(4)]
                jobs += [pool.submit(stream_to, mounted / f"far/{n}", n) for n in range(2)]
                jobs += [pool.submit(stream_from, mounted / files[-1][0], files[-1][1])]
                jobs += [pool.submit(unpack_into, mounted / "tree")]
                while concurrent.futures.wait(jobs, timeout=0.3).not_done:
                    mounted.run("flush", mounted.path)
                    if mounted.status()["restarts"] < 2:
                        mounted.restart()
                for job in jobs:
                    job.result()
            name, data = files[0]
            for _ in range(2000):  # a lone reader, whose CPU a thread follows
                assert (mounted / name).read_bytes() == data
            status = mounted.status()
            mounted.stop()
            assert daemon.wait(30) == 0
        finally:
            daemon.kill()
            mounted.destroy()
    assert status["hits"] > 0
    assert [report.read_text() for report in work.glob("report*")] == []
    assert mounted.warnings() == []
