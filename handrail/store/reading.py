"""A stored run, for those who have no team: reading it runs none of the user's code."""

from handrail.errors import InputError
from handrail.state import Question, Recording, Role, Roster, StateView
from handrail.state.step import When, step_number
from handrail.store.checkpoints import Saved
from handrail.store.store import Store

NOBODY = Roster([Role(id="nobody", agent=...)])
"""Reading needs a roster, but no agent."""


def saved_state(store: Store, run_id: str) -> StateView:
    """As of its last checkpoint, even while it is being driven."""
    store.require_run(run_id)
    return store.checkpoints.view(store.checkpoints.latest(run_id))


def state_at(store: Store, run_id: str, when: When) -> StateView:
    """After that step and all that followed from it: the state which the next turn came in to."""
    store.require_run(run_id)
    latest = store.checkpoints.latest(run_id)
    last = latest.step if latest else 0
    if (step := step_number(when, 0, last, f"run {run_id!r}")) == last:
        return _opened(store, run_id, latest)
    view = store.checkpoints.view(store.checkpoints.latest(run_id, step=step))
    if view.state["arrivals"]:
        return view
    opened = saved_state(store, run_id).opened  # a fork's first state has many steps behind it
    assert opened is not None and opened.origin is not None
    if opened.origin.run_id not in (run.run_id for run in store.runs()):
        raise InputError(f"step {step} is in run {opened.origin.run_id!r}, which is not here")
    return state_at(store, opened.origin.run_id, step)


def recording_of(store: Store, run_id: str) -> Recording:
    store.require_run(run_id)
    saved = store.checkpoints.latest(run_id)
    return Recording.of(_opened(store, run_id, saved), is_at_rest=bool(saved and saved.is_at_rest))


def unanswered(store: Store, run_id: str) -> list[Question]:
    view = saved_state(store, run_id)
    answered = store.journal(run_id).answers(view.state["questions"])
    return [question for question in view.questions() if question.id not in answered]


def _opened(store: Store, run_id: str, saved: Saved | None) -> StateView:
    if not (view := store.checkpoints.view(saved)).state["arrivals"]:
        raise InputError(f"run {run_id!r} has recorded nothing yet")
    return view
