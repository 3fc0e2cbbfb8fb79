"""Who was busy when, on the run's own clock."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from handrail.state import GOAL, Receipt, Stage, StateView
from handrail.views.laps import laps
from handrail.views.text import duration

_STAGES = {"lander": Stage.LAND, "auditor": Stage.AUDIT}
_CHECK = "check"
_NICE_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200)


@dataclass(frozen=True)
class Bar:
    task_id: str
    role: str
    stage: str
    began: float
    ended: float
    ending: str
    """`refused`, `running` or empty."""


class Timeline:
    def __init__(self, view: StateView) -> None:
        self.seconds = max(view.spend.seconds, 0.001)
        lanes: list[list[Bar]] = []
        checks: list[list[Bar]] = []
        others: dict[str, list[Bar]] = {}
        for bar in sorted(_bars(view), key=lambda bar: (bar.began, bar.ended)):
            if bar.stage in _STAGES.values():
                others.setdefault("landings", []).append(bar)
            elif bar.task_id == GOAL and bar.stage == Stage.WORK:
                others.setdefault("the whole", []).append(bar)
            else:
                _place(bar, checks if bar.stage == _CHECK else lanes)
        self.rows = {
            f"{name} {place}": row
            for name, rows in (("lane", lanes), (_CHECK, checks))
            for place, row in enumerate(rows, 1)
        } | others
        bars = (bar for row in self.rows.values() for bar in row)
        self.kinds = {"refused" if bar.ending == "refused" else bar.stage for bar in bars}

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 3)

    def ticks(self) -> list[tuple[float, str]]:
        least = self.seconds / 7
        scale = 10 ** math.floor(math.log10(least))
        nice = (scale, 2 * scale, 5 * scale, 10 * scale) if least < 1 else _NICE_SECONDS
        gap = next((each for each in nice if each >= least), least)
        marks = (gap * number for number in range(math.ceil(0.93 * self.seconds / gap)))
        return [(self.percent(mark), duration(mark)) for mark in marks]


def _place(bar: Bar, rows: list[list[Bar]]) -> None:
    """A turn has no lane of its own: it is drawn in the first that is free."""
    for row in rows:
        if row[-1].ended <= bar.began and row[-1].ending != "running":
            row.append(bar)
            return
    rows.append([bar])


def _bars(view: StateView) -> Iterator[Bar]:
    """A turn that left its lane for a slow check is two."""
    slow = (each for each in view.state["arrivals"] if each["kind"] == "checking")
    left_at = {each["lease_id"]: each.get("seconds", 0) for each in slow}
    for lease_id, bar in _of_leases(view):
        if bar.began < (left := left_at.get(lease_id, 0)) <= bar.ended:
            yield replace(bar, ended=left, ending="")
            yield replace(bar, stage=_CHECK, began=left)
        else:
            yield bar


def _of_leases(view: StateView) -> Iterator[tuple[str, Bar]]:
    for lap in laps(view):
        if not lap.is_inherited:
            arrival, ending = lap.arrival, "" if lap.refusal is None else "refused"
            stage = arrival.stage if isinstance(arrival, Receipt) else _STAGES[lap.lane]
            role = getattr(arrival, "role", "")
            bar = Bar(lap.task_id, role, stage, arrival.began, arrival.seconds, ending)
            yield arrival.lease_id, bar
    for lease in view.leases.values():
        if (began := view.granted_at(lease)) < view.spend.seconds:
            bar = Bar(lease.task_id, lease.role, lease.stage, began, view.spend.seconds, "running")
            yield lease.id, bar
