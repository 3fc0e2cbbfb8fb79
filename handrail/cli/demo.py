"""`handrail demo`."""

import shlex
import tempfile
from pathlib import Path

from handrail.cli.driving import drive
from handrail.cli.terminal import plain_console
from handrail.demo.project import make_project
from handrail.errors import InputError
from handrail.runtime.repo.git import git, line
from handrail.spec import load_spec
from handrail.state import TaskStatus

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
