"""The commands that act on a run without driving it. They import none of the user's code."""

import time
from contextlib import closing, suppress

from pydantic import TypeAdapter

from handrail.cli.terminal import command_for, plain_console
from handrail.errors import InputError, RunBusy, plural
from handrail.graph.driving.resuming import give_answers
from handrail.runtime.cleaning import remove_run
from handrail.runtime.leftovers import tidy_after_the_dead
from handrail.state import Question
from handrail.state.questions import approves
from handrail.store import Address, Store
from handrail.store.reading import saved_state, unanswered
from handrail.views import question_in_full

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
            for fault in tidy_after_the_dead(store, run_id):
                console.print(fault)
    console.print(f"Run {run_id} {'has stopped' if was_driven else 'is not being driven'}.")
    return 0


def clean(run_ids: list[str], db: Address, days: float) -> int:
    if not days >= 0:
        raise InputError("--older-than must be 0 or more")
    console = plain_console()
    with closing(Store(db, create=False)) as store:
        named = [store.require_run(run_id) for run_id in dict.fromkeys(run_ids)]
        cutoff = time.time() - days * _SECONDS_A_DAY
        old = named or [run for run in store.runs() if run.done_at and run.done_at <= cutoff]
        tidied = untidy = 0
        driven_here = (each.run_id for each in store.drivers.of() if not each.is_elsewhere)
        for run_id in [] if named else dict.fromkeys(driven_here):
            with suppress(RunBusy), store.drivers.lock(run_id):
                faults = tidy_after_the_dead(store, run_id)
                tidied, untidy = tidied + (not faults), untidy + bool(faults)
                for fault in faults:
                    console.print(fault)
        for run in old:
            remove_run(store, run)
            console.print(f"Removed run {run.run_id}{_WITH_REPOSITORY if run.repo else ''}.")
        if old and not store.drivers.of():
            store.shrink()
    if tidied:
        console.print(f"Removed what was left of {plural(tidied, 'killed run')}; edits are kept.")
    if not (old or tidied or untidy):
        console.print("There is nothing to clean.")
    return 0
