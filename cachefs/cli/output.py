"""What commands print. rich is imported on first use: JSON output should start quickly."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from cachefs.control.protocol import Message

if TYPE_CHECKING:
    from rich.table import Table


class _Unchecked(click.Path):
    def convert(self, value: Any, param: object, ctx: object) -> Any:
        return value


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
# For completion only: a check that the path exists would hang on a mount that is stuck.
PATH = _Unchecked()


def printable(text: object) -> str:
    """File names can hold control characters, which a terminal would obey."""
    if str(text).isprintable():
        return str(text)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(text: str) -> None:
    print(printable(text))


def complain(text: str) -> None:
    print("cachefs:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A heading that starts with ">" is for a column of figures."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for heading in headings:
        figures = heading.startswith(">")
        justify = "right" if figures else "left"
        made.add_column(heading.lstrip(">"), justify=justify, overflow="fold", no_wrap=figures)  # type: ignore[arg-type]
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))
    return made


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    # In a pipe, a folded path would be lost to grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table(headings, rows))


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[Message], None] | None]:
    """Yields a function for the daemon's progress messages, if there is a terminal to show them."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=None)

        def update(state: Message) -> None:
            if state.get("planning"):
                bar.update(task, description=f"Found {count(state['files'], 'file')}")
            else:
                bar.update(task, description=title, completed=state["done"], total=state["total"])

        yield update
