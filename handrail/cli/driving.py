"""Driving a run from the command line."""

import os
import signal
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console

from handrail.cli.commands import DONE, STOPPED, WAITING
from handrail.cli.terminal import json_output, plain_console, ways_on
from handrail.errors import InputError
from handrail.graph import Run
from handrail.graph.resuming import Retry
from handrail.runtime.git import WorkspaceError
from handrail.runtime.repository import Repository
from handrail.runtime.signals import calling_on_signals
from handrail.spec import Spec, load_spec
from handrail.state import Json, Limits, Result, RunStatus
from handrail.state.record import explain
from handrail.store import Store
from handrail.views import summary, watching

_EXIT_CODES = {RunStatus.DONE: DONE, RunStatus.STOPPED: STOPPED, RunStatus.WAITING: WAITING}


def run(path: Path, db: Path, run_id: str | None, *, as_json: bool) -> int:
    with json_output(as_json) as document:
        spec = load_spec(path)
        started = spec.team.start(spec.goal, db, run_id, spec=spec.stored)
        return _report(started, spec, db, document)


def resume(
    run_id: str, db: Path, changes: Json, *, as_json: bool, retry: Retry = False, note: str = ""
) -> int:
    try:
        limits = Limits(**changes)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    # Under the lock, so that a second driver is told so before it imports anything.
    with closing(Store(db, create=False)) as store, store.drivers.lock(run_id):
        _, stored = store.origin(run_id)
    if stored is None:
        raise InputError(f"run {run_id!r} was started from Python; resume it with Team.resume")
    with json_output(as_json) as document:
        with suppress(InputError):  # the file may be gone
            if load_spec(stored["path"]).stored != stored:
                print(f"{stored['path']} has changed; the run keeps the spec it began with.")
        spec = Spec.from_stored(stored)
        opened = spec.team.open(run_id, db, limits, retry=retry, note=note)
        return _report(opened, spec, db, document)


def drive(run: Run, console: Console) -> Result:
    """To the end, in view. A signal stops the run so that it can be resumed."""

    def stop() -> None:
        run.stop()
        with suppress(OSError):  # the terminal may be gone; and a handler must take no lock
            os.write(2, b"" if caught[1:] else b"\nStopping. Another Ctrl-C ends the turns now.\n")

    insisted_on = (signal.SIGINT, signal.SIGTERM)
    with calling_on_signals(stop, insisted_on) as caught, watching(console) as show:
        result = run.finish(show)
    console.print()
    for line in summary(result):
        console.print(line)
    return result


def _report(run: Run, spec: Spec, db: Path, document: TextIO | None) -> int:
    console = plain_console()
    result = drive(run, console)
    if spec.team.workspace:
        with suppress(InputError, WorkspaceError, OSError):
            repository = Repository(spec.team.workspace.repo, run.run_id)
            if repository.kept():
                console.print(f"Edits that did not land: git for-each-ref {repository.kept_under}")
    for line in ways_on(result.run_id, result.reason, result, db):
        console.print(line)
    if document:
        print(result.model_dump_json(ensure_ascii=True), file=document)
    return _EXIT_CODES[result.status]
