"""`run.steps`: a run's past steps, built from its checkpoints as they were while it ran."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, overload

from langchain_core.runnables import Runnable

from handrail.engine.driver import NodeRun, RunDriver
from handrail.engine.stepping import step_builder
from handrail.engine.wiring import gate_edges
from handrail.errors import InputError, plural
from handrail.graph.gates import collecting_decisions
from handrail.models import Decision
from handrail.rules.routes import GATES, lane_of
from handrail.state import Roster
from handrail.store.nodes import StoredNode, stored_nodes
from handrail.views.snapshot import Step


class Steps(Sequence[Step]):
    """Every past step of a run. Nothing is kept, so each use reads the run as it is then."""

    def __init__(self, driver: RunDriver, parents: Mapping[str, Roster]) -> None:
        """`parents` has the teams of the runs that this one was forked from, if they are known."""
        self._driver, self._parents = driver, parents

    def __len__(self) -> int:
        driver = self._driver
        if not driver.has_begun:
            return 0
        with driver.store_ref.open(read_only=True) as store:
            latest = store.checkpoints.latest(driver.run_id)
        return latest.step if latest else 0

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        numbers = range(1, len(self) + 1)
        if isinstance(index, slice):
            wanted = numbers[index]
            return [*self._read(wanted)] if wanted.step > 0 else [*self._read(wanted[::-1])][::-1]
        if not -len(numbers) <= index < len(numbers):
            has = f"run {self._driver.run_id!r} has {plural(len(numbers), 'step')}"
            raise IndexError(f"{has}, so there is none at index {index}")
        [step] = self._read(range(numbers[index], numbers[index] + 1))
        return step

    def __iter__(self) -> Iterator[Step]:
        return self._read(range(1, len(self) + 1))

    def __reversed__(self) -> Iterator[Step]:
        return iter(self[::-1])

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        numbers = range(1, len(self) + 1)[start:stop]
        if isinstance(value, Step) and value.number in numbers and self[value.number - 1] == value:
            return value.number - 1
        raise ValueError(f"{value!r} is not a step of run {self._driver.run_id!r}")

    def __repr__(self) -> str:
        return f"<{plural(len(self), 'step')} of run {self._driver.run_id}>"

    def _read(self, wanted: range) -> Iterator[Step]:
        if not wanted:
            return
        driver = self._driver
        with driver.store_ref.open(read_only=True) as store:
            by_run = groupby(stored_nodes(store, driver.run_id), attrgetter("run_id"))
            steps = (step for name, nodes in by_run for step in self._steps(name, nodes, wanted))
            for number in wanted:
                if (step := next(steps, None)) is None or step.number != number:
                    raise InputError(
                        f"step {number} is in the run that {driver.run_id!r} was forked from, "
                        "which is not here; take a slice of the later steps"
                    )
                yield step

    def _steps(self, run_id: str, nodes: Iterable[StoredNode], wanted: range) -> Iterator[Step]:
        """Group the nodes of one run, as `Run.step` does, and build the wanted steps."""
        roster = self._parents.get(run_id, self._driver.roster)
        builder = step_builder(roster, self._driver.store_ref, run_id)
        edges = gate_edges(self._driver.wire, roster)
        for node in nodes:
            number = node.view.state["step"]
            # The nodes before a turn belong to its step, but have the number of the one before.
            is_wanted = number in wanted or number + 1 in wanted
            decisions = _decisions(node, edges.get(node.name, [])) if is_wanted else []
            writes = node.writes | {"result": node.name == "finish"}  # it is never stored
            node_run = NodeRun(node.name, writes, decisions, node.view)
            if builder.is_interrupted_by(node_run):
                yield from builder.flush(wanted)
            builder.add(node_run)
            if builder.is_complete:
                yield from builder.flush(wanted)
            elif node.name == "finish":
                yield from builder.flush(wanted) if builder.has_turn else ()
                builder = step_builder(roster, self._driver.store_ref, run_id)
        if builder.is_in_turn:
            yield from builder.flush(wanted)


def _decisions(node: StoredNode, edges: list[Runnable[Any, Any]]) -> list[Decision]:
    """Ask the gate after a node again, because only its outcome is stored.

    If the team has changed so that the gate decides otherwise, give the stored outcome alone.
    """
    is_admitted = node.refusal is None
    # The team may lack the role, and a user's edge may work only inside a running graph.
    with collecting_decisions() as decisions, suppress(Exception):
        for edge in edges:
            edge.invoke(node.view.state)
        last = decisions[-1] if decisions else None
        if not last or (last.admitted == is_admitted and node.refusal in (None, last.reason)):
            return decisions
    if not decisions and node.name not in GATES:
        return []
    gate = GATES.get(lane_of(node.view.event), node.name)
    return [Decision(gate=gate, admitted=is_admitted, reason=node.refusal or "it was admitted")]
