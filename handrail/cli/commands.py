"""The commands. LangGraph is imported only once a command runs."""

import re
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from handrail.cli.flags import (
    DEFAULT_DB,
    DONE,
    Agent,
    AnyDb,
    AsJson,
    Db,
    Executor,
    InTmux,
    JustJson,
    NewLimits,
    Objective,
    Verbatim,
    changes_in,
)

_SPEC = Path("handrail.toml")

app = App(
    name="handrail",
    help="Run a team of agents on a goal.\n\n"
    "Exit codes: 0 done, 1 stopped, 2 bad input, 3 waiting for a person.",
    help_format="plaintext",  # importing a Markdown parser would take a third of `--help`
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)


@app.command
def init(spec: Path = _SPEC, /) -> int:
    """Write a commented spec to start from.

    Args:
        spec: The new file.
    """
    from handrail.cli import specs

    return specs.init(spec)


@app.command
def plan(
    spec: Path = _SPEC,
    /,
    *,
    agent: Agent = None,
    objective: Objective = None,
    json: JustJson = False,
) -> int:
    """Show a spec's lanes, contract, tasks and worst case. It starts nothing.

    Args:
        spec: A JSON, TOML or YAML file.
    """
    from handrail.cli import specs

    return specs.plan(spec, agent, objective, as_json=json)


@app.command
def run(
    spec: Path = _SPEC,
    /,
    *,
    agent: Agent = None,
    objective: Objective = None,
    db: Db = DEFAULT_DB,
    executor: Executor = None,
    run_id: str | None = None,
    json: AsJson = False,
    in_tmux: InTmux | None = None,
) -> int:
    """Run a spec.

    Args:
        spec: A JSON, TOML or YAML file.
        run_id: The name of the run and of its branch. By default, one is made up.
    """
    from handrail.cli import running

    return running.run(spec, agent, objective, db, executor, run_id, in_tmux, as_json=json)


@app.command
def resume(
    run: str,
    /,
    *,
    db: Db = DEFAULT_DB,
    executor: Executor = None,
    json: AsJson = False,
    limits: NewLimits | None = None,
    in_tmux: InTmux | None = None,
) -> int:
    """Go on with a run that stopped or was killed.

    Args:
        run: The run's id.
    """
    from handrail.cli import running

    return running.resume(run, db, executor, changes_in(limits), in_tmux, as_json=json)


@app.command
def retry(
    run: str,
    /,
    *tasks: str,
    note: Verbatim = "",
    db: Db = DEFAULT_DB,
    executor: Executor = None,
    json: AsJson = False,
    limits: NewLimits | None = None,
    in_tmux: InTmux | None = None,
) -> int:
    """Give failed tasks fresh attempts, and go on.

    Args:
        run: The run's id.
        tasks: By default, all that failed.
        note: What their workers should know this time.
    """
    from handrail.cli import running

    return running.resume(
        run, db, executor, changes_in(limits), in_tmux, as_json=json, retry=tasks or True, note=note
    )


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
) -> int:
    """Take the turns of a spec's roles, for runs that are driven elsewhere.

    A Ctrl-C or SIGTERM lets its turns finish. A second one gives them to other workers.

    Args:
        spec: A JSON, TOML or YAML file, with the same roles as the runs have.
        executor: As the runs have it: temporal://HOST:PORT/NAMESPACE.
        concurrency: Turns at once.
        task_queue: Serve only the roles on this queue. It may be given more than once.
    """
    from handrail.cli import running

    return running.worker(spec, agent, db, executor, concurrency, task_queue or [])


@app.command
def answer(
    run: str,
    question: str | None = None,
    text: str | None = None,
    /,
    *,
    db: Db = DEFAULT_DB,
    json: JustJson = False,
) -> int:
    """List a run's questions, or answer one. The run may be under way.

    Args:
        run: The run's id.
        question: The question's id.
        text: The answer. A plain "yes" approves work. Put `--` before one that starts with `-`.
    """
    from handrail.cli import managing

    if question is None:
        return managing.show_questions(run, db, as_json=json)
    return managing.answer(run, question, text or "", db)


@app.command
def status(
    run: str | None = None,
    /,
    *,
    watch: bool = False,
    db: AnyDb = None,
    json: JustJson = False,
) -> int:
    """Show where a run stands, even while it is being driven. With no run, list them.

    An agent that calls it within its turn gets its own lane's view, as JSON.

    Args:
        run: The run's id.
        watch: Keep it up to date for as long as the run is driven.
        db: The SQLite file or postgresql:// URL that holds the runs. By default .handrail/runs.db.
    """
    from handrail.cli.reading import status

    return status(run, db, wants_json=json, watch=watch)


@app.command
def log(
    run: str,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    task: str | None = None,
    db: Db = DEFAULT_DB,
    json: JustJson = False,
) -> int:
    """Print a run's ledger.

    Args:
        run: The run's id.
        follow: Go on printing for as long as it is being driven.
        task: Only this task's entries.
    """
    from handrail.cli import reading

    return reading.log(run, db, task, follow=follow, wants_json=json)


@app.command
def report(run: str, /, *, output: Path | None = None, db: Db = DEFAULT_DB) -> int:
    """Write one HTML page with all that happened in a run, and print its path.

    Args:
        run: The run's id.
        output: The page. By default RUN.html, beside a SQLite file or else in .handrail.
    """
    from handrail.cli import reading

    return reading.report(run, db, output)


@app.command
def replay(
    run: str,
    /,
    *,
    spec: Path | None = None,
    team: str | None = None,
    save: Path | None = None,
    db: Db = DEFAULT_DB,
    json: AsJson = False,
) -> int:
    """Re-run a run's decisions with no agent called. Exits 0 if all agree, and 1 if one differs.

    Args:
        run: The run's id, or the path of a recording.
        spec: The spec to hold it against. By default its own, as that file is now.
        team: A Python team to hold it against, as `package.module:name`.
        save: Also write the run to this file, as a recording.
    """
    from handrail.cli import running

    return running.replay(run, db, spec, team, save, as_json=json)


@app.command
def stop(run: str, /, *, now: bool = False, db: Db = DEFAULT_DB) -> int:
    """Stop a run that another process drives, as a Ctrl-C there would.

    Args:
        run: The run's id.
        now: Give running turns no grace.
    """
    from handrail.cli import managing

    return managing.stop(run, db, at_once=now)


@app.command
def clean(*runs: str, older_than: float = 30, force: bool = False, db: Db = DEFAULT_DB) -> int:
    """Remove the clones that killed runs left, and old runs. A branch with work on it stays.

    Args:
        runs: Remove just these, unless that would lose work or break a fork.
        older_than: Days for which a run that is done is kept.
        force: Remove a run even if it has the only copy of some work, or a fork needs it.
    """
    from handrail.cli import managing

    return managing.clean(list(runs), db, older_than, force=force)


@app.command
def demo(*, folder: Path | None = None) -> int:
    """Repair a small, buggy git project in parallel. It needs no key and no network.

    Args:
        folder: A new or empty folder to make it in. By default, a temporary one.
    """
    from handrail.cli.running import demo

    return demo(folder)


@app.command
def schema() -> int:
    """Print the JSON Schema of a spec, for your editor."""
    from handrail.cli import specs

    return specs.schema()


@app.command
def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    """Print a script that completes commands and flags.

    In bash or zsh: `source <(handrail completion bash)`.
    In fish: `handrail completion fish | source`.

    Args:
        shell: The shell that will read it.
    """
    print(script := app.generate_completion(shell=shell))
    if shell == "zsh":  # as it comes, it is for `fpath` and does nothing when sourced
        print("compdef", re.findall(r"^(\w+)\(\) \{", script, re.MULTILINE)[0], "handrail")
    return DONE
