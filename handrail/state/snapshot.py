"""A run's state at one moment, typed, for people to read and tests to assert on."""

from functools import cached_property
from typing import Any

from handrail.state.briefing import typed_output
from handrail.state.drawing import draw
from handrail.state.frontier import Stage, TaskStatus
from handrail.state.ledger import Entry
from handrail.state.questions import Question
from handrail.state.record import Json
from handrail.state.result import TaskResult
from handrail.state.roster import Roster
from handrail.state.spend import Charge, Spend, Usage
from handrail.state.view import StateView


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
        for arrival in self.view.state["arrivals"]:
            for charge in map(Charge.model_validate, arrival.get("charges", ())):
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
