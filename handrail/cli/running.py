"""The commands that run agents or replay them: run, resume, retry, worker, demo and replay."""

import logging
import os
import shlex
import signal
import tempfile
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console

from handrail.address import Address
from handrail.cli.flags import DONE, STOPPED, WAITING, InTmux
from handrail.cli.terminal import OutputFilter, json_output, plain_console, ways_on
from handrail.cli.tmux import TmuxRun
from handrail.demo.project import make_project
from handrail.engine.resume import Retry
from handrail.engine.run import Run
from handrail.engine.team import Team
from handrail.errors import InputError, plural, printable
from handrail.models import Goal, Json, Limits, RunStatus, TaskStatus
from handrail.models.base import explain
from handrail.remote.session import notices
from handrail.remote.worker import log
from handrail.runtime.playback import ENDS_HERE
from handrail.spec import Spec, load_spec
from handrail.spec.loading import as_it_is_now, load_team
from handrail.spec.roles import imported
from handrail.state import StateView
from handrail.store import Store
from handrail.store.store import names_a_file
from handrail.threads import calling_on_signals
from handrail.views.progress import watching
from handrail.views.snapshot import Result
from handrail.views.summary import summary
from handrail.workspace.git import WorkspaceError, git, line
from handrail.workspace.repository import Repository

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
        guard = OutputFilter()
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
        guard = OutputFilter()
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
    run: Run, console: Console, guard: OutputFilter | None = None, visible: TmuxRun | None = None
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
    for hint in summary(result):
        console.print(hint)
    return result


def _report(
    run: Run,
    spec: Spec,
    db: Address,
    executor: str | None,
    guard: OutputFilter,
    document: TextIO | None,
    in_tmux: InTmux | None,
    max_children: int | None,
) -> int:
    guard.hide_keys_of(role.agent for role in spec.team.roles)
    console = plain_console(guard.terminal)
    visible = None
    if in_tmux and in_tmux != InTmux():
        visible = TmuxRun(in_tmux, spec, run.run_id, db, max_children, guard)
    result = drive(run, console, guard, visible)
    if spec.team.workspace:
        with suppress(InputError, WorkspaceError, OSError):
            repository = Repository(spec.team.workspace.repo, run.run_id)
            if repository.kept():
                console.print(f"Edits that did not land: git for-each-ref {repository.kept_under}")
    tasks = result.tasks.values()
    for hint in ways_on(result.run_id, result.reason, result.questions, tasks, db, executor):
        console.print(hint)
    if document:
        print(result.model_dump_json(ensure_ascii=True), file=document)
    return _EXIT_CODES[result.status]


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')} {printable(record.getMessage())}"


def worker(
    spec: Path, agent: str | None, db: Address, executor: str, concurrency: int, queues: list[str]
) -> int:
    guard = OutputFilter()
    team = load_team(spec, agent)
    guard.hide_keys_of(role.agent for role in team.roles)
    serving = team.worker(db, executor, concurrency=concurrency, task_queues=queues)
    (handler := logging.StreamHandler()).setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    with calling_on_signals(serving.stop, insist_on=(signal.SIGINT, signal.SIGTERM)):
        serving.run()
    return 0


_INTRODUCTION = """\
A small git project with five bugs is in {repo}.
Four lanes will repair it. The searcher tries small edits to the syntax tree against the tests.
Watch for two troublemakers: the cheat, who first deletes an assertion, and two roles that only
pass a task back and forth.
"""


def demo(folder: Path | None) -> int:
    home = (folder or Path(tempfile.mkdtemp(prefix="handrail-demo-"))).absolute()
    if home.exists() and (not home.is_dir() or any(home.iterdir())):
        raise InputError(f"{home} is not an empty folder")
    path = make_project(home)
    spec = load_spec(path)
    assert spec.team.workspace is not None
    repo = spec.team.workspace.repo
    console = plain_console()
    console.print(_INTRODUCTION.format(repo=repo))
    run = spec.team.start(spec.goal, home / ".handrail/runs.db", "demo", spec=spec.stored)
    result = drive(run, console)

    arguments = ["log", "--reverse", "--oneline", "--patch", "--unified=0", f"..{result.branch}"]
    console.print(f"\n$ {shlex.join(['git', '-C', str(repo), *arguments])}", style="dim")
    for text in line(git(repo, *arguments, "--no-color", "--no-ext-diff")).splitlines():
        if not text.startswith(("diff ", "index ", "--- ", "+++ ", "@@")):
            console.print(text, style={"+": "green", "-": "red"}.get(text[:1], "bold"))
    console.print(f"\nThe loop was stopped, so the run is not `done`. Its spec is {path}.")
    repairs = [result.tasks[task.id] for task in spec.goal.tasks if task.check]
    return 0 if all(task.status == TaskStatus.ACCEPTED for task in repairs) else 1


def replay(
    run: str, db: Address, spec: Path | None, team: str | None, save: Path | None, *, as_json: bool
) -> int:
    if spec and team:
        raise InputError("give --spec or --team, not both")
    is_file, stored = _find(run, db)
    if is_file and save:
        raise InputError(f"--save makes a recording of a stored run, and {run} is one already")
    if is_file and not Path(run).expanduser().is_file():
        raise InputError(f"there is no recording at {run}")
    with json_output(as_json) as document:
        console, (crew, goal) = plain_console(), _today(spec, team, stored)
        if save:
            console.print(f"Saved {crew.open(run, db).save(save)}.")
        result = crew.replay(Path(run), goal=goal) if is_file else crew.replay(run, db, goal=goal)
        if result.ledger[-1].reason.endswith(ENDS_HERE):
            so_far = plural(len(result.ledger) - 1, "decision")
            console.print(f"The replay agrees on all {so_far} so far. The run had not ended.")
        else:
            entries = plural(len(result.ledger), "decision")
            console.print(f"The replay agrees on all {entries}. {result}")
        if document:
            print(result.model_dump_json(ensure_ascii=True), file=document)
    return 0


def _find(run: str, db: Address) -> tuple[bool, Json | None]:
    """Whether it is a recording, and otherwise its spec."""
    if isinstance(db, Path) and not db.exists() and names_a_file(run, ()):
        return True, None
    with closing(Store(db, read_only=True)) as store:
        if names_a_file(run, [each.run_id for each in store.runs()]):
            return True, None
        return False, store.spec_of(run)


def _today(path: Path | None, team: str | None, stored: Json | None) -> tuple[Team, Goal | None]:
    """The run is held against its spec as that is now, unless the file is gone."""
    if team:
        if not isinstance(found := imported(team, Path.cwd()), Team):
            raise InputError(f"--team must name a Team, and {team} is a {type(found).__name__}")
        return found, None
    if stored and (path or Path(stored["path"]).exists()):
        spec = as_it_is_now(stored, path)
    elif path:
        spec = load_spec(path)
    elif stored:
        plain_console().print(f"{stored['path']} is gone, so the run's own copy stands in for it.")
        spec = Spec.from_stored(stored)
    else:
        raise InputError("this run has no spec with it; give --spec FILE or --team module:name")
    return spec.team, spec.goal
