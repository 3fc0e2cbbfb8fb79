"""The commands that read a run: status, log and report. They import none of the user's code."""

import errno
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import cast

from rich.console import Console
from rich.text import Text

from handrail.address import Address, PostgresUrl, address_of, beside
from handrail.cli.flags import DEFAULT_DB
from handrail.cli.terminal import plain_console, ways_on
from handrail.collector import collector_paused
from handrail.errors import InputError, unknown
from handrail.models import Entry, Json, RunReason
from handrail.reducers.merging import deep_merge
from handrail.state import Draft, StateView
from handrail.state.roster import EMPTY_ROSTER
from handrail.store import Store
from handrail.store.files import PRIVATE_FILE, is_part_of_a_database, make_room_for, write_whole
from handrail.store.store import opened_state, saved_state
from handrail.views.report import report as page
from handrail.views.snapshot import Snapshot
from handrail.views.status import HandoffStatus, as_json, for_a_lane, handoffs, status_lines
from handrail.views.summary import Outcome
from handrail.views.text import entry_line

_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Reading:
    state: Snapshot
    outcome: Outcome
    handoffs: list[HandoffStatus]
    ways_on: list[str]

    def lines(self) -> list[Text]:
        return [*status_lines(self.state, self.outcome, self.handoffs), *map(Text, self.ways_on)]


def status(run_id: str | None, db: Address | None, *, wants_json: bool, watch: bool) -> int:
    own_db = address_of(named) if (named := os.environ.get("HANDRAIL_DB")) else None
    if db and address_of(db) == own_db:
        db = own_db if isinstance(own_db, PostgresUrl) else db  # which has the password
    if turn := _turn_around(run_id, db, own_db):
        return _for_a_lane(*turn)
    if watch and (wants_json or run_id is None):
        raise InputError("--watch takes a run, and no --json")
    with closing(Store(db := db or DEFAULT_DB, read_only=True)) as store:
        if run_id is None:
            return _list_runs(store, wants_json=wants_json)
        if watch:
            return _watch(store, run_id, db, plain_console())
        read = standing_of(store, run_id, db)
    if wants_json:
        print(json.dumps(as_json(read.state, read.outcome, read.handoffs)))
    else:
        plain_console().print(Text("\n").join(read.lines()))
    return 0


def _turn_around(
    run_id: str | None, db: Address | None, own_db: Address | None
) -> tuple[Address, str, str] | None:
    """The database, the run and the lease of the turn that asks, unless it names another run."""
    own_run, _, lease_id = os.environ.get("HANDRAIL_TURN_ID", "").partition("/")
    if not lease_id or run_id not in (None, own_run) or (db and address_of(db) != own_db):
        return None
    if not own_db:
        raise InputError(f"run {own_run!r} has no database; its envelope has the frontier")
    return own_db, own_run, lease_id


def _for_a_lane(db: Address, run_id: str, lease_id: str) -> int:
    with closing(Store(db, read_only=True)) as store:
        view = _with_whole_bill(store, run_id, _latest_state(store, run_id))
    if (lease := view.leases.get(lease_id)) is None:
        raise InputError(f"the turn {lease_id!r} of run {run_id!r} is over")
    outcome = Outcome.of(view, "running")
    print(json.dumps(for_a_lane(view, outcome, lease, handoffs(view, [lease_id]))))
    return 0


def _watch(store: Store, run_id: str, db: Address, console: Console) -> int:
    """Until it is driven no more."""
    while not console.quiet:
        began, read = time.monotonic(), standing_of(store, run_id, db)
        lines = [part for line in read.lines() for part in line.wrap(console, console.width)]
        if console.is_terminal and len(lines) >= console.height:
            lines[max(console.height - 1, 1) :] = [Text("...", "dim")]
        with console:  # in one write, so that it does not flicker
            console.clear()
            console.print(Text("\n").join(lines), end="")
        if read.outcome.status != "running":
            console.print(end="\n" * (len(lines) < console.height))
            break
        took = time.monotonic() - began  # a large run is slow to load
        time.sleep(max(_SECONDS_BETWEEN_LOOKS, 3 * took))
    return 0


@collector_paused()
def standing_of(store: Store, run_id: str, db: Address) -> Reading:
    is_driven = store.drivers.is_driven(run_id)
    view = _with_whole_bill(store, run_id, _latest_state(store, run_id))
    state = Snapshot(view, EMPTY_ROSTER)
    outcome = Outcome.of(view, "running" if is_driven else "interrupted")
    reason = RunReason.CANCELLED if outcome.status == "interrupted" else outcome.reason
    failed, executor = map(state.result_of, view.failures()), store.require_run(run_id).executor
    ways = list(ways_on(run_id, reason, state.questions, failed, db, executor))
    if is_driven or store.spec_of(run_id) is None:  # only a spec's run resumes from the shell
        ways = ways[: bool(state.questions)]
    begun = {*filter(store.journal(run_id).has_begun, view.leases)}
    return Reading(state, outcome, handoffs(view, begun), ways)


def _with_whole_bill(store: Store, run_id: str, view: StateView) -> StateView:
    """The journal is ahead of the graph by what running turns have been charged, and by time."""
    draft, journal = Draft(view.state), store.journal(run_id)
    draft.book(journal.charges(after=view.state["last_charge"]))
    if view.state["phase"] != "over":
        draft.merge("spend", {"seconds": max(view.spend.seconds, journal.seconds())})
    writes = draft.update()
    billed = {
        key: deep_merge(cast(Json, view.state)[key], writes.get(key, {}))
        for key in ("spend", "frontier", "tallies")
    }
    return StateView({**view.state, **billed})


def _list_runs(store: Store, *, wants_json: bool) -> int:
    listed: list[Json] = []
    for run in store.runs():
        kind = (store.checkpoints.last_entry(run.run_id) or {}).get("kind")
        ended = kind if kind in ("done", "stopped", "waiting") else "interrupted"
        is_driven = store.drivers.is_driven(run.run_id)
        listed.append({"run_id": run.run_id, "status": "running" if is_driven else ended})
    lines = [f"{each['status']:<12}{each['run_id']}" for each in listed] or ["There is no run."]
    plain_console().print(json.dumps(listed) if wants_json else "\n".join(lines))
    return 0


_SECONDS_BETWEEN_POLLS = 0.25
_NO_WRITE_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)


def log(run_id: str, db: Address, task_id: str | None, *, follow: bool, wants_json: bool) -> int:
    console, comma = plain_console(), ""
    with closing(Store(db, read_only=True)) as store:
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


def report(run_id: str, db: Address, output: Path | None) -> int:
    with closing(Store(db, read_only=True)) as store:
        read = standing_of(store, run_id, db)
    path = output or beside(db, f"{run_id}.html")
    if path.is_dir() or is_part_of_a_database(path):
        raise InputError(f"--output must name a file for the page, and {path} is not one")
    content = page(read.state, read.outcome, read.ways_on).encode(errors="replace")
    try:
        make_room_for(path)
        write_whole(path, content, PRIVATE_FILE)
    except OSError as error:
        if output or error.errno not in _NO_WRITE_ACCESS:
            raise
        path = Path(mkdtemp(prefix="handrail-report-"), path.name)
        write_whole(path, content, PRIVATE_FILE)
    plain_console().print(str(path))
    return 0


def _entries(store: Store, run_id: str, *, follow: bool) -> Iterator[Entry]:
    after = 0
    while True:
        # Asked first, so that what a driver writes as it lets go is still read.
        goes_on = follow and store.drivers.is_driven(run_id)
        after, entries = store.checkpoints.ledger(run_id, after)
        yield from map(Entry.model_validate, entries)
        if not goes_on:
            return
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _latest_state(store: Store, run_id: str) -> StateView:
    store.require_run(run_id)
    return opened_state(store, run_id, store.checkpoints.latest(run_id))
