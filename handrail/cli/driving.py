"""Driving a run from the command line."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console

from handrail.cli.commands import DEFAULT_DB
from handrail.errors import InputError
from handrail.graph import Run
from handrail.spec import Spec, load_spec
from handrail.state import Json, Limits, Result, RunReason, RunStatus, StateView
from handrail.state.record import explain
from handrail.store import Store
from handrail.views import summary, watching


def run(path: Path, db: Path, run_id: str | None, *, as_json: bool) -> int:
    with _json_output(as_json) as document:
        spec = load_spec(path)
        return _report(spec.team.start(spec.goal, db, run_id, spec=spec.stored), db, document)


def resume(run_id: str, db: Path, changes: Json, *, as_json: bool) -> int:
    try:
        limits = Limits(**changes)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    with closing(Store(db, create=False)) as store:
        stored = store.spec(run_id)
    if stored is None:
        raise InputError(f"run {run_id!r} was started from Python; resume it with Team.resume")
    with _json_output(as_json) as document:
        with suppress(InputError):  # the file may be gone
            if load_spec(stored["path"]).stored != stored:
                print(f"{stored['path']} has changed; the run keeps the spec it began with.")
        return _report(Spec.from_stored(stored).team.open(run_id, db, limits), db, document)


def drive(run: Run, console: Console) -> Result:
    """To the end, in view. Ctrl-C or SIGTERM stops the run so that it can be resumed."""
    has_begun = False

    def stop(*_: object) -> None:
        if not has_begun:  # still in the setup, say, where there is nothing to wind up
            raise KeyboardInterrupt
        run.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with watching(console) as show:

        def watch(view: StateView) -> None:
            nonlocal has_begun
            has_begun = True
            show(view)

        result = run.finish(watch)
    console.print()
    for line in summary(result):
        console.print(line, soft_wrap=True)
    return result


def _report(run: Run, db: Path, document: TextIO | None) -> int:
    console = Console(highlight=False, markup=False, emoji=False)
    result = drive(run, console)
    if command := _way_on(result, db):
        console.print(f"To go on: {command}", soft_wrap=True)
    if document:
        print(result.model_dump_json(), file=document)
    return 0 if result.status == RunStatus.DONE else 1


def _way_on(result: Result, db: Path) -> str | None:
    """The command that would get further, if one would."""
    reasons = {result.reason, *(task.reason for task in result.tasks.values())}
    caps = sorted(reason for reason in reasons if reason and reason in Limits.model_fields)
    if not caps and result.reason not in (RunReason.CANCELLED, RunReason.WORKSPACE):
        return None
    words = ["handrail", "resume", result.run_id, *(["--db", str(db)] if db != DEFAULT_DB else [])]
    return " ".join([shlex.join(words), *(f"--{cap.replace('_', '-')} MORE" for cap in caps)])


@contextmanager
def _json_output(wanted: bool) -> Iterator[TextIO | None]:
    """Keep standard output for one document. All else, agents' prints too, goes to stderr."""
    if not wanted:
        yield None
        return
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as document:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        yield document
