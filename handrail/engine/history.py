"""A run's history: its state after any step, read from the store or replayed from a recording."""

from contextlib import suppress
from functools import partial
from itertools import takewhile
from numbers import Integral

from handrail.engine.driver import RunDriver
from handrail.errors import InputError
from handrail.graph.replay import replayed_states, wire_for_long_runs
from handrail.graph.wiring import TeamWiring
from handrail.models import Charge, Goal, is_turn
from handrail.models.events import has_user_input
from handrail.runtime.context import Location
from handrail.runtime.playback import Playback, ReachedLastStep
from handrail.state import Roster, StateView
from handrail.state.graph_log import calls_up_to
from handrail.state.view import Recording
from handrail.store import Payer, Store, StoreRef
from handrail.store.store import opened_state, saved_state
from handrail.views.snapshot import Snapshot, Step

StepRef = int | Step | Snapshot
"""A step: its number, or an object that has one. -1 is the latest, and -2 is the one before."""


def step_number(when: StepRef, first: int, last: int, subject: str) -> int:
    """Return the number of a step. Raise `InputError` unless it is from `first` to `last`."""
    if isinstance(when, Step | Snapshot):
        when = when.number if isinstance(when, Step) else when.step
    if not isinstance(when, Integral):
        raise InputError(f"a step must be a whole number, a Step or a Snapshot, not {when!r}")
    number = when + last + 1 if when < 0 else when
    if not first <= number <= last:
        raise InputError(f"{subject} has steps {first} to {last}, not {when}")
    return int(number)


def state_at(store: Store, run_id: str, when: StepRef) -> StateView:
    """Return the state after a step and all that followed from it, up to a person's next change.

    So an answer, a retry or a new limit belongs to the next step. There are two exceptions: the
    latest step has all such changes, and a `Step` or a `Snapshot` has those from when it was taken.
    """
    store.require_run(run_id)
    latest = store.checkpoints.latest(run_id)
    last = latest.step if latest else 0
    if (step := step_number(when, 0, last, f"run {run_id!r}")) == last:
        view = opened_state(store, run_id, latest)
    else:
        view = store.checkpoints.view(store.checkpoints.latest(run_id, step=step))
    if not view.state["arrivals"]:  # a fork stores no checkpoints for the steps that it inherits
        return _state_in_parent(store, run_id, step, when)
    snapshot = when.state if isinstance(when, Step) else when
    if isinstance(snapshot, Snapshot) and _is_ancestor(snapshot.view, view):
        return _before_human_changes(store, run_id, view, len(snapshot.view.state["arrivals"]))
    return view if step == last else _before_human_changes(store, run_id, view, 1)


def _state_in_parent(store: Store, run_id: str, step: int, when: StepRef) -> StateView:
    fork = saved_state(store, run_id)
    assert fork.opened is not None and fork.opened.origin is not None
    parent = fork.opened.origin.run_id
    with suppress(InputError):
        view = state_at(store, parent, when if isinstance(when, Step | Snapshot) else step)
        if _is_ancestor(view, fork):  # if not, another run has since taken the parent's id
            return view
    raise InputError(f"step {step} is in run {parent!r}, which is not here")


def _is_ancestor(earlier: StateView, later: StateView) -> bool:
    entries = earlier.state["ledger"]
    return bool(entries == later.state["ledger"][: len(entries)])


def _before_human_changes(store: Store, run_id: str, view: StateView, kept: int) -> StateView:
    """Rewind within the view's step, to before a person's first change after `kept` events."""
    arrivals, origin = view.state["arrivals"], view.opened and view.opened.origin
    own = range(len(arrivals) - 1, max(kept, origin.arrivals if origin else 0) - 1, -1)
    in_step = takewhile(lambda index: not is_turn(arrivals[index]), own)
    changes = [index for index in in_step if has_user_input(arrivals[index])]
    if not changes:
        return view
    for checkpoint_id in store.checkpoints.ids_in_step(run_id, view.state["step"]):
        saved = store.checkpoints.latest(run_id, checkpoint_id=checkpoint_id)
        candidate = store.checkpoints.view(saved)
        if len(candidate.state["arrivals"]) > min(changes):
            break
        if candidate.state.get("phase", "opening") != "opening":
            view = candidate
    return view


def step_in(recording: Recording, when: StepRef | None) -> int:
    """Return the number of a step of a recording. None stands for its last."""
    first = origin.step if (origin := recording.opened.origin) else 0
    return step_number(-1 if when is None else when, first, recording.steps, "the recording")


def load_recording(
    recording: Recording,
    wire: TeamWiring,
    roster: Roster,
    location: Location,
    goal: Goal | None,
    when: StepRef | None,
) -> RunDriver:
    """Replay a recording up to a step into a store in memory, and return a driver for that run."""
    opened = recording.opened
    store, playback = Store(), Playback(recording, roster, goal, step_in(recording, when))
    store.add_run(opened.run_id, playback.goal.to_json(), None, None)
    roster.check_functions.remember(opened.run_id, playback.given_goal)
    with suppress(ReachedLastStep):
        for _ in replayed_states(playback, partial(wire_for_long_runs, wire, roster), store.saver):
            pass
    journal = store.journal(opened.run_id)
    for event in playback.handed_out:
        for charge in map(Charge.model_validate, event.get("charges", ())):
            payer = Payer("", charge.task_id, charge.role, model=charge.model)
            journal.charge(payer, charge.usage, charge.basis, charge.note)
    store.calls(opened.run_id).add_all(calls_up_to(playback.handed_out, recording.calls))
    has_commits = opened.branch is None
    return RunDriver(
        opened.run_id, wire, roster, location, StoreRef(store), has_commits=has_commits
    )
