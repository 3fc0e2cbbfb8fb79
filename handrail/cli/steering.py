"""The commands that steer a run from outside: tell and amend."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from handrail.address import Address
from handrail.cli.terminal import command_for, plain_console
from handrail.engine.steering import store_amendment, store_note
from handrail.errors import InputError, printable
from handrail.models import GOAL, Stage, TaskStatus
from handrail.rules.amendments import Changes
from handrail.state import StateView
from handrail.store import Store
from handrail.store.store import saved_state
from handrail.threads import POLL_SECONDS
from handrail.views.text import one_line

_SECONDS_TO_HEAR = 20
"""How long `amend` waits to hear whether the run's driver has taken the amendment up."""
_SECONDS_BETWEEN_SESSIONS = 2
"""To take up new settings, a driver releases the run for a moment."""
_MAX_LINES = 40


def tell(run_id: str, task_id: str, text: str, db: Address) -> None:
    with closing(Store(db, create=False)) as store:
        store_note(store, run_id, task_id, text)
        view = saved_state(store, run_id)
        if task_id in view.state["tasks"] and view.status(task_id) == TaskStatus.FAILED:
            executor = store.require_run(run_id).executor
            retry = command_for("retry", run_id, db, executor, task_id)
            next_step = f"It has failed, so for that turn: {retry}"
        else:
            next_step = "" if store.drivers.is_driven(run_id) else _to_go_on(store, run_id, db)
    said = [f"Task {task_id} will be told in its next turn.", next_step]
    if _may_be_done(view, task_id):
        said.insert(1, "It will have none if its work is accepted as it is.")
    plain_console().print(" ".join(said).rstrip())


def _may_be_done(view: StateView, task_id: str) -> bool:
    """Return whether the task's worker has begun what may be its last turn, or has finished it."""
    if task_id not in view.state["tasks"] or view.status(task_id) == TaskStatus.FAILED:
        return False
    has_lease = any(lease.task_id == task_id for lease in view.leases.values())
    return has_lease or view.progress(task_id).stage != Stage.WORK


def amend(
    run_id: str, path: Path | None, only: list[str] | None, db: Address, *, every_task: bool
) -> None:
    from handrail.spec.amending import differences
    from handrail.spec.loading import reload_spec

    if only and every_task:
        raise InputError("give --only or --all, not both")
    console, only = plain_console(), [] if every_task else only
    with closing(Store(db, create=False)) as store:
        if (stored := store.spec_of(run_id)) is None:
            raise InputError(f"run {run_id!r} was started from Python; amend it with Team.amend")
        spec = reload_spec(stored, path, refresh=True)
        if spec.lacks:
            raise InputError(f"{spec.stored['path']}: {'; and '.join(spec.lacks)}")
        limits, fields = differences(stored, spec)
        given = (spec.team.roster, spec.goal, limits, only, spec.stored)
        changes = store_amendment(store, run_id, *given, **fields)
        settings = [*(f"limits.{name}" for name in fields["former_limits"]), *fields["settings"]]
        lines = [*_task_lines(changes), *(f"{'changed':<11}{name}" for name in settings)]
        for line in lines[:_MAX_LINES] or ["No task changes."]:
            console.print(printable(line))
        if lines[_MAX_LINES:]:
            console.print(f"and {len(lines) - _MAX_LINES} more")
        if (latest := store.steering(run_id).latest) and latest.only:
            console.print(
                printable(f"It runs only {', '.join(latest.only)}. For all tasks, add --all.")
            )
        console.print(_outcome(store, run_id, db))


def _task_lines(changes: Changes) -> Iterator[str]:
    groups = {
        "added": changes.added,
        "restarted": changes.restarted,
        "cancelled": changes.cancelled,
        "kept": changes.ignored,
    }
    for name, reasons in groups.items():
        for task_id, reason in reasons.items():
            if task_id != GOAL:
                yield f"{name:<11}{task_id}: {one_line(reason.text)}"


def _outcome(store: Store, run_id: str, db: Address) -> str:
    """Wait briefly for the run's driver. Raise `InputError` if that refuses the amendment."""
    steering, deadline = store.steering(run_id), time.monotonic() + _SECONDS_TO_HEAR
    driven_at = None
    while True:
        is_driven, view = store.drivers.is_driven(run_id), saved_state(store, run_id)
        if steering.amendment(view) is None:
            events = reversed(view.state["arrivals"])
            taken = next(event["amendment"] for event in events if "amendment" in event)
            if why := taken.get("refusal"):
                raise InputError(f"the run goes on without the amendment: {why}")
            return "The run has taken up the amendment."
        now = time.monotonic()
        if (driven_at := now if is_driven else driven_at) is None:
            return f"The amendment is stored. {_to_go_on(store, run_id, db)}"
        if now > driven_at + _SECONDS_BETWEEN_SESSIONS:
            stopped = "The run has stopped before it could take up the amendment."
            return f"{stopped} {_to_go_on(store, run_id, db)}"
        if now > deadline:
            return "The run will take up the amendment when its landing or its setup has ended."
        time.sleep(POLL_SECONDS)


def _to_go_on(store: Store, run_id: str, db: Address) -> str:
    if store.spec_of(run_id) is None:
        return "To go on, call Team.resume."
    return f"To go on: {command_for('resume', run_id, db, store.require_run(run_id).executor)}"
