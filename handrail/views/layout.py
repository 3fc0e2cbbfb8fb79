"""Lay out any directed graph in layers, by Sugiyama's method.

Edges that close a cycle are turned round, and each node gets a layer. An edge that passes through a
layer takes a slot in it, so it never crosses a node. The slots are then ordered and placed.

The code speaks of `along`, the direction in which the layers follow each other, and `across`.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

Edge = tuple[str, str]
Point = tuple[float, float]

_NODE_GAP, _EDGE_GAP, _MIN_LAYER_GAP, _MAX_LAYER_GAP = 16, 10, 28, 80
_LOOP, _TIP, _SWEEPS = 20, 6, 4


class Arrow(NamedTuple):
    """The SVG paths of an edge and of its arrowhead."""

    path: str
    tip: str


@dataclass(eq=False)
class _Slot:
    """The place of a node in its layer, or of an edge that passes through the layer."""

    layer: int
    along: float = 0
    across: float = 0
    has_loop: bool = False
    middle: float = 0
    before: list["_Slot"] = field(default_factory=list)
    after: list["_Slot"] = field(default_factory=list)


class Layout:
    """Where the nodes and the edges of one graph go.

    Args:
        sizes: The width and the height of each node. The first node is the graph's entry.
        edges: Pairs of nodes. There may be cycles, and edges from a node to itself.
        last: A node with no edge out of it, which gets the last layer if the graph has it.
        is_horizontal: Whether the layers go from left to right, and not from top to bottom.
    """

    def __init__(
        self, sizes: Mapping[str, Point], edges: Collection[Edge], last: str, *, is_horizontal: bool
    ) -> None:
        self._is_horizontal = is_horizontal
        between = [(source, target) for source, target in edges if source != target]
        nodes = {
            name: _Slot(layer, *self._turned(sizes[name]), has_loop=(name, name) in edges)
            for name, layer in _layer_numbers(list(sizes), between, last).items()
        }
        chains = {edge: _chain(nodes[edge[0]], nodes[edge[1]]) for edge in between}
        slots = [*nodes.values(), *(slot for chain in chains.values() for slot in chain[1:-1])]
        layers: list[list[_Slot]] = [[] for _ in range(max(slot.layer for slot in slots) + 1)]
        for slot in slots:
            layers[slot.layer].append(slot)
        across = _place(layers := _ordered(layers))
        self._spans = list(_spans(layers))
        self.width, self.height = self._turned((self._spans[-1][1], across))
        self.corners = {
            name: self._turned((self._ends(slot)[0], slot.middle - slot.across / 2))
            for name, slot in nodes.items()
        }
        """The top left corner of each node."""
        self._ports = _ports(list(chains.values()))
        self.arrows = {
            edge: self._arrow(chains[edge], is_reversed=chains[edge][0] is not nodes[edge[0]])
            if edge in chains
            else self._loop(nodes[edge[0]])
            for edge in edges
        }

    def _turned(self, point: Point) -> Point:
        """Turn `along` and `across` into x and y, or back."""
        first, second = round(point[0], 1), round(point[1], 1)
        return (first, second) if self._is_horizontal else (second, first)

    def _text(self, *points: Point) -> str:
        return " ".join("{:g} {:g}".format(*self._turned(point)) for point in points)

    def _ends(self, slot: _Slot) -> Point:
        middle = fmean(self._spans[slot.layer])
        return middle - slot.along / 2, middle + slot.along / 2

    def _arrow(self, chain: list[_Slot], *, is_reversed: bool) -> Arrow:
        first, *passed, last = chain
        leaves, enters = self._ports[id(chain), first], self._ports[id(chain), last]
        points = [(self._ends(first)[1], leaves), (self._spans[first.layer][1] + _TIP, leaves)]
        for slot in passed:
            points += [(along, round(slot.middle)) for along in self._spans[slot.layer]]
        points += [(self._spans[last.layer][0] - _TIP, enters), (self._ends(last)[0], enters)]
        if is_reversed:
            points.reverse()
        along, across = points[-1]
        base = along + (_TIP if is_reversed else -_TIP)
        path = f"M{self._text(points[0])}"
        for start, end in pairwise(points):
            if start[1] != end[1]:
                half = (start[0] + end[0]) / 2
                path += f"L{self._text(start)}C{self._text((half, start[1]), (half, end[1]), end)}"
        tip = self._text((along, across), (base, across - 3), (base, across + 3))
        return Arrow(f"{path}L{self._text((base, across))}", f"M{tip}z")

    def _loop(self, slot: _Slot) -> Arrow:
        middle, side = fmean(self._spans[slot.layer]), slot.middle + slot.across / 2
        out, back, far, base = middle + 7, middle - 7, side + _LOOP + 3, side + _TIP
        curve = self._text((out + 4, far), (back, far), (back, base))
        tip = self._text((back, side), (back - 3, base), (back + 3, base))
        return Arrow(f"M{self._text((out, side))}C{curve}", f"M{tip}z")


def _layer_numbers(names: list[str], edges: list[Edge], last: str) -> dict[str, int]:
    """Put each node one layer after all that lead to it, leaving out edges that close a cycle."""
    targets, finished, seen = defaultdict[str, list[str]](list), list[str](), set[str]()
    for source, target in edges:
        targets[source].append(target)

    def search(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for target in targets[name]:
                search(target)
            finished.append(name)

    for name in names:
        search(name)
    layers = dict.fromkeys(names, 1) | {names[0]: 0}
    for place, name in reversed(list(enumerate(finished))):
        for target in set(targets[name]).intersection(finished[:place]):
            layers[target] = max(layers[target], layers[name] + 1)
    if last in layers:
        layers[last] = 1 + max(layer for name, layer in layers.items() if name != last)
    return layers


def _chain(source: _Slot, target: _Slot) -> list[_Slot]:
    """Link two nodes through a new slot in each layer between them. The earlier layer is first."""
    first, last = sorted((source, target), key=lambda slot: slot.layer)
    chain = [first, *map(_Slot, range(first.layer + 1, last.layer)), last]
    for earlier, later in pairwise(chain):
        earlier.after.append(later)
        later.before.append(earlier)
    return chain


def _sweeps(layers: list[list[_Slot]]) -> Iterator[Iterator[tuple[list[_Slot], list[float]]]]:
    """Go down and up the layers. With each layer comes where its slots' neighbours are."""

    def sweep(*, is_down: bool) -> Iterator[tuple[list[_Slot], list[float]]]:
        for layer in layers if is_down else reversed(layers):
            pulls = ((slot.before if is_down else slot.after) or [slot] for slot in layer)
            yield layer, [sum(each.middle for each in pull) / len(pull) for pull in pulls]

    return (sweep(is_down=is_down) for is_down in (True, False) * _SWEEPS + (True,))


def _ordered(layers: list[list[_Slot]]) -> list[list[_Slot]]:
    """Return the order of the slots in which the fewest edges were found to cross."""
    found = []
    for layer in layers:
        _number(layer)
    for sweep in _sweeps(layers):
        for layer, wanted in sweep:
            layer.sort(key=dict(zip(layer, wanted, strict=True)).__getitem__)
            _number(layer)
        found.append((sum(map(_crossings, layers)), list(map(list, layers))))
    return min(found, key=lambda each: each[0])[1]


def _number(layer: list[_Slot]) -> None:
    for place, slot in enumerate(layer):
        slot.middle = place - len(layer) / 2


def _crossings(layer: list[_Slot]) -> int:
    count, ends = 0, list[float]()
    for slot in layer:
        for end in sorted(each.middle for each in slot.after):
            count += len(ends) - bisect_right(ends, end)
            insort(ends, end)
    return count


def _place(layers: list[list[_Slot]]) -> float:
    """Move each slot towards its neighbours, and return the room that the layers take across."""
    for layer in layers:
        _spread(layer, [0] * len(layer))
    for sweep in _sweeps(layers):
        for layer, wanted in sweep:
            _spread(layer, wanted)
    slots = [slot for layer in layers for slot in layer]
    least = min(slot.middle - slot.across / 2 for slot in slots)
    for slot in slots:
        slot.middle -= least
    return max(slot.middle + slot.across / 2 + _LOOP * slot.has_loop for slot in slots)


def _spread(layer: list[_Slot], wanted: Sequence[float]) -> None:
    """Put the slots as near as they can be to `wanted`, in order and with no overlap.

    Slots that would overlap join a block, which goes to the mean of what they want.
    """
    offsets = [0.0]
    for one, other in pairwise(layer):
        gap = _NODE_GAP if one.across or other.across else _EDGE_GAP
        offsets.append(offsets[-1] + (one.across + other.across) / 2 + gap + _LOOP * one.has_loop)
    blocks: list[tuple[float, int]] = []
    for middle, offset in zip(wanted, offsets, strict=False):
        start, count = middle - offset, 1
        while blocks and blocks[-1][0] > start:
            earlier, more = blocks.pop()
            start, count = (start * count + earlier * more) / (count + more), count + more
        blocks.append((start, count))
    starts = (start for start, count in blocks for _ in range(count))
    for slot, start, offset in zip(layer, starts, offsets, strict=False):
        slot.middle = start + offset


def _spans(layers: list[list[_Slot]]) -> Iterator[Point]:
    """Yield where each layer begins and ends. Edges that go far across get a wider gap."""
    begins = 0.0
    for layer in layers:
        ends = begins + max((slot.along for slot in layer), default=0)
        yield begins, ends
        shifts = (abs(slot.middle - each.middle) for slot in layer for each in slot.after)
        begins = ends + min(_MIN_LAYER_GAP + max(shifts, default=0) / 5, _MAX_LAYER_GAP)


def _ports(chains: list[list[_Slot]]) -> dict[tuple[int, _Slot], int]:
    """Spread the edges at each side of a node. The result is by a chain's `id` and by the node."""
    sides = defaultdict[tuple[_Slot, bool], list[tuple[float, int]]](list)
    for number, chain in enumerate(chains):
        sides[chain[0], True].append((chain[1].middle, number))
        sides[chain[-1], False].append((chain[-2].middle, number))
    ports = {}
    for (slot, _), edges in sides.items():
        gap = min(_EDGE_GAP, (slot.across - 6) / len(edges))
        for place, (_, number) in enumerate(sorted(edges)):
            shift = gap * (place - (len(edges) - 1) / 2)
            ports[id(chains[number]), slot] = round(slot.middle + shift)
    return ports
