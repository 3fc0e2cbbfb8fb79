"""The commands that change a run from outside: answer, stop and clean. They load no user code."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from pydantic import TypeAdapter

from handrail.address import Address
from handrail.cli.flags import DEFAULT_DB
from handrail.cli.terminal import answer_command, command_for, plain_console, resume_call
from handrail.engine.resume import store_answers
from handrail.errors import InputError, RunBusy, plural, printable
from handrail.models import Question
from handrail.models.handoff import approves
from handrail.runtime.cleanup import clean_up_by_notes, clean_up_dead_drivers, remove_runs
from handrail.store import Store
from handrail.store.sqlite import remove_free_locks
from handrail.store.store import saved_state, unanswered
from handrail.views.summary import question_in_full

_SECONDS_PER_DAY = 24 * 3600
_NOT_APPROVED = "Not approved: the work goes back with your feedback."
_WITH_REPOSITORY = ", with its edits that did not land; a branch with work on it stays"


def show_questions(run_id: str, db: Address, *, as_json: bool) -> None:
    with closing(Store(db, read_only=True)) as store:
        questions = unanswered(store, run_id)
    if as_json:
        print(TypeAdapter(list[Question]).dump_json(questions, ensure_ascii=True).decode())
        return
    console = plain_console()
    for question in questions:
        console.print(question_in_full(question), end="\n\n")
    hint = f"To answer: {answer_command(run_id, db)}"
    if any(question.is_interrupt for question in questions):
        hint += "\nThe answer is text. For another value, such as true or an object, add --json."
    console.print(hint if questions else f"Run {run_id} has no unanswered question.")


def answer(
    run_id: str, question_id: str, text: str | None, db: Address, *, as_json: bool = False
) -> None:
    with closing(Store(db, create=False)) as store:
        asked = saved_state(store, run_id).state["questions"].get(question_id, {})
        value = _interrupt_answer(text, as_json=as_json) if asked.get("is_interrupt") else text
        [question] = store_answers(store, run_id, {question_id: value})
        is_driven = store.drivers.is_driven(run_id)
        is_taken = is_driven or question_id not in saved_state(store, run_id).state["questions"]
        executor = store.require_run(run_id).executor
        resume = f"To go on: {command_for('resume', run_id, db, executor)}"
        if store.is_workflow(run_id):
            call = resume_call(run_id, saved_state(store, run_id), db, executor)
            resume = f"To go on, in Python: {call}"
    outcome = "Answered."
    if question.is_approval:
        outcome = "Approved." if approves(text or "") else _NOT_APPROVED
    next_step = "The run will use your answer." if is_taken else resume
    plain_console().print(outcome, next_step)


def _interrupt_answer(text: str | None, *, as_json: bool) -> object:
    """Return the value for a graph's `interrupt` to return."""
    if text is None:
        raise InputError("give the answer after the question's id")
    try:
        return json.loads(text) if as_json else text
    except ValueError as error:
        raise InputError(
            f"the answer {text!r} is not JSON ({error}). Leave out --json to give it as text"
        ) from None


def stop(run_id: str, db: Address, *, at_once: bool) -> None:
    console = plain_console()
    with closing(Store(db, create=False)) as store:
        if not store.drivers.of(run_id):  # a run of `team.graph()` has a driver but no run record
            store.require_run(run_id)
        was_driven = store.drivers.is_driven(run_id)
        if was_driven:
            store.drivers.ask_to_stop(run_id, 2 if at_once else 1)
            driver = store.drivers.of(run_id)[-1:]
            console.print(f"Waiting for {' '.join(map(str, driver)) or 'its driver'}.")
            # Do not wait for a driver that starts later: it was not asked to stop.
            while store.drivers.is_driven(run_id) and store.drivers.of(run_id)[-1:] in (driver, []):
                time.sleep(0.05)
        with suppress(RunBusy), store.drivers.lock(run_id):
            if count := store.orders(run_id).cancel_all():
                is_workflow = store.find_run(run_id) and store.is_workflow(run_id)
                jobs = plural(count, "job" if is_workflow else "turn")
                console.print(f"Called off {jobs} that workers still had.")
            for fault in clean_up_dead_drivers(store, run_id):
                console.print(fault)
    console.print(f"Run {run_id} {'has stopped' if was_driven else 'is not being driven'}.")


def clean(run_ids: list[str], db: Address, days: float, *, force: bool) -> None:
    if not days >= 0:  # also refuses NaN
        raise InputError(f"--older-than must be 0 or more days, not {days:g}")
    console, has_printed = plain_console(), False
    lines: Iterable[object] = [] if run_ids else clean_up_by_notes()
    if run_ids or db != DEFAULT_DB or DEFAULT_DB.exists():  # a run from Python may have no db
        lines = chain(lines, _clean_database(run_ids, db, days, force=force))
    for line in lines:
        console.print(printable(str(line)))
        has_printed = True
    if not has_printed:
        console.print("There is nothing to clean.")


def _clean_database(run_ids: list[str], db: Address, days: float, *, force: bool) -> Iterator[str]:
    """Remove runs, and yield a line about each. Raise `InputError` if a named run must stay."""
    with closing(Store(db, create=False)) as store:
        named = [store.require_run(run_id) for run_id in run_ids]
        cutoff = time.time() - days * _SECONDS_PER_DAY
        old = named or [run for run in store.runs() if run.done_at and run.done_at <= cutoff]
        if not named:
            yield from _clean_killed_runs(store)
        refusals = []
        for run, refusal in remove_runs(store, old, force=force):
            if refusal:
                refusals.append(refusal)
            else:
                yield f"Removed run {run.run_id}{_WITH_REPOSITORY if run.repo else ''}."
        if isinstance(store.address, Path):
            remove_free_locks(store.address)
        if len(refusals) < len(old) and not store.drivers.of():
            store.shrink()
    if named and refusals:
        raise InputError("\n".join(refusals))
    yield from (f"{refusal[0].upper()}{refusal[1:]}." for refusal in refusals)


def _clean_killed_runs(store: Store) -> Iterator[str]:
    cleaned = 0
    local_drivers = [driver for driver in store.drivers.of() if not driver.is_elsewhere]
    for run_id in dict.fromkeys(driver.run_id for driver in local_drivers):
        with suppress(RunBusy), store.drivers.lock(run_id):
            faults = clean_up_dead_drivers(store, run_id)
            cleaned += not faults
            yield from faults
    if cleaned:
        yield f"Removed what was left of {plural(cleaned, 'killed run')}; edits are kept."
