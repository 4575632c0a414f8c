"""The benchmark's command line."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bench import (
    ahead,
    checkpoint,
    cold,
    disks,
    dlio,
    epochs,
    first,
    handles,
    hits,
    images,
    imports,
    loader,
    ls,
    memory,
    patterns,
    peers,
    prefetch,
    restarts,
    run_cold,
    run_imports,
    run_loader,
    run_warm,
    scale,
    small,
    streams,
    tables,
    warm,
    writes,
)
from bench.results import Group
from bench.stage import BANDWIDTH, LATENCY, MB, Stage, finish_writeback
from rig.mounts import SETTLE_SECONDS, private_namespace
from rig.plain_user import AS_NOBODY, fuse_device, open_install

GROUPS = {
    module.__name__.removeprefix("bench."): module
    for module in (
        run_warm,
        run_loader,
        run_cold,
        run_imports,
        hits,
        cold,
        streams,
        patterns,
        warm,
        checkpoint,
        writes,
        loader,
        images,
        small,
        first,
        epochs,
        handles,
        imports,
        memory,
        prefetch,
        ahead,
        peers,
        scale,
        restarts,
        disks,
        ls,
        dlio,
    )
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _setting(folder: Path, quick: bool) -> str:
    def output(*command: object) -> str:
        return subprocess.check_output(list(map(str, command)), text=True).splitlines()[0]

    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in cpuinfo if line.startswith("model name")]
    rclone = output("rclone", "version") if shutil.which("rclone") else "no rclone on PATH"
    return (
        f"{os.cpu_count()} cores ({models[0] if models else platform.machine()}), "
        f"{psutil.virtual_memory().total >> 30} GiB of RAM, Linux {platform.release()}, "
        f"{output('findmnt', '-no', 'FSTYPE', '-T', folder)}, "
        f"Python {platform.python_version()}, {rclone}. "
        f"The link has {BANDWIDTH // MB} MB/s and {LATENCY * 1000:g} ms."
        + (" A quick run: its sizes are too small to judge the floors." if quick else "")
    )


@contextlib.contextmanager
def _plain_user(folder: Path) -> Iterator[dict[str, object]]:
    os.umask(0o022)
    folder.chmod(0o755)
    for name in "device", "install":
        (folder / name).mkdir()
    with fuse_device(folder / "device"), open_install(folder / "install") as options:
        yield options | AS_NOBODY


def _run(names: list[str], folder: Path, quick: bool, console: Console) -> Iterator[Group]:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    # No refreshing thread: it would take turns with the timed code.
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True)
    with progress, _plain_user(folder) as user:
        task = progress.add_task("", total=len(names))

        def say(step: str) -> None:
            progress.update(task, description=step, refresh=True)

        stages = {
            name: Stage(folder / name, quick, lambda step, name=name: say(f"{name}: {step}"), user)
            for name in names
        }
        for name, stage in stages.items():
            stage.say("writing data")
            GROUPS[name].prepare(stage)
        finish_writeback(folder)
        time.sleep(SETTLE_SECONDS)

        for name, stage in stages.items():
            start = time.monotonic()
            group = Group(name, GROUPS[name].__doc__ or name)
            with stage.nas, contextlib.closing(GROUPS[name].measure(stage)) as results:
                for result in results:
                    group.add(result)
            stage.say("cleaning up")
            shutil.rmtree(stage.folder)
            finish_writeback(folder)
            group.seconds = time.monotonic() - start
            progress.advance(task)
            yield group


def _as_json(setting: str, groups: list[Group]) -> str:
    def plain(group: Group) -> dict[str, object]:
        figures = [dataclasses.asdict(f) | {"result": f.verdict or None} for f in group.figures]
        return dataclasses.asdict(group) | {"figures": figures}

    return json.dumps({"setting": setting, "groups": list(map(plain, groups))}, indent=1) + "\n"


@app.command(epilog="Example: sudo scripts/benchmark warm cold --chart warm.png")
def main(
    groups: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(GROUPS)}. Default: all but dlio.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="A group to leave out.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes and one run.")] = False,
    folder: Annotated[
        Path, typer.Option("--dir", exists=True, file_okay=False, help="On the disk to measure.")
    ] = Path("/var/tmp"),
    chart: Annotated[Path, typer.Option(help="Where to draw.")] = Path("build/benchmark.png"),
    json_file: Annotated[Path | None, typer.Option("--json", help="Save every run here.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Save the tables here.")] = None,
) -> None:
    """Measure cachefs against its floors. Fails on a wrong byte, and reports a missed floor."""
    if unknown := {*(groups or ()), *(skip or ())} - GROUPS.keys():
        raise typer.BadParameter(f"no group {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    groups = groups or [name for name in GROUPS if name != "dlio"]
    names = [name for name in GROUPS if name in groups and name not in (skip or ())]
    if "dlio" in names and not importlib.util.find_spec("dlio_benchmark"):
        raise typer.BadParameter("run the group dlio by scripts/dlio, which installs it")
    for name in {"loader", "images", "imports", "run_loader", "run_imports"}.intersection(names):
        if not importlib.util.find_spec("torch"):
            raise typer.BadParameter(f"the group {name} needs torch: install it, or --skip {name}")
    if os.geteuid():
        raise typer.BadParameter("run this as root: passthrough and --shared need it")
    for path in filter(None, [chart, json_file, markdown]):
        path.parent.mkdir(parents=True, exist_ok=True)

    private_namespace()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    console = Console(width=None if sys.stdout.isatty() else 120)
    setting = _setting(folder, quick)
    console.print(setting + "\n", highlight=False)

    done: list[Group] = []
    with tempfile.TemporaryDirectory(prefix="cachefs-bench-", dir=folder.resolve()) as scratch:
        for group in _run(names, Path(scratch), quick, console):
            done.append(group)
            tables.show(console, group)
            # After each group, so that a run that is cut short keeps what it measured.
            if json_file:
                json_file.write_text(_as_json(setting, done))
            if markdown:
                markdown.write_text(tables.markdown(setting, done))

    # Imported late, to keep the processes that the groups fork small.
    from bench.chart import draw

    draw(done, chart)
    verdicts = [figure.verdict for group in done for figure in group.figures]
    console.print(f"Floors: {verdicts.count('met')} met, {verdicts.count('missed')} missed.")
    console.print(f"Chart: {chart}")
