"""The commands that act on a run without driving it. They import none of the user's code."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from pydantic import TypeAdapter

from handrail.address import Address
from handrail.cli.flags import DEFAULT_DB
from handrail.cli.terminal import command_for, plain_console
from handrail.engine.resume import give_answers
from handrail.errors import InputError, RunBusy, plural, printable
from handrail.models import Question
from handrail.models.handoff import approves
from handrail.runtime.cleanup import clean_up_by_notes, clean_up_dead_drivers, remove_runs
from handrail.store import Store
from handrail.store.sqlite import remove_free_locks
from handrail.store.store import saved_state, unanswered
from handrail.views.summary import question_in_full

_SECONDS_A_DAY = 24 * 3600
_WITH_REPOSITORY = ", with its edits that did not land; a branch with work on it stays"


def show_questions(run_id: str, db: Address, *, as_json: bool) -> int:
    with closing(Store(db, read_only=True)) as store:
        questions = unanswered(store, run_id)
    if as_json:
        print(TypeAdapter(list[Question]).dump_json(questions, ensure_ascii=True).decode())
        return 0
    console = plain_console()
    for question in questions:
        console.print(question_in_full(question), end="\n\n")
    hint = f"To answer: {command_for('answer', run_id, db)} QUESTION ANSWER"
    console.print(hint if questions else f"Run {run_id} has no unanswered question.")
    return 0


def answer(run_id: str, question_id: str, text: str, db: Address) -> int:
    with closing(Store(db, create=False)) as store:
        [question] = give_answers(store, run_id, {question_id: text})
        is_driven = store.drivers.is_driven(run_id)
        is_taken = is_driven or question_id not in saved_state(store, run_id).state["questions"]
        resume = command_for("resume", run_id, db, store.require_run(run_id).executor)
    did = "Answered."
    if question.is_approval:
        did = "Approved." if approves(text) else "Not approved: it goes back with your words."
    then = "The run takes it up." if is_taken else f"To go on: {resume}"
    plain_console().print(did, then)
    return 0


def stop(run_id: str, db: Address, *, at_once: bool) -> int:
    console = plain_console()
    with closing(Store(db, create=False)) as store:
        if not store.drivers.of(run_id):  # a bare graph's run has a driver, and no other record
            store.require_run(run_id)
        was_driven = store.drivers.is_driven(run_id)
        if was_driven:
            store.drivers.ask_to_stop(run_id, 2 if at_once else 1)
            driver = store.drivers.of(run_id)[-1:]
            console.print(f"Waiting for {' '.join(map(str, driver)) or 'its driver'}.")
            # A later driver was not asked, and is not waited for.
            while store.drivers.is_driven(run_id) and store.drivers.of(run_id)[-1:] in (driver, []):
                time.sleep(0.05)
        with suppress(RunBusy), store.drivers.lock(run_id):
            if count := store.orders(run_id).call_off():
                console.print(f"Called off {plural(count, 'turn')} that workers still had.")
            for fault in clean_up_dead_drivers(store, run_id):
                console.print(fault)
    console.print(f"Run {run_id} {'has stopped' if was_driven else 'is not being driven'}.")
    return 0


def clean(run_ids: list[str], db: Address, days: float, *, force: bool) -> int:
    if not days >= 0:
        raise InputError("--older-than must be 0 or more")
    console, has_spoken = plain_console(), False
    lines: Iterable[object] = [] if run_ids else clean_up_by_notes()
    if run_ids or db != DEFAULT_DB or DEFAULT_DB.exists():  # runs from Python may have had no db
        lines = chain(lines, _clean_database(run_ids, db, days, force=force))
    for line in lines:
        console.print(printable(str(line)))
        has_spoken = True
    if not has_spoken:
        console.print("There is nothing to clean.")
    return 0


def _clean_database(run_ids: list[str], db: Address, days: float, *, force: bool) -> Iterator[str]:
    """Gives what it does, line by line. Raises `InputError` if a run that was named stays."""
    with closing(Store(db, create=False)) as store:
        named = [store.require_run(run_id) for run_id in run_ids]
        cutoff = time.time() - days * _SECONDS_A_DAY
        old = named or [run for run in store.runs() if run.done_at and run.done_at <= cutoff]
        if not named:
            yield from _tidy_after_kills(store)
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


def _tidy_after_kills(store: Store) -> Iterator[str]:
    cleaned = 0
    for run_id in dict.fromkeys(one.run_id for one in store.drivers.of() if not one.is_elsewhere):
        with suppress(RunBusy), store.drivers.lock(run_id):
            faults = clean_up_dead_drivers(store, run_id)
            cleaned += not faults
            yield from faults
    if cleaned:
        yield f"Removed what was left of {plural(cleaned, 'killed run')}; edits are kept."
