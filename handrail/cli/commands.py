"""The commands and their arguments. Each docstring here is the command's `--help` text.

A command imports its implementation only when it runs, so that `--help` starts quickly. It returns
its exit code, or None for 0.
"""

import re
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from handrail.cli.flags import (
    DEFAULT_DB,
    Agent,
    AsJson,
    Db,
    NewLimits,
    Objective,
    Only,
    OptionalDb,
    ResultAsJson,
    RunFlags,
    RunId,
    SpecPath,
)

_DEFAULT_SPEC = Path("handrail.toml")

app = App(
    name="handrail",
    help="Run a team of agents on a goal.\n\n"
    "To begin, try `handrail demo` or `handrail init`.\n\n"
    "Exit codes: 0 done, 1 stopped, 2 bad input, 3 waiting for a person.",
    help_format="plaintext",  # importing a Markdown parser would take a third of `--help`'s time
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


@app.command
def init(spec: Path = _DEFAULT_SPEC, /) -> None:
    """Write a starter spec: a file that describes a team and its goal.

    Args:
        spec: The TOML file to create.
    """
    from handrail.cli import specs

    specs.init(spec)


@app.command
def plan(
    spec: SpecPath = _DEFAULT_SPEC,
    /,
    *,
    agent: Agent = None,
    objective: Objective = None,
    json: AsJson = False,
) -> None:
    """Show a spec's roles, tasks and worst-case cost, without running it."""
    from handrail.cli import specs

    specs.plan(spec, agent, objective, as_json=json)


@app.command
def run(
    spec: SpecPath = _DEFAULT_SPEC,
    /,
    *,
    agent: Agent = None,
    objective: Objective = None,
    run_id: str | None = None,
    flags: RunFlags | None = None,
) -> int:
    """Start a new run of a spec's team on its goal.

    Args:
        run_id: A name for the run and its git branch. By default, one is generated.
    """
    from handrail.cli import running

    return running.run(spec, agent, objective, run_id, flags or RunFlags())


@app.command
def resume(run: RunId, /, *, limits: NewLimits | None = None, flags: RunFlags | None = None) -> int:
    """Continue a run that stopped or was killed, with new limits if you like."""
    from handrail.cli import running

    return running.resume(run, limits, flags or RunFlags())


@app.command
def retry(
    run: RunId,
    /,
    *tasks: str,
    note: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    limits: NewLimits | None = None,
    flags: RunFlags | None = None,
) -> int:
    """Give failed tasks fresh attempts, and continue the run.

    With a note, a task that has landed goes back to its agent too, and its commit is replaced.

    Args:
        tasks: The ids of the tasks to retry. By default, every task that failed.
        note: Advice for the agents that work on these tasks.
    """
    from handrail.cli import running

    return running.resume(run, limits, flags or RunFlags(), retry=tasks or True, note=note)


@app.command
def sync(
    run: RunId,
    /,
    *,
    onto: str | None = None,
    limits: NewLimits | None = None,
    flags: RunFlags | None = None,
) -> int:
    """Put a run's commits on top of where its base branch is now, checked, and continue the run.

    A task that has a conflict goes back to its agent. The branch moves only when all is green.

    Args:
        onto: A branch or a commit, such as origin/main. By default, the branch the run began on.
    """
    from handrail.cli import running

    return running.resume(run, limits, flags or RunFlags(), sync=onto or True)


@app.command
def worker(
    spec: Path,
    /,
    *,
    executor: str,
    db: Db = DEFAULT_DB,
    agent: Agent = None,
    concurrency: int = 1,
    task_queue: list[str] | None = None,
) -> None:
    """Run agents on this machine, for runs that were started with --executor.

    A Ctrl-C or SIGTERM lets the running turns finish. A second one gives them to other workers.

    Args:
        spec: A spec file with the same roles as the runs.
        executor: The Temporal server that the runs use: temporal://HOST:PORT/NAMESPACE.
        concurrency: How many turns to run at once.
        task_queue: Serve only the roles on this queue. Repeat the flag for more queues.
    """
    from handrail.cli import running

    running.worker(spec, agent, db, executor, concurrency, task_queue or [])


@app.command
def answer(
    run: RunId,
    question: str | None = None,
    text: str | None = None,
    /,
    *,
    db: Db = DEFAULT_DB,
    json: bool = False,
) -> None:
    """List a run's questions, or answer one, even while it is running.

    Args:
        question: The id of the question to answer. Leave it out to list the questions.
        text: Your answer. A plain "yes" approves work. If it starts with `-`, put `--` before it.
        json: List the questions as JSON. With an answer to a graph's `interrupt`, read it as JSON.
    """
    from handrail.cli import managing

    if question is None:
        managing.show_questions(run, db, as_json=json)
    else:
        managing.answer(run, question, text, db, as_json=json)


@app.command
def tell(run: RunId, task: str, text: str, /, *, db: Db = DEFAULT_DB) -> None:
    """Give a task a note for its next turn, even while the run is running.

    Args:
        task: The task's id.
        text: Your note. If it starts with `-`, put `--` before it.
    """
    from handrail.cli import steering

    steering.tell(run, task, text, db)


@app.command
def amend(
    run: RunId,
    /,
    *,
    spec: Path | None = None,
    only: Only = None,
    every_task: Annotated[bool, Parameter(name="--all")] = False,
    db: Db = DEFAULT_DB,
) -> None:
    """Make a run take up its spec as it is now, even while it is running.

    New tasks are added, dropped ones are cancelled, and changed ones start afresh.
    Accepted tasks stay as they are.

    Args:
        spec: Take up this file. By default, the run's own spec file.
        every_task: Bring back the tasks that --only has left out.
    """
    from handrail.cli import steering

    steering.amend(run, spec, only, db, every_task=every_task)


@app.command
def status(
    run: str | None = None, /, *, watch: bool = False, db: OptionalDb = None, json: AsJson = False
) -> None:
    """Show a run's progress, even while it is running, or list the runs.

    An agent that calls this during its turn gets a short view for its own task, as JSON.

    Args:
        run: The run's id. Leave it out to list the runs.
        watch: Keep the screen up to date until the run ends.
        db: The SQLite file or postgresql:// URL that holds the runs. By default .handrail/runs.db.
    """
    from handrail.cli import reading

    reading.status(run, db, as_json=json, watch=watch)


@app.command
def log(
    run: RunId,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    task: str | None = None,
    db: Db = DEFAULT_DB,
    json: AsJson = False,
) -> None:
    """Print a run's ledger: every decision, with its reason.

    Args:
        follow: Keep printing new entries until the run ends.
        task: Print only the entries of the task with this id.
    """
    from handrail.cli import reading

    reading.log(run, db, task, follow=follow, as_json=json)


@app.command
def show(
    run: RunId, task: str, /, *, calls: bool = False, db: Db = DEFAULT_DB, json: AsJson = False
) -> None:
    """Show each attempt at a task: what it was told, its model calls, its return, diff and check.

    For a run of a Workflow, show each visit to a node: its model calls and its update.

    Args:
        task: The task's id, or the node's name. `handrail status RUN` lists them.
        calls: Show the whole conversation, instead of one line for each call.
    """
    from handrail.cli import reading

    reading.show(run, task, db, with_calls=calls, as_json=json)


@app.command
def report(
    run: RunId, /, *, markdown: bool = False, output: Path | None = None, db: Db = DEFAULT_DB
) -> None:
    """Write an HTML report of a run, and print its path.

    Args:
        markdown: Print Markdown instead, for the body of a pull request.
        output: The file to write. By default RUN.html, beside the SQLite file or else in .handrail.
    """
    from handrail.cli import reading

    reading.report(run, db, output, as_markdown=markdown)


@app.command
def replay(
    run: str,
    /,
    *,
    spec: Path | None = None,
    team: str | None = None,
    save: Path | None = None,
    db: Db = DEFAULT_DB,
    json: ResultAsJson = False,
) -> None:
    """Check that a run would make the same decisions today. No agent is called.

    The exit code is 0 if every decision is the same, and 1 if one differs.

    Args:
        run: The run's id, or the path of a recording.
        spec: Replay with this spec. By default, the current version of the run's own spec file.
        team: Replay with this Python team, given as `package.module:name`.
        save: Also write the run to this file, as a recording.
    """
    from handrail.cli import running

    running.replay(run, db, spec, team, save, as_json=json)


@app.command
def stop(run: RunId, /, *, now: bool = False, db: Db = DEFAULT_DB) -> None:
    """Stop a run from another terminal, as Ctrl-C would. It can be resumed.

    Args:
        now: End the running turns at once, with no time to finish.
    """
    from handrail.cli import managing

    managing.stop(run, db, at_once=now)


@app.command
def clean(*runs: str, older_than: float = 30, force: bool = False, db: Db = DEFAULT_DB) -> None:
    """Remove old runs, and the clones that killed runs left behind.

    A git branch that has work on it is never removed.

    Args:
        runs: Remove only the runs with these ids, whatever their age.
        older_than: Remove the runs that have been done for this many days.
        force: Remove a run even if it has the only copy of some work, or a fork needs it.
    """
    from handrail.cli import managing

    managing.clean(list(runs), db, older_than, force=force)


@app.command
def demo(*, folder: Path | None = None) -> int:
    """Watch a team repair a small git project. It needs no API key or network.

    Args:
        folder: A new or empty folder for the project. By default, a temporary folder.
    """
    from handrail.cli import running

    return running.demo(folder)


@app.command
def schema() -> None:
    """Print the JSON Schema of spec files, for your editor."""
    from handrail.cli import specs

    specs.schema()


@app.command
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell script that adds tab completion for handrail.

    In bash or zsh: `source <(handrail completion bash)`, with the name of your shell.
    In fish: `handrail completion fish | source`.

    Args:
        shell: The shell that you use.
    """
    script = app.generate_completion(shell=shell)
    print(script)
    if shell == "zsh":  # the generated script is meant for `fpath`, and does nothing when sourced
        print("compdef", re.findall(r"^(\w+)\(\) \{", script, re.MULTILINE)[0], "handrail")
