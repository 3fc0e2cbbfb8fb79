"""The commands that read a run, even while it is driven. They import none of the user's code."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from handrail.cli.terminal import plain_console, ways_on
from handrail.errors import InputError, unknown
from handrail.graph.stored import NOBODY, saved_state, state_at
from handrail.state import Entry, Json, RunReason, Snapshot, StateView, Usage
from handrail.store import Store
from handrail.views.report import report as page
from handrail.views.standing import Outcome
from handrail.views.status import as_json, status_lines
from handrail.views.text import entry_line

_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True)
class _Reading:
    state: Snapshot
    outcome: Outcome
    ways_on: list[str]


def status(run_id: str | None, db: Path, *, wants_json: bool) -> int:
    with closing(Store(db, create=False)) as store:
        if run_id is None:
            return _list_runs(store, wants_json=wants_json)
        read = _read(store, run_id, db)
    if wants_json:
        print(json.dumps(as_json(read.state, read.outcome)))
        return 0
    console = plain_console()
    for line in [*status_lines(read.state, read.outcome), *read.ways_on]:
        console.print(line)
    return 0


def log(run_id: str, db: Path, task_id: str | None, *, follow: bool, wants_json: bool) -> int:
    console, comma = plain_console(), ""
    with closing(Store(db, create=False)) as store:
        store.require_run(run_id)
        if task_id and not follow:
            known = saved_state(store, run_id).state.get("tasks", {})
            if task_id not in known:
                raise InputError(unknown("task", task_id, known))
        if wants_json:
            console.print("[", end="")
        for entry in _entries(store, run_id, follow=follow):
            if task_id in (None, entry.task_id):
                line = entry.model_dump_json(ensure_ascii=True) if wants_json else None
                console.print(f"{comma}{line}" if line else entry_line(entry))
                comma = ","
            if console.quiet:
                break
    if wants_json:
        console.print("]")
    return 0


def report(run_id: str, db: Path, output: Path | None) -> int:
    with closing(Store(db, create=False)) as store:
        read = _read(store, run_id, db)
    path = output or db.with_name(f"{run_id}.html")
    if path.is_dir() or (path.exists() and path.samefile(db)):
        raise InputError(f"--output must name a file for the page, and {path} is not one")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page(read.state, read.outcome, read.ways_on), encoding="utf-8")
    plain_console().print(str(path))
    return 0


def _read(store: Store, run_id: str, db: Path) -> _Reading:
    is_driven = store.drivers.is_driven(run_id)
    view = _with_whole_bill(store, run_id, state_at(store, run_id, -1))
    state, outcome = (
        Snapshot(view, NOBODY),
        Outcome.of(view, "running" if is_driven else "interrupted"),
    )
    reason = RunReason.CANCELLED if outcome.status == "interrupted" else outcome.reason
    ways = list(ways_on(run_id, reason, state, db))
    if is_driven or store.origin(run_id)[1] is None:  # only a spec's run resumes from the shell
        ways = ways[: bool(state.questions)]
    return _Reading(state, outcome, ways)


def _with_whole_bill(store: Store, run_id: str, view: StateView) -> StateView:
    """The journal is ahead of the graph by what running turns have been charged."""
    charges = store.journal(run_id).charges(after=view.state["last_charge"])
    total = sum((charge.usage for charge in charges), Usage() + view.spend)
    return StateView({**view.state, "spend": view.state["spend"] | total.model_dump()})


def _list_runs(store: Store, *, wants_json: bool) -> int:
    listed: list[Json] = []
    for run in store.runs():
        written = store.saver.writes_to(run.run_id, "ledger")
        kinds = [entry["kind"] for write in written for entry in write.value]
        ended = (
            kinds[-1] if kinds and kinds[-1] in ("done", "stopped", "waiting") else "interrupted"
        )
        is_driven = store.drivers.is_driven(run.run_id)
        listed.append({"run_id": run.run_id, "status": "running" if is_driven else ended})
    lines = [f"{each['status']:<12}{each['run_id']}" for each in listed] or ["There is no run."]
    plain_console().print(json.dumps(listed) if wants_json else "\n".join(lines))
    return 0


def _entries(store: Store, run_id: str, *, follow: bool) -> Iterator[Entry]:
    after = 0
    while True:
        # Asked first, so that what a driver writes as it lets go is still read.
        goes_on = follow and store.drivers.is_driven(run_id)
        for write in store.saver.writes_to(run_id, "ledger", after):
            after = write.number
            yield from map(Entry.model_validate, write.value)
        if not goes_on:
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)
