"""Evictions, flushes, writes, changes elsewhere and daemon kills, all at once: no wrong byte."""

import collections
import itertools
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import model_job
import pytest
from model_job import FILES, is_the_jobs, words, words_of

from release.releases import compile_module
from rig.mounts import wait_until

STEPS = int(os.environ.get("CACHEFS_MODEL_STEPS", 40))
LOANS, KILLS = 100, 2


@pytest.fixture
def sanitized(nobody, work):
    """The options of a job whose library and table check for undefined behaviour, and abort."""
    package = work / "build/cachefs"
    ours = shutil.ignore_patterns("_table*.so", "_preload*.so")
    shutil.copytree(Path(nobody["cwd"], "lib/cachefs"), package, ignore=ours)
    flags = "-O0", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"
    for module in "_table", "_preload":
        checks = "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
        compile_module(package / "native", module, *flags, *checks, "-fstack-protector-all")
    path = f"{work}/build:{nobody['env']['PYTHONPATH']}"
    return nobody | {"env": nobody["env"] | {"PYTHONPATH": path}}


@pytest.mark.long
def test_no_reader_gets_a_wrong_byte(start, work, sanitized):
    flags = "--cache-size", "8M", "--ttl", "0.5"
    at = start(*flags, user=sanitized, expect="took over.*(SIGKILL|signal 9|Killed)|passed-through")
    assert at.job.env["LD_PRELOAD"].startswith(str(work))
    at.put({str(number): words(number, 0, 0, words_of(number)) for number in range(FILES)})
    shutil.copy(model_job.__file__, work)
    (board_path := work / "board").write_bytes(bytes(8 * FILES))
    board_path.chmod(0o666)
    os.mkfifo(work / "stop", 0o666)
    (work / "stop").chmod(0o666)
    board, chance = model_job.open_board(board_path), random.Random(20)
    calls = [f"read({seed}, {str(board_path)!r}, behind, stop)" for seed in (1, 2)]
    calls.append(f"write(3, {str(board_path)!r}, stop)")
    processes = [at.process() for _ in calls]
    for process in processes:
        process(f"sys.path.append({str(work)!r}); import model_job")
        process(f"stop = os.open({str(work / 'stop')!r}, os.O_RDWR)")

    with ThreadPoolExecutor(len(calls)) as pool, open(work / "stop", "r+b", 0) as stop:
        running = [
            pool.submit(p, f"model_job.{call}") for p, call in zip(processes, calls, strict=True)
        ]
        try:
            for step in itertools.count(1):
                time.sleep(0.25)
                elsewhere = [number for number in range(FILES) if not is_the_jobs(number)]
                model_job.change(at.real, chance.choice(elsewhere), board, chance)
                if step % 3 == 0:
                    at.job.ask("flush", at.seen / str(chance.randrange(FILES)))
                status = at.job.status()
                if step % 16 == 0:
                    os.kill(old := status["pid"], signal.SIGKILL)
                    wait_until(lambda old=old: at.job.status()["pid"] != old, "the next daemon")
                is_enough = status["evictions"] and status["restarts"] >= KILLS
                is_enough = is_enough and status["preload_opens"] > LOANS and step >= STEPS
                if is_enough or any(each.done() for each in running):
                    break
        finally:
            stop.write(b"x")
        *readers, writes = (each.result() for each in running)
    seen = sum(map(collections.Counter, readers), collections.Counter())
    assert writes and seen["cache"] > LOANS // 2 and seen["source"]
    for number in range(FILES):
        model_job.judge(number, (at.real / str(number)).read_bytes(), int(board[number]), True)
