"""The layout of the graph's drawing, and how often the run took each node, gate and edge."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from handrail.models import Kind, read_event
from handrail.rules.routes import GATES, lane_of
from handrail.state import StateView
from handrail.views.timeline import job_records

Route = tuple[str, str]

_OUTCOME_ROWS = {"extend": 1, "park": 2, "send_back": 3}
"""The row of each node that comes after a gate."""
LANE_TARGETS = {
    "worker": ("orchestrator", *_OUTCOME_ROWS),
    "coordinator": ("orchestrator", *_OUTCOME_ROWS),
    "reviewer": ("send_back", "orchestrator"),
    "lander": ("send_back", "orchestrator"),
    "auditor": ("send_back", "orchestrator"),
    "recipient": ("orchestrator",),
}
"""The nodes that can follow each node that handles a finished job."""
_BYPASS_ROWS = {"worker": 0, "coordinator": 0, "reviewer": 4, "lander": 4}
"""The row in which admitted work passes the nodes after the gates. Others are drawn below."""

_ROW, _TOP, _WIDTH = 36, 30, 96
# The columns, from left to right.
_ORCHESTRATOR, _CAPS, _COLLECT, _LANE = 2, 128, 166, 292
_LANES, _GATE, _AFTER, _BACK = 350, 484, 610, 742


@dataclass(frozen=True)
class Shape:
    name: str
    x: float
    y: float
    times: int


@dataclass(frozen=True)
class Line:
    path: str
    times: int
    tip: str = ""
    """The SVG path of the arrowhead."""
    is_refusal: bool = False


class Diagram:
    """The shapes and lines of the drawing.

    `lanes` has the keys of `LANE_TARGETS` that the team can reach. `taken` counts the edges that a
    run took, and the rest are dimmed. Without it, nothing is dimmed.
    """

    def __init__(self, lanes: Collection[str], taken: Counter[Route] | None = None) -> None:
        self.has_path, self._taken = taken is not None, taken or Counter()
        self._visits: Counter[str] = Counter()
        self._departures: Counter[str] = Counter()
        for (source, target), times in self._taken.items():
            self._visits[target] += times
            self._departures[source] += times
        self._visits["intake"] = self._departures["intake"]
        shown = [lane for lane in LANE_TARGETS if lane in lanes or self._visits[lane]]
        beside = [lane for lane in shown if lane in _BYPASS_ROWS]
        rows = {lane: 4 * place / max(len(beside) - 1, 1) for place, lane in enumerate(beside)}
        rows |= {lane: 5 + place for place, lane in enumerate(shown[len(beside) :])}
        self._lanes = {lane: _y(row) for lane, row in rows.items()}
        self.width, self._floor = _BACK + 4, _y(max(4, *rows.values()) + 0.8)
        self.height = self._floor + 4

    def nodes(self) -> Iterator[Shape]:
        places = {
            "intake": (_ORCHESTRATOR, _y(0)),
            "orchestrator": (_ORCHESTRATOR, _y(1)),
            "collect": (_COLLECT, _y(1)),
            "finish": (_COLLECT, _y(2.5)),
            "human": (_COLLECT, _y(4)),
            **{lane: (_LANES, y) for lane, y in self._lanes.items()},
            **{name: (_AFTER, _y(row)) for name, row in _OUTCOME_ROWS.items()},
        }
        return (Shape(name, x, y, self._visits[name]) for name, (x, y) in places.items())

    def gates(self) -> Iterator[Shape]:
        yield Shape("caps", _CAPS, _y(1), self._departures["orchestrator"])
        yield Shape("lane", _LANE, _y(1), self._departures["collect"])
        for lane, y in self._lanes.items():
            if lane in GATES:
                yield Shape(f"{GATES[lane]} gate", _GATE, y, self._departures[lane])

    def lines(self) -> Iterator[Line]:
        taken, top, middle = self._taken, _y(1), _COLLECT + _WIDTH / 2
        into = f"M{middle} {top - 12}l-3-6h6z"
        yield Line(f"M{_WIDTH + 2} {_y(0)}H{middle}V{top - 14}", taken["intake", "collect"], into)
        yield Line(f"M{_WIDTH + 2} {top}H{_CAPS}", self._departures["orchestrator"])
        yield _curve(_CAPS, top, _COLLECT, top, taken["orchestrator", "collect"])
        yield _curve(_CAPS, top, _COLLECT, _y(2.5), taken["orchestrator", "finish"])
        down = f"M{middle} {_y(4) - 12}l-3-6h6z"
        yield Line(f"M{middle} {_y(2.5) + 12}V{_y(4) - 14}", taken["finish", "human"], down)
        yield self._back(f"M{middle} {_y(4) + 12}", "human")
        yield Line(f"M{_COLLECT + _WIDTH} {top}H{_LANE}", self._departures["collect"])
        yield self._back(f"M{_LANE} {top}", "collect")
        for lane, y in self._lanes.items():
            yield _curve(_LANE, top, _LANES, y, taken["collect", lane])
            yield Line(f"M{_LANES + _WIDTH} {y}H{_GATE}", self._departures[lane])
            for target in LANE_TARGETS[lane]:
                if target == "orchestrator":
                    bypass = _y(_BYPASS_ROWS[lane]) if lane in _BYPASS_ROWS else y
                    yield self._back(f"{_curve(_GATE, y, _AFTER, bypass, 0).path}H{_BACK}", lane)
                else:
                    line = _curve(_GATE, y, _AFTER, _y(_OUTCOME_ROWS[target]), taken[lane, target])
                    yield replace(line, is_refusal=target == "send_back")
        for name, row in _OUTCOME_ROWS.items():
            yield self._back(f"M{_AFTER + _WIDTH} {_y(row)}H{_BACK}", name)

    def _back(self, start: str, source: str) -> Line:
        """Continue the path `start` along the bottom, and back up to the orchestrator."""
        x, y = _ORCHESTRATOR + _WIDTH / 2, _y(1) + 12
        path = f"{start}V{self._floor}H{x}V{y + 2}"
        return Line(path, self._taken[source, "orchestrator"], f"M{x} {y}l-3 6h6z")


def routes_of(nodes: Sequence[str]) -> Counter[Route]:
    """Count the edges that one step took."""
    return Counter(pairwise(["orchestrator" if nodes[0] == "collect" else "", *nodes]))


def routes_in(view: StateView) -> Counter[Route]:
    """Count the edges that the whole run has taken."""
    taken: Counter[Route] = Counter()
    for event in view.state["arrivals"]:
        source = "intake" if event["kind"] == "opened" else "orchestrator"
        taken.update([(source, "collect"), ("collect", lane_of(read_event(event)))])
    for job in job_records(view):
        if job.outcome:
            taken[job.lane, job.outcome] += 1
        if job.outcome in _OUTCOME_ROWS:
            taken[job.outcome, "orchestrator"] += 1
    for entry in view.state["ledger"]:
        taken["orchestrator", "finish"] += entry["kind"] in (Kind.DONE, Kind.STOPPED, Kind.WAITING)
        taken["finish", "human"] += entry["kind"] == Kind.WAITING
    return +taken  # without the zero counts


def _y(row: float) -> float:
    return round(_TOP + row * _ROW, 1)


def _curve(x: float, y: float, to_x: float, to_y: float, times: int) -> Line:
    half = (x + to_x - 6) / 2
    path = f"M{x} {y}C{half} {y} {half} {to_y} {to_x - 6} {to_y}"
    return Line(path, times, f"M{to_x} {to_y}l-6-3v6z")
