"""Driving a run from the command line."""

import logging
import os
import signal
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console

from handrail.cli.commands import DONE, STOPPED, WAITING
from handrail.cli.flags import InTmux
from handrail.cli.guard import Guard
from handrail.cli.terminal import json_output, plain_console, ways_on
from handrail.cli.visible import Visible
from handrail.errors import InputError
from handrail.graph import Run
from handrail.graph.driving.resuming import Retry
from handrail.remote.session import notices
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.repository import Repository
from handrail.runtime.signals import calling_on_signals
from handrail.spec import Spec, load_spec
from handrail.spec.loading import as_it_is_now
from handrail.state import Json, Limits, Result, RunStatus, StateView
from handrail.state.record import explain
from handrail.store import Address, Store
from handrail.views import summary, watching

_EXIT_CODES = {RunStatus.DONE: DONE, RunStatus.STOPPED: STOPPED, RunStatus.WAITING: WAITING}


def run(
    path: Path,
    agent: str | None,
    objective: str | None,
    db: Address,
    executor: str | None,
    run_id: str | None,
    in_tmux: InTmux | None,
    *,
    as_json: bool,
) -> int:
    with json_output(as_json) as document:
        guard = Guard()
        spec = load_spec(path, agent, objective)
        if spec.lacks:
            raise InputError(f"{path}: {'; and '.join(spec.lacks)}")
        for remark in spec.unused:
            print(f"{path}: {remark}.")
        started = spec.team.start(spec.goal, db, run_id, executor=executor, spec=spec.stored)
        return _report(started, spec, db, executor, guard, document, in_tmux, None)


def resume(
    run_id: str,
    db: Address,
    executor: str | None,
    changes: Json,
    in_tmux: InTmux | None,
    *,
    as_json: bool,
    retry: Retry = False,
    note: str = "",
) -> int:
    try:
        limits = Limits(**changes)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    # Under the lock, so that a second driver is told so before it imports anything.
    with closing(Store(db, create=False)) as store, store.drivers.lock(run_id):
        stored = store.spec_of(run_id)
    if stored is None:
        raise InputError(f"run {run_id!r} was started from Python; resume it with Team.resume")
    with json_output(as_json) as document:
        guard = Guard()
        spec = _spec_it_began_with(stored)
        opened = spec.team.open(run_id, db, limits, retry=retry, note=note, executor=executor)
        lanes = changes.get("max_children")
        return _report(opened, spec, db, executor, guard, document, in_tmux, lanes)


def _spec_it_began_with(stored: Json) -> Spec:
    with suppress(InputError):  # the file may be gone
        if (spec := as_it_is_now(stored)).stored == stored:
            return spec
        print(f"{stored['path']} has changed; the run keeps the spec it began with.")
    return Spec.from_stored(stored)


def drive(
    run: Run, console: Console, guard: Guard | None = None, visible: Visible | None = None
) -> Result:
    """To the end, in view. A signal stops the run so that it can be resumed."""

    def stop() -> None:
        run.stop()
        with suppress(OSError):  # the terminal may be gone; and a handler must take no lock
            os.write(2, b"" if caught[1:] else b"\nStopping. Another Ctrl-C ends the turns now.\n")

    notices.addHandler(logging.NullHandler())  # the ledger has them too, and is shown
    insisted_on = (signal.SIGINT, signal.SIGTERM)
    with (
        visible.showing(run, console) if visible else nullcontext() as in_panes,
        calling_on_signals(stop, insisted_on) as caught,
        watching(console, live=not (visible and visible.attaches)) as show,
        guard.under_view() if guard else nullcontext(),
    ):

        def watch(view: StateView) -> None:
            if in_panes:
                in_panes(view)
            show(view)

        result = run.finish(watch)
    console.print()
    for line in summary(result):
        console.print(line)
    return result


def _report(
    run: Run,
    spec: Spec,
    db: Address,
    executor: str | None,
    guard: Guard,
    document: TextIO | None,
    in_tmux: InTmux | None,
    max_children: int | None,
) -> int:
    guard.hide_keys_of(role.agent for role in spec.team.roles)
    console = plain_console(guard.terminal)
    visible = None
    if in_tmux and in_tmux != InTmux():
        visible = Visible(in_tmux, spec, run.run_id, db, max_children, guard)
    result = drive(run, console, guard, visible)
    if spec.team.workspace:
        with suppress(InputError, WorkspaceError, OSError):
            repository = Repository(spec.team.workspace.repo, run.run_id)
            if repository.kept():
                console.print(f"Edits that did not land: git for-each-ref {repository.kept_under}")
    tasks = result.tasks.values()
    for line in ways_on(result.run_id, result.reason, result.questions, tasks, db, executor):
        console.print(line)
    if document:
        print(result.model_dump_json(ensure_ascii=True), file=document)
    return _EXIT_CODES[result.status]
