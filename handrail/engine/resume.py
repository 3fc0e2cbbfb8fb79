"""What a user may change when they resume a run, checked against the run before any is taken."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from handrail.errors import InputError, unknown
from handrail.models import GOAL, Goal, Json, Limits, Question, TaskStatus
from handrail.models.handoff import checked_answers, words
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.store import Store
from handrail.store.store import saved_state

Retry = bool | str | Iterable[str] | Mapping[str, str]
"""True for every failed task; or their ids; or a note for each by its id."""


@dataclass(frozen=True)
class ResumeOptions:
    limits: Json = field(default_factory=dict)
    answers: Mapping[str, Any] = field(default_factory=dict)
    retry: Retry = False
    note: str = ""
    """For each retried task that has none of its own."""

    def retries(self, view: StateView) -> dict[str, str]:
        failed = [name for name in view.state["tasks"] if view.status(name) == TaskStatus.FAILED]
        if self.retry is True and not failed:
            raise InputError("no task has failed, so there is none to retry")
        if isinstance(self.retry, bool):
            asked: Iterable[str] = failed if self.retry else ()
        else:
            asked = [self.retry] if isinstance(self.retry, str) else self.retry
        notes = dict(asked) if isinstance(asked, Mapping) else dict.fromkeys(asked, "")
        if self.note and not notes:
            raise InputError("a note goes with tasks to retry")
        for name in notes:
            if name not in view.state["tasks"]:
                raise InputError(unknown("task", name, view.task_ids))
            if name not in failed:
                raise InputError(
                    f"task {name!r} is {view.status(name)}, and only a failed one can be retried"
                )
        return {name: words("the note", note or self.note) for name, note in notes.items()}


def answers_to(view: StateView, answers: Mapping[str, Any]) -> dict[str, str]:
    for event in view.state.get("arrivals", ()):
        for question_id in event.get("answers", ()):
            if question_id in answers and question_id not in view.state["questions"]:
                raise InputError(f"question {question_id!r} has an answer already")
    return checked_answers(answers, view.state["questions"])


def give_answers(store: Store, run_id: str, answers: Mapping[str, Any]) -> list[Question]:
    """Store them for the run's driver, or its next one. Gives the questions that they answer."""
    view = saved_state(store, run_id)
    store.journal(run_id).answer(answers_to(view, answers))
    return [question for question in view.questions() if question.id in answers]


def require_same_roles(view: StateView, roster: Roster) -> None:
    if GOAL in view.state["tasks"] and view.task(GOAL).role != roster.coordinator:
        raise InputError("a run must go on with the coordinator it began with")
    for task_id in view.task_ids:  # unparsed, as there may be 100,000
        task, progress = view.state["tasks"][task_id]["task"], view.state["frontier"][task_id]
        reviewers = [*progress.get("reviewers", ()), *task.get("reviewers", ())]
        roster.check_roles(task_id, progress.get("role") or task.get("role"), reviewers)


def warn_of_ignored_limits(view: StateView, team: Limits, changes: Json) -> None:
    changed = set(changes).union(*(each.get("limits", {}) for each in view.state["arrivals"]))
    for name, value in team.model_dump(exclude_unset=True).items():
        if name not in changed and value != (kept := getattr(view.limits, name)):
            said = f"the run keeps its own {name} of {kept}; give `limits=` to change it"
            warnings.warn(said, stacklevel=6)


def require_no_key(goal: Goal, spec: Json | None = None) -> None:
    if name := Secrets().found_in([goal.to_json(), spec]):
        raise InputError(
            f"the goal or its spec holds the value of {name}. Both are stored and keys never "
            "are, so let the agent read it from the environment"
        )
