"""The commands that read a run: status, log, show and report.

They import neither the user's code nor LangGraph, so they are safe and start quickly.
"""

import errno
import gc
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import cast

from rich.text import Text

from handrail.address import Address, PostgresUrl, address_of, beside
from handrail.cli.flags import DEFAULT_DB
from handrail.cli.terminal import command_for, next_calls, next_commands, plain_console
from handrail.engine.handoffs import stored_handoffs
from handrail.errors import InputError, unknown
from handrail.models import CallRecord, CheckRun, Entry, Json, Limits, RunReason
from handrail.reducers.merging import deep_merge
from handrail.state import Draft, StateView
from handrail.state.graph_log import START
from handrail.state.handoffs import turn_id
from handrail.state.roster import EMPTY_ROSTER
from handrail.store import Store
from handrail.store.files import (
    PRIVATE_FILE,
    is_part_of_a_database,
    make_parent_folder,
    write_atomically,
)
from handrail.store.store import last_on_finish, opened_state, saved_state
from handrail.views.attempts import jobs_of, task_json, task_lines
from handrail.views.calls import Calls
from handrail.views.graph_run import GraphRun
from handrail.views.graph_text import graph_status_json, graph_status_lines, node_json, node_lines
from handrail.views.snapshot import Snapshot
from handrail.views.status import HandoffStatus, handoffs, status_json, status_lines, turn_json
from handrail.views.summary import Outcome
from handrail.views.text import cause_lines, entry_line

_WATCH_SECONDS, _FOLLOW_SECONDS = 0.5, 0.25
_NO_WRITE_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)
_ANSWERED = Outcome("waiting", None, "every question has an answer, which the run has yet to use")


@contextmanager
def _opened(db: Address, *, brief: bool = False) -> Iterator[Store]:
    with closing(Store(db, read_only=True, brief=brief)) as store:
        yield store
    gc.freeze()  # or Python would look for garbage as it exits, which adds a tenth to the time


def status(run_id: str | None, db: Address | None, *, as_json: bool, watch: bool) -> None:
    # An agent's environment names its turn and its database.
    env_run, _, lease_id = os.environ.get("HANDRAIL_TURN_ID", "").partition("/")
    env_db = address_of(named) if (named := os.environ.get("HANDRAIL_DB")) else None
    names_other_db = db is not None and address_of(db) != env_db
    if lease_id and run_id in (None, env_run) and not names_other_db:
        _print_turn_status(env_db, env_run, lease_id)
        return
    if watch and (as_json or run_id is None):
        raise InputError("--watch needs a run's id, and cannot be used with --json")
    if db and not names_other_db and isinstance(env_db, PostgresUrl):
        db = env_db  # the same database, but with its password
    with _opened(db := db or DEFAULT_DB, brief=True) as store:
        if run_id is None:
            _list_runs(store, as_json=as_json)
        elif watch:
            _watch(store, run_id, db)
        elif as_json:
            print(json.dumps(_read_run(store, run_id, db).json()))
        else:
            plain_console().print(Text("\n").join(_read_run(store, run_id, db).lines()))


def _print_turn_status(db: Address | None, run_id: str, lease_id: str) -> None:
    if db is None:
        raise InputError(f"run {run_id!r} has no database; read `frontier` in the turn's input")
    with _opened(db, brief=True) as store:
        view = _current_state(store, run_id)
    wanted, leases = f"{run_id}/{lease_id}", view.leases.values()
    lease = next((each for each in leases if turn_id(run_id, view, each) == wanted), None)
    if lease is None:
        raise InputError(f"the turn {lease_id!r} of run {run_id!r} is over")
    outcome = Outcome.of(view, "running")
    print(json.dumps(turn_json(view, outcome, lease, handoffs(view, [lease.id]))))


def _list_runs(store: Store, *, as_json: bool) -> None:
    runs: list[Json] = []
    for run in store.runs():
        kind = (store.checkpoints.last_entry(run.run_id) or {}).get("kind")
        ended = kind if kind in ("done", "stopped", "waiting") else "interrupted"
        is_driven = store.drivers.is_driven(run.run_id)
        runs.append({"run_id": run.run_id, "status": "running" if is_driven else ended})
    lines = [f"{run['status']:<12}{run['run_id']}" for run in runs] or ["There are no runs."]
    plain_console().print(json.dumps(runs) if as_json else "\n".join(lines))


def _watch(store: Store, run_id: str, db: Address) -> None:
    """Redraw the status until the run is not running, or the output is closed."""
    console = plain_console()
    while not console.quiet:
        began, run = time.monotonic(), _read_run(store, run_id, db)
        lines = [part for line in run.lines() for part in line.wrap(console, console.width)]
        if console.is_terminal and len(lines) >= console.height:
            lines[max(console.height - 1, 1) :] = [Text("...", "dim")]
        with console:  # one write, so that the screen does not flicker
            console.clear()
            console.print(Text("\n").join(lines), end="")
        if run.outcome.status != "running":
            console.print(end="\n" * (len(lines) < console.height))
            break
        took = time.monotonic() - began  # a large run is slow to load, so redraw it less often
        time.sleep(max(_WATCH_SECONDS, 3 * took))


def log(run_id: str, db: Address, task_id: str | None, *, follow: bool, as_json: bool) -> None:
    console, comma = plain_console(), ""
    with _opened(db) as store:
        is_workflow = store.is_workflow(run_id)
        if task_id and is_workflow:
            raise InputError(
                f"run {run_id!r} is a workflow's, so it has no tasks. For the steps of one node, "
                f"use: {command_for('show', run_id, db)} NODE"
            )
        if task_id and not follow:  # a run that is followed may yet add the task
            known = saved_state(store, run_id).state.get("tasks", {})
            if task_id not in known:
                raise InputError(unknown("task", task_id, known))
        if as_json:
            console.print("[", end="")
        for at, entry in _entries(store, run_id, follow=follow):
            if task_id in (None, entry.task_id):
                line = entry.model_dump_json(ensure_ascii=True) if as_json else None
                text = entry_line(entry, at, with_subject=not is_workflow)
                console.print(f"{comma}{line}" if line else text)
                comma = ","
            if console.quiet:
                break
    if as_json:
        console.print("]")


def _entries(store: Store, run_id: str, *, follow: bool) -> Iterator[tuple[datetime, Entry]]:
    after = 0
    while True:
        # Ask before reading, so that the last entries of a driver that exits are not missed.
        expects_more = follow and store.drivers.is_driven(run_id)
        after, entries = store.checkpoints.ledger(run_id, after)
        yield from ((at, Entry.model_validate(entry)) for at, entry in entries)
        if not expects_more:
            return
        time.sleep(_FOLLOW_SECONDS)


def show(run_id: str, task_id: str, db: Address, *, with_calls: bool, as_json: bool) -> None:
    with _opened(db) as store:
        view = _current_state(store, run_id)
        if view.is_workflow:
            _show_node(store, run_id, view, task_id, with_calls=with_calls, as_json=as_json)
            return
        if task_id not in view.state["tasks"]:
            raise InputError(f"run {run_id!r}: {unknown('task', task_id, view.state['tasks'])}")
        told, calls_of = stored_handoffs(store, run_id, task_id), partial(_records, store, run_id)
        state, jobs = Snapshot(view, EMPTY_ROSTER), list(jobs_of(view, task_id, told, calls_of))
        if as_json:
            print(json.dumps(task_json(state, task_id, jobs, with_calls=with_calls)))
            return
        console = plain_console()
        for line in task_lines(state, task_id, jobs, with_calls=with_calls):
            console.print(line)


def _show_node(
    store: Store, run_id: str, view: StateView, name: str, *, with_calls: bool, as_json: bool
) -> None:
    run, outcome = GraphRun(view), Outcome.of(view, "interrupted")
    if name not in (known := dict.fromkeys([*run.counts, *run.next_nodes, START])):
        raise InputError(f"run {run_id!r}: {unknown('node', name, known)}")
    records = store.calls(run_id).all()
    if as_json:
        print(json.dumps(node_json(run, name, records, with_calls=with_calls)))
    else:
        lines = list(node_lines(run, name, records, with_calls=with_calls))
        if outcome.reason == RunReason.NODE_FAILED and name in run.next_nodes:
            lines += [Text(), Text("\n".join(cause_lines(outcome.detail)), "red")]
        plain_console().print(Text("\n").join(lines))


def _records(store: Store, run_id: str, lease_id: str) -> list[CallRecord]:
    return store.calls(run_id).of_turns([lease_id])


def _calls(store: Store, run_id: str, lease_id: str) -> Calls:
    return Calls(partial(_records, store, run_id, lease_id))


def report(run_id: str, db: Address, output: Path | None, *, as_markdown: bool = False) -> None:
    """Write the report. If its default folder is read-only, use a temporary folder."""
    # The other commands start sooner without git's helpers and Jinja.
    from handrail.engine.base_branch import review_of
    from handrail.views.markdown import markdown_report
    from handrail.views.report import render_graph_report, render_report

    with _opened(db) as store:
        run = _read_run(store, run_id, db)
        review = review_of(view := run.state.view, run.repo)
        if as_markdown and output is None:
            plain_console().print(markdown_report(review, run.outcome), end="")
            return
        path = output or beside(db, f"{run_id}.html")
        if path.is_dir() or is_part_of_a_database(path):
            raise InputError(f"{path} is a folder or part of a database; give another --output")
        shown = run.state, run.outcome, run.commands
        if as_markdown:
            page = markdown_report(review, run.outcome)
        elif view.is_workflow:
            page = render_graph_report(*shown, store.calls(run_id).all(), run.show_command)
        else:
            page = render_report(*shown, review, partial(_calls, store, run_id), run.show_command)
    content = page.encode(errors="replace")
    try:
        make_parent_folder(path)
        write_atomically(path, content, PRIVATE_FILE)
    except OSError as error:
        if output or error.errno not in _NO_WRITE_ACCESS:
            raise
        path = Path(mkdtemp(prefix="handrail-report-"), path.name)
        write_atomically(path, content, PRIVATE_FILE)
    plain_console().print(str(path))


@dataclass(frozen=True)
class _RunView:
    """What `status` and `report` show about a run."""

    state: Snapshot
    outcome: Outcome
    handoffs: list[HandoffStatus]
    commands: list[tuple[str, str]]
    show_command: str
    on_finish: CheckRun | None
    repo: Path | None = None

    def lines(self) -> list[Text]:
        hints = [Text(f"{label}: {command}") for label, command in self.commands]
        if (ran := self.on_finish) and not ran.passed:
            failure = cause_lines(f"on_finish {ran.ending}.\n{ran.output}")
            hints.insert(0, Text("\n  ".join(failure), "red"))
        if self.state.view.is_workflow:
            return [*graph_status_lines(self.state, self.outcome), *hints]
        lines = list(status_lines(self.state, self.outcome, self.handoffs))
        if self.repo:  # other runs need none of git's helpers
            from handrail.engine.base_branch import moved_branch

            if moved := moved_branch(self.state.view, self.repo):
                lines.append(Text(moved, "yellow"))
        if self.state.view.failures():
            lines.append(Text(f"To see each attempt: {self.show_command} TASK"))
        return [*lines, *hints]

    def json(self) -> Json:
        if self.state.view.is_workflow:
            return graph_status_json(self.state, self.outcome)
        return status_json(self.state, self.outcome, self.handoffs)


def _read_run(store: Store, run_id: str, db: Address) -> _RunView:
    is_driven = store.drivers.is_driven(run_id)
    view, stored = _current_state(store, run_id), store.require_run(run_id)
    outcome = Outcome.of(view, "running" if is_driven else "interrupted")
    answered = store.journal(run_id).answers(view.state["questions"])
    if answered:  # they leave the state only when a driver takes the answers up
        asked = {key: each for key, each in view.state["questions"].items() if key not in answered}
        view = StateView({**view.state, "questions": asked})
        outcome = outcome if asked or outcome.status != "waiting" else _ANSWERED
    state = Snapshot(view, EMPTY_ROSTER)
    # A plain resume continues a new fork, a killed run, and one with input to take up.
    has_input = answered or store.steering(run_id).amendment(view)
    is_ready = outcome.status in ("interrupted", "paused") or (
        has_input and outcome.reason not in Limits.model_fields
    )
    reason = RunReason.CANCELLED if is_ready else outcome.reason
    failed, executor = map(state.result_of, view.failures()), stored.executor
    if view.is_workflow:
        commands = list(next_calls(run_id, view, reason, state.questions, db, executor))
    else:
        commands = list(next_commands(run_id, reason, state.questions, failed, db, executor))
    if is_driven or not (view.is_workflow or store.spec_of(run_id)):  # it can only be answered
        commands = commands[:1] if state.questions else []
    show_command, on_finish = command_for("show", run_id, db), last_on_finish(store, view)
    if on_finish and not on_finish.passed and store.spec_of(run_id):
        commands.append(("To run on_finish again", command_for("resume", run_id, db)))
    if view.is_workflow:
        return _RunView(state, outcome, [], commands, show_command, on_finish)
    begun = {*filter(store.journal(run_id).has_begun, view.leases)}
    repo = Path(stored.repo) if stored.repo else None
    return _RunView(state, outcome, handoffs(view, begun), commands, show_command, on_finish, repo)


def _current_state(store: Store, run_id: str) -> StateView:
    """Return the latest saved state, plus the charges and time that only the journal has yet."""
    store.require_run(run_id)
    view = opened_state(store, run_id, store.checkpoints.latest(run_id))
    draft, journal = Draft(view.state), store.journal(run_id)
    charges = journal.charges(after=view.state["last_charge"])
    charges += [] if store.drivers.is_driven(run_id) else journal.abandoned()
    draft.book(charges)
    if view.state["phase"] != "over":
        draft.merge("spend", {"seconds": max(view.spend.seconds, journal.seconds())})
    writes = draft.update()
    billed = {
        key: deep_merge(cast(Json, view.state)[key], writes.get(key, {}))
        for key in ("spend", "frontier", "tallies")
    }
    *earlier, last = cast(list[Json], view.state["arrivals"])  # spend by role is read from these
    last = last | {"charges": [*last.get("charges", ()), *(each.to_json() for each in charges)]}
    return StateView({**view.state, **billed, "arrivals": [*earlier, last]})
