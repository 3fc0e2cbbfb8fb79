"""What a user may change when resuming a run, and the checks that come before any change."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from handrail.errors import InputError, first_few, unknown
from handrail.models import GOAL, Goal, Json, Limits, Question, TaskStatus
from handrail.models.handoff import checked_answers, words
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.graph_log import lacking_settings
from handrail.store import Store
from handrail.store.store import saved_state

Retry = bool | str | Iterable[str] | Mapping[str, str]
"""The tasks to retry: True for all that failed, their ids, or a note for each id."""
Warn = Callable[[str], None]

_WORKFLOW_CAPS = (
    "max_steps",
    "max_tokens",
    "max_usd",
    "max_seconds",
    "turn_seconds",
    "max_children",
)


@dataclass(frozen=True)
class ResumeOptions:
    limits: Json = field(default_factory=dict)
    answers: Mapping[str, Any] = field(default_factory=dict)
    retry: Retry = False
    note: str = ""
    """The note for each retried task that has no note of its own."""
    only: list[str] | None = None
    """The tasks to run from here on. It is empty for all, and None to keep the selection."""
    sync: str | None = None
    """What to put the run's commits on top of. It is empty for the run's base branch."""

    def retries(self, view: StateView) -> dict[str, str]:
        """Return the note for each task to retry. Raise `InputError` if one cannot be."""
        failed = [name for name in view.state["tasks"] if view.status(name) == TaskStatus.FAILED]
        left_out = view.left_out()
        if self.retry is True and not failed:
            raise InputError("no task has failed, so there is none to retry")
        if isinstance(self.retry, bool):
            chosen: Iterable[str] = failed if self.retry else ()
        else:
            chosen = [self.retry] if isinstance(self.retry, str) else self.retry
        notes = dict(chosen) if isinstance(chosen, Mapping) else dict.fromkeys(chosen, "")
        if self.note and not notes:
            raise InputError("a note goes with tasks to retry, and none was given")
        if self.retry is True and notes.keys() - left_out:
            notes = {name: note for name, note in notes.items() if name not in left_out}
        for name in notes:
            if name in left_out:
                raise InputError(
                    f"the goal has gone on without task {name!r}, so it is too late to retry it; "
                    "fork the run at a step before it failed"
                )
            if name not in view.state["tasks"]:
                raise InputError(unknown("task", name, view.task_ids))
            if name in failed:
                continue
            if view.progress(name).landing is None:
                raise InputError(
                    f"task {name!r} is {view.status(name)}, and only a failed one can be retried, "
                    "or one on the run's branch. To change merged work, add a task"
                )
            if not (notes[name] or self.note):
                raise InputError(
                    f"task {name!r} is {view.status(name)}; to send it back, give a note that "
                    "says what must change"
                )
        return {name: words("the note", note or self.note) for name, note in notes.items()}


def answers_to(view: StateView, answers: Mapping[str, Any]) -> dict[str, str]:
    """Return the answers as text. Raise `InputError` unless each is for an open question."""
    for event in view.state.get("arrivals", ()):
        for question_id in event.get("answers", ()):
            if question_id in answers and question_id not in view.state["questions"]:
                others = first_few(list(view.state["questions"]))
                hint = f"; the open questions are {others}" if others else ""
                raise InputError(f"question {question_id!r} has an answer already{hint}")
    return checked_answers(answers, view.state["questions"])


def store_answers(store: Store, run_id: str, answers: Mapping[str, Any]) -> list[Question]:
    """Store answers for the run's current or next driver, and return the questions answered."""
    view = saved_state(store, run_id)
    store.journal(run_id).answer(answers_to(view, answers))
    return [question for question in view.questions() if question.id in answers]


def require_same_roles(view: StateView, roster: Roster) -> None:
    """Raise `InputError` if the team lacks a role that the run's tasks need."""
    if GOAL in view.state["tasks"] and view.task(GOAL).role != roster.coordinator:
        raise InputError("a run must go on with the coordinator it began with")
    for task_id in view.task_ids:  # left unparsed, because there may be 100,000 tasks
        task, progress = view.state["tasks"][task_id]["task"], view.state["frontier"][task_id]
        reviewers = [*progress.get("reviewers", ()), *task.get("reviewers", ())]
        roster.check_roles(task_id, progress.get("role") or task.get("role"), reviewers)


def require_same_settings(view: StateView, roster: Roster) -> None:
    """Raise `InputError` if a workflow's graph would go on without a part of its settings."""
    if lacking := roster.graph and lacking_settings(roster.graph.outline, view.state["arrivals"]):
        raise InputError(
            f"{lacking}. Their values are never stored, so give `config=` and `context=` again"
        )


def edited_caps(view: StateView, roster: Roster) -> Json:
    """Return a workflow's own caps that differ from its run's. A team's have no effect.

    A cap that `limits=` has changed does not go back to a value that the run has had.
    """
    if not roster.graph:
        return {}
    own, current = roster.limits.model_dump(exclude_unset=True), dict(view.limits)
    current["max_steps"], changed = view.max_steps, _changed_limits(view)
    earlier = [event["caps"] for event in view.state["arrivals"] if "caps" in event]
    return {
        name: cap
        for name in _WORKFLOW_CAPS
        if name in own and (cap := own[name]) != current[name] and (cap or name != "max_steps")
        if not (name in changed and any(caps.get(name, cap) == cap for caps in earlier))
    }


def warn_at_caller() -> Warn:
    """Return a `warn` that points at the line that is now calling handrail.

    A `stacklevel` cannot do that, because the run may be driven later, in another thread.
    """
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")).startswith("handrail.") and frame.f_back:
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return lambda message: warnings.warn_explicit(message, UserWarning, file, line, module)


def warn_of_ignored_limits(view: StateView, team: Limits, changes: Json, warn: Warn) -> None:
    """Warn about each limit that the team sets but that the run, which has its own, ignores."""
    changed = _changed_limits(view) | changes.keys()
    for name, value in team.model_dump(exclude_unset=True).items():
        if name not in changed and value != (kept := getattr(view.limits, name)):
            warn(f"the run keeps its own {name} of {kept}; give `limits=` to change it")


def _changed_limits(view: StateView) -> set[str]:
    """Return the names of the limits whose value is from the `limits=` of a resume or a fork."""
    events, changed = view.state["arrivals"], set[str]()
    for event in events:
        changed = changed.union(event.get("limits", ())).difference(event.get("edited_caps", ()))
    return changed.union(events[0].get("origin", {}).get("limits", ()))


def require_no_secret(goal: Goal, spec: Json | None = None) -> None:
    """Raise `InputError` if the goal or the spec contains a secret, as both will be stored."""
    if name := Secrets().found_in([goal.to_json(), spec]):
        raise InputError(
            f"the goal or its spec holds the value of {name}. Both are stored and keys never "
            "are, so let the agent read it from the environment"
        )
