"""Draws the table in cachefs/inodes/states.py into docs/architecture.md. Run it after a change."""

import re
from collections import defaultdict
from pathlib import Path

from cachefs.inodes.states import TRANSITIONS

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


def redraw(page: str) -> str:
    page, count = _DRAWN.subn(lambda _: f"{diagram()}\n", page)
    if not count:
        raise ValueError("the page has no marks to draw between")
    return page


if __name__ == "__main__":
    PAGE.write_text(redraw(PAGE.read_text()))
