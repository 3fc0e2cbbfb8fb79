"""A run's state at one moment, and what happened in one step, for people and tests to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from handrail.models import (
    Charge,
    Decision,
    Entry,
    Handoff,
    Json,
    Question,
    Return,
    RunResult,
    Spend,
    Stage,
    Starved,
    TaskResult,
    TaskStatus,
    Usage,
)
from handrail.state import Roster, StateView
from handrail.state.handoffs import typed_output
from handrail.state.roster import EMPTY_ROSTER


class TaskState(TaskResult):
    brief: str
    stage: Stage
    role: str | None
    """The worker that has it."""
    attempt: int
    lease: str | None
    """The id of the turn or landing that it has been granted, if any."""


class Snapshot:
    """Each part is parsed when it is first read. `view` has the keys as the nodes see them."""

    def __init__(self, view: StateView, roster: Roster) -> None:
        self.view, self._roster = view, roster
        self.step = view.state["step"]
        self.limits = view.limits.model_copy(deep=True)
        self.head = view.head

    @cached_property
    def tasks(self) -> dict[str, TaskState]:
        view = self.view
        leases = {lease.task_id: lease.id for lease in view.leases.values()}
        return {
            task_id: TaskState(
                **dict(self.result_of(task_id)),
                brief=view.task(task_id).brief,
                stage=(progress := view.progress(task_id)).stage,
                role=progress.role,
                attempt=progress.attempt,
                lease=leases.get(task_id),
            )
            for task_id in view.task_ids
        }

    @cached_property
    def spend(self) -> Spend:
        by_role: dict[str, Usage] = {}
        uncertain = Usage()
        for event in self.view.state["arrivals"]:
            for charge in map(Charge.model_validate, event.get("charges", ())):
                by_role[charge.role] = by_role.get(charge.role, Usage()) + charge.usage
                if charge.basis == "uncertain":
                    uncertain += charge.usage
        return self.view.spend.model_copy(update={"by_role": by_role, "uncertain": uncertain})

    @cached_property
    def shared(self) -> dict[str, Any]:
        return self._roster.shared.read(self.view.state["shared"])

    @cached_property
    def questions(self) -> list[Question]:
        return self.view.questions()

    @cached_property
    def ledger(self) -> list[Entry]:
        return self.view.ledger()

    def result_of(self, task_id: str) -> TaskResult:
        view, progress = self.view, self.view.progress(task_id)
        return TaskResult(
            status=progress.status,
            reason=progress.reason,
            output=typed_output(view, self._roster, task_id),
            feedback=progress.objections,
            commit=view.commit_of(task_id),
            spend=progress.spent,
        )

    def diff(self, later: "Snapshot") -> dict[str, tuple[Any, Any]]:
        """Each field that differs, such as `tasks.intro.status`, with this value and the other."""
        ours, theirs = self._fields(), later._fields()
        pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _fields(self) -> Json:
        groups = {
            **{f"tasks.{task_id}": dict(task) for task_id, task in self.tasks.items()},
            "shared": self.shared,
            "questions": {question.id: question.text for question in self.questions},
            "limits": dict(self.limits),
            "spend": self.view.spend.model_dump(include={"tokens", "usd", "steps"}),
        }
        fields = {
            f"{group}.{name}": value for group in groups for name, value in groups[group].items()
        }
        return fields | {"head": self.head}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.step == other.step and not self.diff(other)

    def __repr__(self) -> str:
        view = self.view
        accepted = sum(view.status(name) == TaskStatus.ACCEPTED for name in view.task_ids)
        tasks = f"{accepted} of {len(view.task_ids)} tasks accepted"
        return f"<Snapshot at step {self.step}: {tasks}; {Usage() + view.spend}>"

    def _repr_html_(self) -> str:
        return draw("snapshot", state=self.view.state)


@dataclass(frozen=True, repr=False)
class Step:
    """One turn through the graph, with the landing that follows from it. Or else one node."""

    number: int
    """How many turns have been collected. `run.at(number)` is the state after the step."""
    task_id: str | None
    role: str | None
    handoff: Handoff | None
    """What the agent was given. These four are None at a node that no turn is passing."""
    returned: Return | Starved | None
    gates: list[Decision]
    nodes: list[str]
    changed: list[str]
    """The keys of the state that were written."""
    entries: list[Entry]
    """What was added to the ledger."""
    state: Snapshot

    @property
    def spend(self) -> Usage:
        """What was charged in this step, in any lane. `state.spend` is the total."""
        return sum((entry.usage for entry in self.entries if entry.usage), Usage())

    def __repr__(self) -> str:
        turn = f"{self.role} on {self.task_id}, {self.returned.kind}; " if self.returned else ""
        return f"<Step {self.number}: {turn}{' → '.join(self.nodes)}>"

    def _repr_html_(self) -> str:
        return draw("step", step=self, state=self.state.view.state)


@dataclass(frozen=True)
class Source:
    """The state that a result is drawn from. It has no part in the result's value."""

    state: Mapping[str, Any] | None = field(default=None, compare=False)


class Result(RunResult):
    _source: Source = Source()

    def _repr_html_(self) -> str:
        return draw("result", result=self, state=self._source.state)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython keeps this beside the drawing, where the whole ledger would be too much."""
        printer.text(str(self))


def draw(what: str, /, state: Mapping[str, Any] | None = None, **given: Any) -> str:
    from handrail.views.html import render

    view = StateView(state) if state else None
    return render(
        "cell.html", what=what, view=view, state=view and Snapshot(view, EMPTY_ROSTER), **given
    )
