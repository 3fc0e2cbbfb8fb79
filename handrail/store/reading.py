"""A stored run, for those who have no team: reading it runs none of the user's code."""

from contextlib import suppress
from itertools import takewhile

from handrail.errors import InputError
from handrail.state import Question, Recording, Role, Roster, Snapshot, StateView, Step
from handrail.state.arrivals import is_by_a_person, is_turn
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
    """The state after that step and all that followed from it, up to what a person did next.

    So an answer, a retry or a new limit belongs to the next step. The latest step has them all, and
    a `Step` or a `Snapshot` has those that it had when it was taken.
    """
    store.require_run(run_id)
    latest = store.checkpoints.latest(run_id)
    last = latest.step if latest else 0
    if (step := step_number(when, 0, last, f"run {run_id!r}")) == last:
        view = _opened(store, run_id, latest)
    else:
        view = store.checkpoints.view(store.checkpoints.latest(run_id, step=step))
    if not view.state["arrivals"]:  # a fork's first state has many steps behind it
        return _before_the_fork(store, run_id, step, when)
    taken = when.state if isinstance(when, Step) else when
    if isinstance(taken, Snapshot) and _leads_to(taken.view, view):
        return _before_a_person(store, run_id, view, len(taken.view.state["arrivals"]))
    return view if step == last else _before_a_person(store, run_id, view, 1)


def recording_of(store: Store, run_id: str) -> Recording:
    store.require_run(run_id)
    saved = store.checkpoints.latest(run_id)
    return Recording.of(_opened(store, run_id, saved), is_at_rest=bool(saved and saved.is_at_rest))


def unanswered(store: Store, run_id: str) -> list[Question]:
    view = saved_state(store, run_id)
    answered = store.journal(run_id).answers(view.state["questions"])
    return [question for question in view.questions() if question.id not in answered]


def _before_the_fork(store: Store, run_id: str, step: int, when: When) -> StateView:
    fork = saved_state(store, run_id)
    assert fork.opened is not None and fork.opened.origin is not None
    parent = fork.opened.origin.run_id
    with suppress(InputError):
        view = state_at(store, parent, when if isinstance(when, Step | Snapshot) else step)
        if _leads_to(view, fork):  # or else another run has been given the parent's id since
            return view
    raise InputError(f"step {step} is in run {parent!r}, which is not here")


def _leads_to(earlier: StateView, later: StateView) -> bool:
    entries = earlier.state["ledger"]
    return bool(entries == later.state["ledger"][: len(entries)])


def _before_a_person(store: Store, run_id: str, view: StateView, kept: int) -> StateView:
    """Go back within the view's step, to before a person's first change past `kept` arrivals."""
    arrivals, origin = view.state["arrivals"], view.opened and view.opened.origin
    own = range(len(arrivals) - 1, max(kept, origin.arrivals if origin else 0) - 1, -1)
    in_step = takewhile(lambda index: not is_turn(arrivals[index]), own)
    changes = [index for index in in_step if is_by_a_person(arrivals[index])]
    if not changes:
        return view
    for checkpoint_id in store.checkpoints_of_step(run_id, view.state["step"]):
        then = store.checkpoints.view(store.checkpoints.latest(run_id, checkpoint_id=checkpoint_id))
        if len(then.state["arrivals"]) > min(changes):
            break
        if then.state["phase"] != "opening":
            view = then
    return view


def _opened(store: Store, run_id: str, saved: Saved | None) -> StateView:
    if not (view := store.checkpoints.view(saved)).state["arrivals"]:
        raise InputError(f"run {run_id!r} has recorded nothing yet")
    return view
