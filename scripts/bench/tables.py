"""The results as tables, for a terminal and for Markdown."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from bench.results import Figure, Group, Race

Rows = list[list[str]]
_STYLES = {"met": "green", "missed": "bold red"}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _median(race: Race, contender: str) -> str:
    if contender not in race.runs:
        return ""
    return number(race.median(contender)) + ("†" if contender in race.sampled else "")


def _floor(figure: Figure) -> str:
    if figure.at_least is not None:
        return f"≥ {figure.at_least:g}"
    return "" if figure.at_most is None else f"≤ {figure.at_most:g}"


def _tables(group: Group) -> Iterator[Rows]:
    if group.races:
        names = list(dict.fromkeys(name for race in group.races for name in race.runs))
        rows = [[r.work, r.unit, *(_median(r, name) for name in names)] for r in group.races]
        yield [["work", "unit", *names], *rows]
    rows = [[f.name, f.unit, number(f.value), _floor(f), f.verdict] for f in group.figures]
    yield [["figure", "unit", "value", "floor", "result"], *rows]


def _notes(group: Group) -> str:
    sampled = ["† The rate of a sample."] if any(race.sampled for race in group.races) else []
    return " ".join(group.notes + sampled)


def show(console: Console, group: Group) -> None:
    console.rule(f"{group.name}: {group.title} ({group.seconds:.0f} s)", align="left")
    for header, *rows in _tables(group):
        table = Table(*header, box=box.SIMPLE_HEAD)
        for column in table.columns[2:]:
            column.justify = "right"
        for row in rows:
            table.add_row(*row, style=_STYLES.get(row[-1]))
        console.print(table)
    console.print(_notes(group) + "\n", highlight=False)


def markdown(setting: str, groups: list[Group]) -> str:
    blocks = [setting]
    for group in groups:
        blocks.append(f"### {group.title}")
        for header, *rows in _tables(group):
            rule = ["---", "---"] + ["--:"] * (len(header) - 2)
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))
        blocks.append(_notes(group))
    return "\n\n".join(filter(None, blocks)) + "\n"
