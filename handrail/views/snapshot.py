"""What users read about a run: `Snapshot`, `Step` and `Result`. Notebooks draw each as HTML."""

from collections import defaultdict
from collections.abc import Callable, Mapping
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
    RunEvent,
    RunResult,
    Spend,
    Stage,
    Starved,
    TaskResult,
    TaskStatus,
    Usage,
)
from handrail.models.spend import CHECKS, NO_USAGE, GraphSpend, uncertain_mark
from handrail.models.values import to_json_value
from handrail.state import Roster, StateView
from handrail.state.graph_log import WHOLE_STATE, graph_state
from handrail.state.handoffs import typed_output
from handrail.state.roster import EMPTY_ROSTER
from handrail.views.calls import Calls
from handrail.views.graph_run import is_shown_key
from handrail.views.spend import usage_text


class TaskState(TaskResult):
    """A task in a `Snapshot`: its result so far, and who is working on it."""

    brief: str
    stage: Stage
    role: str | None
    """The worker role that has the task."""
    attempt: int
    lease: str | None
    """The id of the task's current turn or landing, if it has one."""


class Snapshot:
    """A run's state at one moment, from `run.state`, `run.at(n)` or `step.state`.

    Attributes:
        step: How many turns had finished.
        limits: The run's limits at that moment.
        head: The latest commit on the run's branch, or None without a workspace.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt.")])
        >>> with team.start(Goal(id="notes", tasks=[Task(id="intro")])) as run:
        ...     run.step().state.tasks["intro"].output
        'Owls hunt.'
    """

    def __init__(self, view: StateView, roster: Roster) -> None:
        self.view, self._roster = view, roster
        self.step = view.state["step"]
        self.limits = view.limits.model_copy(deep=True)
        self.head = view.head

    @cached_property
    def tasks(self) -> dict[str, TaskState]:
        """Each task by id, with its result's fields and `brief`, `stage`, `role` and `attempt`."""
        if (view := self.view).is_workflow:
            return {}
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
    def values(self) -> Any:
        """The state of a workflow's graph, with its own types. For a team, the same as `shared`."""
        if not self.view.is_workflow:
            return self.shared
        return graph_state(self.view.state["arrivals"], self._roster.graph, None)

    @cached_property
    def spend(self) -> Spend:
        """What the run has spent so far, in total, by role and by model."""
        by_role, by_model = defaultdict[str, Usage](Usage), defaultdict[str, Usage](Usage)
        view = self.view
        for event in view.state["arrivals"]:
            for charge in map(Charge.model_validate, event.get("charges", ())):
                by_role[charge.role or CHECKS] += charge.usage
                if charge.model:
                    by_model[charge.model] += charge.usage
        parts = {"by_role": dict(by_role), "by_model": dict(by_model)}
        doubts = {"uncertain": view.uncertain(), "unmeasured": view.unmeasured()}
        spend = view.spend.model_copy(update=parts | doubts)
        return GraphSpend(**dict(spend)) if view.is_workflow else spend

    @cached_property
    def shared(self) -> dict[str, Any]:
        """The values of the team's shared keys."""
        return self._roster.shared.read(self.view.state["shared"])

    @cached_property
    def questions(self) -> list[Question]:
        """The questions that wait for a person, oldest first."""
        return self.view.questions()

    @cached_property
    def ledger(self) -> list[Entry]:
        """Every decision so far, oldest first."""
        return self.view.ledger()

    def result_of(self, task_id: str) -> TaskResult:
        view, progress = self.view, self.view.progress(task_id)
        # A worker gets a person's words as feedback too, but they are not why its task failed.
        has_failed = progress.status == TaskStatus.FAILED
        told = {answer.text for answer in progress.answers if has_failed}
        return TaskResult(
            status=progress.status,
            reason=progress.reason,
            output=typed_output(view, self._roster, task_id),
            feedback=[each for each in progress.objections if each not in told],
            commit=view.commit_of(task_id),
            spend=progress.spent,
        )

    def diff(self, later: "Snapshot") -> dict[str, tuple[Any, Any]]:
        """Return each field that differs, such as `tasks.intro.status`, with both its values.

        Args:
            later: The snapshot to compare with. Its value is the second of each pair.
        """
        ours, theirs = self._fields(), later._fields()
        pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        return {name: pair for name, pair in pairs.items() if _differ(*pair)}

    def _fields(self) -> Json:
        groups = {
            **{f"tasks.{task_id}": dict(task) for task_id, task in self.tasks.items()},
            "shared": self.shared,
            "values": self._named_values(),
            "questions": {question.id: question.text for question in self.questions},
            "limits": dict(self.limits),
            "spend": self.view.spend.model_dump(include={"tokens", "usd", "steps"}),
        }
        fields = {f"{group}.{name}": each[name] for group, each in groups.items() for name in each}
        return fields | {"head": self.head}

    def _named_values(self) -> Json:
        values = self.values if self.view.is_workflow else {}
        return values if isinstance(values, dict) else {WHOLE_STATE: values}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.step == other.step and not self.diff(other)

    def __repr__(self) -> str:
        view = self.view
        accepted = sum(view.status(name) == TaskStatus.ACCEPTED for name in view.task_ids)
        tasks = f"{accepted} of {len(view.task_ids)} tasks accepted"
        if view.is_workflow:
            tasks = ", ".join(filter(is_shown_key, self._named_values())) or "no state"
        spend = usage_text(view.spend, view.unmeasured())
        return f"<Snapshot at step {self.step}: {tasks}; {spend}{uncertain_mark(view.uncertain())}>"

    def _repr_html_(self) -> str:
        return draw("snapshot", self.view)


@dataclass(frozen=True, repr=False)
class Step:
    """What happened in one `run.step()`: a turn and its landing, or one node with `node=True`.

    Attributes:
        number: How many turns have finished. `run.at(number)` is the state after this step.
        task_id: The task of the turn. This and the next three are None if there was no turn.
        role: The role that took the turn.
        handoff: What the agent was given.
        returned: What the agent returned, or `Starved` if the budget ended the turn.
        gates: The decision of each gate, with `gate`, `admitted` and `reason`.
        nodes: The names of the nodes that ran, in order.
        changed: The keys of the state that were written.
        entries: The entries that were added to the ledger.
        state: The state after this step.
        calls: The model calls of the turn and of its checks, in order. Each has `model`, `tokens`,
            `usd`, `seconds`, `request` and `response`.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt.")])
        >>> for step in team.start(Goal(id="notes", tasks=[Task(id="intro")])):
        ...     print(step.number, step.role, step.returned.output)
        1 writer Owls hunt.
    """

    number: int
    task_id: str | None
    role: str | None
    handoff: Handoff | None
    returned: Return | Starved | None
    gates: list[Decision]
    nodes: list[str]
    changed: list[str]
    entries: list[Entry]
    state: Snapshot
    calls: Calls
    read_updates: Callable[[], dict[str, Any]] = field(default=dict, compare=False)

    @cached_property
    def updates(self) -> dict[str, Any]:
        """What each node of your graph returned, by its name. A subgraph's is `outer/inner`.

        In a team, these are the nodes of the agent's graph. A node that ran more than once in the
        step has a list of updates.
        """
        return self.read_updates()

    @property
    def spend(self) -> Usage:
        """What was charged in this step, in any lane. `state.spend` is the total."""
        return sum((entry.usage for entry in self.entries if entry.usage), NO_USAGE)

    def __repr__(self) -> str:
        turn = f"{self.role} on {self.task_id}, {self.returned.kind}; " if self.returned else ""
        between = ", " if self.state.view.is_workflow else " → "
        return f"<Step {self.number}: {turn}{between.join(self.nodes)}>"

    def _repr_html_(self) -> str:
        return draw("step", self.state.view, step=self)


@dataclass(frozen=True)
class FinalState:
    """The final state behind a result, for drawing it. It is ignored when results are compared."""

    state: Mapping[str, Any] | None = field(default=None, compare=False)


class Result(RunResult):
    """How a run ended, and what it produced. A run that reaches a cap also gives a result.

    Attributes:
        run_id: The id with which to resume or replay the run.
        status: "done", "stopped", or "waiting" for a person to answer.
        reason: Why it stopped, such as "max_usd", or None.
        output: The coordinator's last output, if the team has a coordinator.
        tasks: By id, each task's `status`, `reason`, `output`, `feedback`, `commit` and `spend`.
        spend: The tokens, dollars, turns and seconds that were used.
        questions: The questions that wait for a person.
        shared: The values of the team's shared keys.
        branch: The git branch with the accepted work, or None without a workspace.
        ledger: Every decision, with its reason.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt.")])
        >>> result = team.run(Goal(id="notes", tasks=[Task(id="intro")]))
        >>> print(result.status, result.tasks["intro"].output)
        done Owls hunt.
    """

    _final: FinalState = FinalState()

    def _repr_html_(self) -> str:
        state = self._final.state
        return draw("result", StateView(state) if state else None, result=self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Give IPython one line to store beside the HTML, and not the whole ledger."""
        printer.text(str(self))


def _differ(first: Any, second: Any) -> bool:
    try:
        return bool(first != second)
    except ValueError:  # an array compares item by item
        return bool(to_json_value(first) != to_json_value(second))


def last_event(result: Result) -> RunEvent | None:
    """Return the last event of the run, or None for a result that was loaded from JSON."""
    return StateView(state).event if (state := result._final.state) else None


def _is_of_a_workflow(view: StateView | None, given: Json) -> bool:
    if view:
        return view.is_workflow
    if "roster" in given:
        return bool(given["roster"].graph)
    return isinstance(given["result"].spend, GraphSpend)


def draw(what: str, view: StateView | None = None, /, **given: Any) -> str:
    """Return the HTML for a notebook. `what` is team, run, step, snapshot or result."""
    from handrail.views.html import render  # only drawing needs Jinja

    state = view and Snapshot(view, EMPTY_ROSTER)
    template = "graph_cell.html" if _is_of_a_workflow(view, given) else "cell.html"
    return render(template, what=what, view=view, state=state, **given)
