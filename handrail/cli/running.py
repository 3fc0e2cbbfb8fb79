"""The commands that run agents or replay them: run, resume, retry, worker, demo and replay."""

import gc
import logging
import os
import shlex
import signal
import tempfile
from contextlib import closing, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console

from handrail.address import Address
from handrail.cli.flags import DONE, STOPPED, WAITING, NewLimits, RunFlags, TmuxFlags, limit_changes
from handrail.cli.output_filter import OutputFilter
from handrail.cli.terminal import (
    answer_command,
    command_for,
    json_output,
    next_commands,
    plain_console,
    python_call,
    resume_call,
)
from handrail.cli.tmux import TmuxRun
from handrail.demo.project import make_project
from handrail.engine.resume import Retry
from handrail.engine.run import Run
from handrail.engine.team import Team
from handrail.errors import InputError, plural, printable
from handrail.models import Goal, Halt, Json, Limits, RunStatus, TaskStatus
from handrail.models.base import explain
from handrail.remote.session import notices
from handrail.remote.worker import log
from handrail.runtime.context import Location
from handrail.runtime.playback import ENDS_HERE
from handrail.secrets import Secrets
from handrail.spec import Spec, load_spec
from handrail.spec.loading import load_team, reload_spec, session_name_of, stored_team
from handrail.spec.roles import import_object
from handrail.state import StateView
from handrail.store import Store
from handrail.store.recordings import read_recording
from handrail.store.store import names_a_file, saved_state
from handrail.threads import calling_on_signals
from handrail.views.progress import showing_progress
from handrail.views.snapshot import Result, last_event
from handrail.views.summary import summary_lines
from handrail.workspace.git import WorkspaceError, git, line
from handrail.workspace.repository import Repository

_EXIT_CODES = {RunStatus.DONE: DONE, RunStatus.STOPPED: STOPPED, RunStatus.WAITING: WAITING}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(
    path: Path, agent: str | None, objective: str | None, run_id: str | None, flags: RunFlags
) -> int:
    with json_output(flags.json) as document:
        output = OutputFilter()
        spec = load_spec(path, agent, objective)
        if spec.lacks:
            raise InputError(f"{path}: {'; and '.join(spec.lacks)}")
        for remark in spec.unused:
            print(f"{path}: {remark}.")
        started = spec.team.start(
            spec.goal,
            flags.db,
            run_id,
            executor=flags.executor,
            only=flags.only or (),
            spec=spec.stored,
        )
        return _finish(started, spec.team, spec.session_name, flags, output, document)


def resume(
    run_id: str,
    new: NewLimits | None,
    flags: RunFlags,
    *,
    retry: Retry = False,
    note: str = "",
    sync: bool | str = False,
) -> int:
    changes = limit_changes(new)
    try:
        limits = Limits(**changes)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    # Take the lock, so that a busy run is reported before any of the user's code is imported.
    with closing(Store(flags.db, create=False)) as store, store.drivers.lock(run_id):
        stored = store.spec_of(run_id)
        if store.is_workflow(run_id):
            executor = flags.executor or store.require_run(run_id).executor
            given = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            view = saved_state(store, run_id)
            raise _needs_graph(run_id, resume_call(run_id, view, flags.db, executor, given))
    if stored is None:
        raise InputError(f"run {run_id!r} was started from Python; resume it with Team.resume")
    with json_output(flags.json) as document:
        output = OutputFilter()
        team, has_changed = stored_team(stored)
        if has_changed:
            print(f"{stored['path']} has changed; the run keeps the spec it began with.")
            print(f"To take up the change: {command_for('amend', run_id, flags.db)}")
        opened = team.open(
            run_id,
            flags.db,
            limits,
            retry=retry,
            note=note,
            executor=flags.executor,
            only=flags.only,
            sync=sync,
        )
        name, lanes = session_name_of(stored), changes.get("max_children")
        return _finish(opened, team, name, flags, output, document, lanes)


def _needs_graph(run: str, call: str) -> InputError:
    return InputError(
        f"{run!r} is a run of a Workflow, and the command line does not have its graph. "
        f"In Python, call {call}"
    )


def _finish(
    run: Run,
    team: Team,
    session_name: str,
    flags: RunFlags,
    output: OutputFilter,
    document: TextIO | None,
    max_children: int | None = None,
) -> int:
    """Drive a spec's run, print what the user can do next, and return the exit code."""
    _remember_keys(team)
    console, tmux = plain_console(output.terminal), None
    if flags.tmux_flags and flags.tmux_flags != TmuxFlags():
        tmux = TmuxRun(
            flags.tmux_flags, team.roster, session_name, run.run_id, flags.db, max_children, output
        )
    answer = answer_command(run.run_id, flags.db) if flags.wait else None
    result = _drive(run, console, output, tmux, answer)
    if team.workspace:
        with suppress(InputError, WorkspaceError, OSError):
            repository = Repository(team.workspace.repo, run.run_id)
            if repository.kept():
                console.print(f"Edits that did not land: git for-each-ref {repository.kept_under}")
    tasks = () if result.status == RunStatus.DONE else result.tasks.values()
    for label, command in next_commands(
        run.run_id, result.reason, result.questions, tasks, flags.db, flags.executor
    ):
        console.print(f"{label}: {command}")
    if document:
        print(result.model_dump_json(ensure_ascii=True), file=document)
    return _EXIT_CODES[result.status]


def _drive(
    run: Run,
    console: Console,
    output: OutputFilter | None = None,
    tmux: TmuxRun | None = None,
    answer: str | None = None,
) -> Result:
    """Drive a run, showing its progress and then a summary. A signal stops it, ready to resume.

    With `answer`, which is the command that gives one, the run stays up for answers.
    """

    def stop() -> None:
        run.stop()
        with suppress(OSError):  # the terminal may be gone
            # A signal handler must take no lock, so it cannot use `print`.
            os.write(2, b"" if caught[1:] else b"\nStopping. Another Ctrl-C ends the turns now.\n")

    announced: set[int] = set()
    notices.addHandler(logging.NullHandler())  # the ledger has the same notices, and is shown
    with (
        tmux.showing(run, console) if tmux else nullcontext() as show_in_tmux,
        calling_on_signals(stop, _STOP_SIGNALS) as caught,
        showing_progress(console, live=not (tmux and tmux.attaches)) as show,
        output.above_live_view() if output else nullcontext(),
    ):

        def watch(view: StateView) -> None:
            _resume_garbage_collection()
            if show_in_tmux:
                show_in_tmux(view)
            show(view)
            is_waiting = view.state["phase"] == "over" and view.ledger(-1)[0].kind == "waiting"
            if answer and is_waiting and view.now not in announced:
                announced.add(view.now)
                console.print(f"Staying up. To answer: {answer}")

        result = run.finish(watch, wait=bool(answer))
    console.print()
    for text in summary_lines(result):
        console.print(text)
    return result


@cache
def _resume_garbage_collection() -> None:
    """Collect garbage again once the start-up is over, without ever walking what that has built."""
    gc.freeze()
    gc.set_threshold(20_000)


def _remember_keys(team: Team) -> None:
    """Hide the API keys of the team's models in all output, even before the first turn."""
    Secrets(role.agent for role in team.roles)  # it remembers them for the whole process


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')} {printable(record.getMessage())}"


def worker(
    spec: Path, agent: str | None, db: Address, executor: str, concurrency: int, queues: list[str]
) -> None:
    OutputFilter()  # it stays in place until the process exits
    team = load_team(spec, agent)
    _remember_keys(team)
    server = team.worker(db, executor, concurrency=concurrency, task_queues=queues)
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    _resume_garbage_collection()
    with calling_on_signals(server.stop, _STOP_SIGNALS):
        server.run()


_DEMO_INTRODUCTION = """\
A small git project with five bugs is in {repo}.
Four lanes will repair it. The searcher tries small edits to the syntax tree against the tests.
Watch for two troublemakers: the cheat, who first deletes an assertion, and two roles that only
pass a task back and forth.
"""


def demo(folder: Path | None) -> int:
    home = (folder or Path(tempfile.mkdtemp(prefix="handrail-demo-"))).absolute()
    if home.exists() and (not home.is_dir() or any(home.iterdir())):
        raise InputError(f"{home} is not an empty folder; give a new or empty --folder")
    path = make_project(home)
    spec = load_spec(path)
    assert spec.team.workspace is not None
    repo = spec.team.workspace.repo
    console = plain_console()
    console.print(_DEMO_INTRODUCTION.format(repo=repo))
    run = spec.team.start(spec.goal, home / ".handrail/runs.db", "demo", spec=spec.stored)
    result = _drive(run, console)

    arguments = ["log", "--reverse", "--oneline", "--patch", "--unified=0", f"..{result.branch}"]
    console.print(f"\n$ {shlex.join(['git', '-C', str(repo), *arguments])}", style="dim")
    for text in line(git(repo, *arguments, "--no-color", "--no-ext-diff")).splitlines():
        if not text.startswith(("diff ", "index ", "--- ", "+++ ", "@@")):
            console.print(text, style={"+": "green", "-": "red"}.get(text[:1], "bold"))
    console.print(f"\nThe loop was stopped, so the run is not `done`. Its spec is {path}.")
    repairs = [result.tasks[task.id] for task in spec.goal.tasks if task.check]
    return DONE if all(task.status == TaskStatus.ACCEPTED for task in repairs) else STOPPED


def replay(
    run: str,
    db: Address,
    spec: Path | None,
    team_name: str | None,
    save: Path | None,
    *,
    as_json: bool,
) -> None:
    if spec and team_name:
        raise InputError("give --spec or --team, not both")
    is_file, stored = _find_run(run, db, save)
    if is_file and save:
        raise InputError(f"{run} is a recording already, so leave out --save")
    if is_file and not Path(run).expanduser().is_file():
        raise InputError(f"there is no recording at {run}")
    if is_file and read_recording(Path(run).expanduser(), Location().paths()).opened.input:
        raise _needs_graph(run, f"Workflow(graph).replay({run!r})")
    with json_output(as_json) as document:
        console = plain_console()
        team, goal = _team_for_replay(spec, team_name, stored)
        if save:
            console.print(f"Saved {team.open(run, db).save(save)}.")
        result = team.replay(Path(run), goal=goal) if is_file else team.replay(run, db, goal=goal)
        if isinstance(event := last_event(result), Halt) and event.detail == ENDS_HERE:
            decisions = plural(len(result.ledger) - 1, "decision")
            console.print(f"The replay agrees on all {decisions} so far. The run had not ended.")
        else:
            decisions = plural(len(result.ledger), "decision")
            console.print(f"The replay agrees on all {decisions}. {result}")
        if document:
            print(result.model_dump_json(ensure_ascii=True), file=document)


def _find_run(run: str, db: Address, save: Path | None) -> tuple[bool, Json | None]:
    """Return whether `run` names a recording, and if not, the spec that is stored with the run."""
    if isinstance(db, Path) and not db.exists() and names_a_file(run, ()):
        return True, None
    with closing(Store(db, read_only=True)) as store:
        if names_a_file(run, [each.run_id for each in store.runs()]):
            return True, None
        if store.is_workflow(run):
            call = python_call("open" if save else "replay", run, db)
            raise _needs_graph(run, f"{call}.save({str(save)!r})" if save else call)
        return False, store.spec_of(run)


def _team_for_replay(
    path: Path | None, name: str | None, stored: Json | None
) -> tuple[Team, Goal | None]:
    """Load `--team` or `--spec`, or else the run's own spec file, or else its stored copy."""
    if name:
        if not isinstance(team := import_object(name, Path.cwd()), Team):
            raise InputError(f"--team must name a Team, but {name} is a {type(team).__name__}")
        return team, None
    if stored and (path or Path(stored["path"]).exists()):
        spec = reload_spec(stored, path)
    elif path:
        spec = load_spec(path)
    elif stored:
        plain_console().print(f"{stored['path']} is gone, so the run's stored copy is used.")
        spec = Spec.from_stored(stored)
    else:
        raise InputError("this run has no stored spec; give --spec FILE or --team module:name")
    return spec.team, spec.goal
