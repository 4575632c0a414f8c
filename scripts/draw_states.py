"""Draws the table in cachefs/file/state.py into docs/architecture.md. Run it after a change."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cachefs.inodes.states import TRANSITIONS, Event, State

PAGE = Path(__file__).parents[1] / "docs/architecture.md"
_DRAWN = re.compile(r"(?<=<!-- drawn by scripts/draw_states.py -->\n).*(?=<!-- end -->)", re.DOTALL)


def diagram() -> str:
    """Steps that stay in their state are left out."""
    arrows = defaultdict(list)
    for state, steps in TRANSITIONS.items():
        for event, step in steps.items():
            if step.state is not state:
                arrows[f"{state.name} --> {step.state.name}"].append(event.name)
    lines = [f"    {arrow}: {', '.join(events)}" for arrow, events in arrows.items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    [*] --> STABLE", *lines, "```"])


def legend(title: str, members: Iterable[State | Event]) -> str:
    rows = [f"| `{member.name}` | {member.value} |" for member in members]
    return "\n".join([f"| {title} | meaning |", "|---|---|", *rows])


def redraw(page: str) -> str:
    drawing = "\n\n".join([legend("state", State), diagram(), legend("event", Event)])
    page, count = _DRAWN.subn(lambda _: f"\n{drawing}\n\n", page)
    if not count:
        raise ValueError("the page has no marks to draw between")
    return page


if __name__ == "__main__":
    PAGE.write_text(redraw(PAGE.read_text()))
