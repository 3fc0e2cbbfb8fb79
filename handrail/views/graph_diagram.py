"""The drawing of a user's graph, with the path that a run took. A subgraph is inside its node."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len

from handrail.errors import plural, printable
from handrail.models.graphs import GraphOutline
from handrail.state.graph_log import START
from handrail.views.graph_run import END, GraphRun, full_name
from handrail.views.layout import Arrow, Edge, Layout, Point

_MAX_NODES, _MAX_EDGES, _MAX_DEPTH, _MAX_LABEL = 100, 200, 3, 32
_PAGE_WIDTH, _INNER_WIDTH = 900, 360
_CHARACTER_WIDTH, _HEIGHT, _PADDING, _DOT = 7.25, 26, 10, 10


class Line(NamedTuple):
    source: str
    target: str
    arrow: Arrow
    times: int
    is_conditional: bool


@dataclass(frozen=True)
class Box:
    """A node. The start and the end of a subgraph have no label, and are drawn as dots."""

    name: str
    label: str
    times: int
    inner: "Drawing | None" = None
    is_terminal: bool = False

    @property
    def count(self) -> str:
        is_counted = self.times > 1 and not self.is_terminal
        return f" \N{MULTIPLICATION SIGN}{self.times:,}" if is_counted else ""

    @property
    def size(self) -> Point:
        if not self.label:
            return _DOT, _DOT
        width = round(_CHARACTER_WIDTH * cell_len(self.label + self.count)) + 2 * _PADDING
        if self.inner is None:
            return width, _HEIGHT
        layout = self.inner.layout
        return max(width, layout.width + 2 * _PADDING), _HEIGHT + layout.height + _PADDING


class Drawing(NamedTuple):
    """One graph or subgraph. `boxes` and the layout go by the names without the path."""

    layout: Layout
    boxes: dict[str, Box]
    lines: list[Line]


class GraphDiagram:
    """The drawing of a graph.

    Args:
        outline: The nodes and the edges that the graph declares.
        run: Adds the edges that were taken, the subgraphs that ran, and the counts.
        marked: The full names of the nodes that stand out.
    """

    def __init__(
        self, outline: GraphOutline, run: GraphRun | None = None, marked: Collection[str] = ()
    ) -> None:
        self.marked, self.has_path = set(marked), run is not None
        self.next_nodes = set(run.next_nodes if run else ())
        self._outline = outline
        self._taken, self._counts = (run.taken, run.counts) if run else ({}, Counter[str]())
        self._room = Counter(node=_MAX_NODES, edge=_MAX_EDGES)
        self._left_out = Counter[str]()
        self.drawing = self._draw("", 0)

    @property
    def notes(self) -> list[str]:
        """Sentences about what the drawing lacks."""
        if lacking := [plural(count, what) for what, count in self._left_out.items() if count]:
            return [f"The graph is large, so the drawing leaves out {' and '.join(lacking)}."]
        if set(self._outline.nodes) - {line.target for line in self.drawing.lines}:
            return ["An edge that the graph does not declare is drawn once a run has taken it."]
        return []

    def _draw(self, path: str, depth: int) -> Drawing:
        outline, taken = self._outline, self._taken.get(path, Counter())
        fixed, branches = ([], []) if path else (outline.edges, outline.branches)
        edges = list(dict.fromkeys([*fixed, *taken, *branches]))
        ends = (name for edge in edges for name in edge)
        names = list(dict.fromkeys([START, *([] if path else outline.nodes), *ends]))
        names, edges = self._fitting(path, names, edges, taken)
        # In the order of the graph's code, so that the drawing stays still from step to step.
        order = {name: place for place, name in enumerate(names)}
        edges.sort(key=lambda edge: (order[edge[0]], order[edge[1]]))
        boxes = {name: self._box(path, name, depth) for name in names}
        sizes = {name: box.size for name, box in boxes.items()}
        layout = _best_layout(sizes, edges, _INNER_WIDTH if path else _PAGE_WIDTH)
        lines = [
            Line(
                source=full_name(path, edge[0]),
                target=full_name(path, edge[1]),
                arrow=layout.arrows[edge],
                times=taken[edge],
                is_conditional=not path and edge not in fixed,
            )
            for edge in edges
        ]
        return Drawing(layout, boxes, sorted(lines, key=lambda line: line.times))

    def _box(self, path: str, name: str, depth: int) -> Box:
        whole = full_name(path, name)
        if name in (START, END):
            times = sum(n for edge, n in self._taken.get(path, Counter()).items() if name in edge)
            return Box(whole, "" if path else name.strip("_"), times, is_terminal=True)
        label = printable(name) or " "
        label = label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 3]}..."
        inner = None
        if whole and whole in self._taken:
            if depth < _MAX_DEPTH and self._room["node"] > 1 and self._room["edge"] > 0:
                inner = self._draw(whole, depth + 1)
            else:
                self._left_out["subgraph"] += 1
        return Box(whole, label, self._counts[whole], inner)

    def _fitting(
        self, path: str, names: list[str], edges: list[Edge], taken: Counter[Edge]
    ) -> tuple[list[str], list[Edge]]:
        """Keep what there is room for: the nodes near where the run is, and the edges it took."""
        here = [name for name in names if full_name(path, name) in self.marked | self.next_nodes]
        nearest = dict.fromkeys([START, *_by_distance(here or [START], edges), *names])
        kept = set(list(nearest)[: self._room["node"]])
        joining = [edge for edge in edges if kept.issuperset(edge)]
        drawn = sorted(joining, key=lambda edge: not taken[edge])[: self._room["edge"]]
        self._room.subtract({"node": len(kept), "edge": len(drawn)})
        self._left_out.update(node=len(set(names) - kept - {END}), edge=len(edges) - len(drawn))
        return [name for name in names if name in kept], drawn


def _by_distance(first: list[str], edges: list[Edge]) -> list[str]:
    """Return these nodes, and then all that edges join to them, the nearest first."""
    neighbours, found, seen = defaultdict[str, list[str]](list), list(first), set(first)
    for source, target in edges:
        neighbours[source].append(target)
        neighbours[target].append(source)
    for name in found:
        found += (new := [each for each in dict.fromkeys(neighbours[name]) if each not in seen])
        seen.update(new)
    return found


def _best_layout(sizes: dict[str, Point], edges: list[Edge], width: float) -> Layout:
    """Go from left to right if that fits the width, and else in the direction that is narrower."""
    across = Layout(sizes, edges, END, is_horizontal=True)
    if across.width <= width:
        return across
    return min(across, Layout(sizes, edges, END, is_horizontal=False), key=lambda each: each.width)
