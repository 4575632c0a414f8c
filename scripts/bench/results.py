"""What a group reports: contenders side by side, and single figures with their floors."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Race:
    """One piece of work, with each contender's rate in each run."""

    work: str
    unit: str
    runs: dict[str, list[float]]
    sampled: list[str] = field(default_factory=list)

    def median(self, contender: str) -> float:
        return statistics.median(self.runs[contender])

    def speed(self, ours: str, theirs: str, at_least: float | None = None) -> "Figure":
        ratio = self.median(ours) / self.median(theirs)
        return Figure(f"{self.work}: {ours} against {theirs}", ratio, "x speed", at_least=at_least)

    def time(self, ours: str, theirs: str, at_most: float | None = None) -> "Figure":
        ratio = self.median(theirs) / self.median(ours)
        return Figure(f"{self.work}: {ours} against {theirs}", ratio, "x time", at_most=at_most)


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def margin(self) -> float | None:
        """How many times better than its floor the figure is."""
        if self.at_least is not None:
            return self.value / self.at_least
        if self.at_most is not None:
            return self.at_most / self.value if self.value > 0 else float("inf")
        return None

    @property
    def verdict(self) -> str:
        return "" if self.margin is None else "met" if self.margin >= 1 else "missed"


@dataclass
class Group:
    name: str
    title: str
    races: list[Race] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0

    def add(self, result: Race | Figure | str) -> None:
        if isinstance(result, Race):
            self.races.append(result)
        elif isinstance(result, Figure):
            self.figures.append(result)
        else:
            self.notes.append(result)


Result = Race | Figure | str
