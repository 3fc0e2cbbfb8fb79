"""A stored run, for those who have no team: reading it runs none of the user's code."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from langgraph.types import StateSnapshot

from handrail.errors import InputError
from handrail.graph.checkpoints import config_for, is_at_rest, load
from handrail.graph.resuming import answers_to
from handrail.graph.wiring import wire
from handrail.runtime import LocalExecutor
from handrail.state import Question, Recording, Role, Roster, StateView
from handrail.state.step import When, step_number
from handrail.store import Store

NOBODY = Roster([Role(id="nobody", agent=...)])
"""Reading needs a graph, but no agent."""


def saved_state(store: Store, run_id: str) -> StateView:
    """As of its last checkpoint, even while it is being driven."""
    store.require_run(run_id)
    return StateView({"questions": {}, **_load(store, run_id).values})


def state_at(store: Store, run_id: str, when: When) -> StateView:
    """After that step and all that followed from it: the state which the next turn came in to."""
    store.require_run(run_id)
    # A turn writes 1 to `step`. A fork starts by writing how many it has kept.
    counts = store.saver.writes_to(run_id, "step")
    last = sum(write.value for write in counts)
    step = step_number(when, 0, last, f"run {run_id!r}")
    if step == last:
        return _opened(run_id, _load(store, run_id))
    totals = accumulate(write.value for write in counts)
    following = next(write for write, total in zip(counts, totals, strict=True) if total > step)
    saved = _load(store, run_id, checkpoint_id=following.checkpoint_id)
    if saved.values.get("arrivals"):
        return StateView(saved.values)
    opened = saved_state(store, run_id).opened
    assert opened is not None and opened.origin is not None
    if opened.origin.run_id not in (run.run_id for run in store.runs()):
        raise InputError(f"step {step} is in run {opened.origin.run_id!r}, which is not here")
    return state_at(store, opened.origin.run_id, step)


def recording_of(store: Store, run_id: str) -> Recording:
    store.require_run(run_id)
    saved = _load(store, run_id)
    return Recording.of(_opened(run_id, saved), is_at_rest=is_at_rest(saved))


def unanswered(store: Store, run_id: str) -> list[Question]:
    view = saved_state(store, run_id)
    answered = store.journal(run_id).answers(view.state["questions"])
    return [question for question in view.questions() if question.id not in answered]


def give_answers(store: Store, run_id: str, answers: Mapping[str, Any]) -> list[Question]:
    """Store them for the run's driver, or its next one. Gives the questions that they answer."""
    view = saved_state(store, run_id)
    store.journal(run_id).answer(answers_to(view, answers))
    return [question for question in view.questions() if question.id in answers]


def _load(store: Store, run_id: str, **where: str) -> StateSnapshot:
    graph = wire(NOBODY, LocalExecutor(NOBODY)).compile(store.saver)
    return load(graph, config_for(run_id, **where))


def _opened(run_id: str, saved: StateSnapshot) -> StateView:
    if not saved.values.get("arrivals"):
        raise InputError(f"run {run_id!r} has recorded nothing yet")
    return StateView(saved.values)
