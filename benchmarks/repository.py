"""What the git workspace costs: for a small run from end to end, and for a turn in a large tree."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.apart import apart
from handrail import Goal, Limits, Role, Task, Team, Turn, Verdict, Workspace
from handrail.models import Finished, Stage
from handrail.runtime import jobs
from handrail.runtime.turns import Job

TASKS, LANES = 8, 4
FILES_A_FOLDER = 20
COLD_ROUNDS = 2
FILES = 20_000


def repository() -> dict[str, list[float]]:
    return {"command to branch": command_to_branch(5), **apart(warm_turn, FILES, 15)}


def command_to_branch(rounds: int) -> list[float]:
    """Seconds from starting `handrail run` to its exit, with all 8 commits on the branch.

    Each task is a command that sleeps for 0.5 s and writes its own file, with a quick check and a
    quick reviewer, at 4 lanes. Each round has a new process, repository and database.
    """
    return [_run_the_command() for _ in range(rounds)]


def warm_turn(files: int, rounds: int) -> dict[str, list[float]]:
    """Seconds for a worker's turn, its review and its landing, and for `git status` beside them.

    A one-lane team takes a task a round, which edits one file and has no check. The reviewer spoils
    a file, so that each turn finds its clone in need of mending. Each figure is a whole job, from
    its lease to its record in SQLite, less the agent's own time, in which the worker times
    `git status` in the checkout. The first two rounds, in which the clone is new, are left out.
    """
    names = [_name_of(number) for number in range(files)]
    edited = names[:: files // (rounds + COLD_ROUNDS)][: rounds + COLD_ROUNDS]
    statuses: list[float] = []
    taken: dict[Stage, list[float]] = {Stage.WORK: [], Stage.REVIEW: [], Stage.LAND: []}
    in_agent: dict[str, float] = {}
    do = jobs._do

    def do_and_time(job: Job) -> Finished:
        began = time.perf_counter()
        finished = do(job)
        seconds = time.perf_counter() - began - in_agent.get(job.lease.id, 0)
        taken.get(job.lease.stage, []).append(seconds)
        return finished

    with new_repository(names) as repo, mock.patch.object(jobs, "_do", do_and_time):

        def work(turn: Turn) -> None:
            began = time.perf_counter()
            statuses.append(_time_status(repo))
            (turn.workdir / edited[int(turn.handoff.task_id)]).write_text("edited\n")
            in_agent[turn.lease.id] = time.perf_counter() - began

        def review(turn: Turn) -> Verdict:
            (turn.workdir / names[-1]).write_text("spoilt\n")
            return Verdict(True)

        roles = [
            Role(id="worker", agent=work),
            Role(id="critic", agent=review, lane="reviewer"),
        ]
        tasks = [
            Task(id=str(number), writes=[name], after=[str(number - 1)] if number else [])
            for number, name in enumerate(edited)
        ]
        _wait_for_a_settled_index(repo)
        team = Team(roles, Limits(max_children=1), Workspace(repo=repo))
        result = team.run(Goal(id="warm", tasks=tasks), repo.parent / "runs.db")
        assert _git(repo, "diff", "--name-only", "HEAD", str(result.branch)) == sorted(edited)
    figures = {
        "git status": statuses,
        "turn": taken[Stage.WORK],
        "review": taken[Stage.REVIEW],
        "landing": taken[Stage.LAND],
    }
    return {name: each[COLD_ROUNDS : len(edited)] for name, each in figures.items()}


def _run_the_command() -> float:
    names = [f"task-{number}" for number in range(TASKS)]
    # A turn's id is RUN/TASK/NUMBER, and each task's file has the task's name.
    work = 'sleep 0.5; task=${HANDRAIL_TURN_ID#*/}; echo fixed > "${task%/*}"'
    with new_repository(names) as repo:
        spec = {
            "goal_id": "eight",
            "limits": {"max_children": LANES},
            "workspace": {"repo": str(repo)},
            "roles": [
                {"agent_id": "worker", "command": ["sh", "-c", work]},
                {"agent_id": "critic", "lane": "reviewer", "command": ["true"]},
            ],
            "tasks": [{"id": n, "writes": [n], "check": f"grep -q fixed {n}"} for n in names],
        }
        (repo.parent / "spec.json").write_text(json.dumps(spec))
        command = [sys.executable, "-m", "handrail", "run", "spec.json", "--run-id", "eight"]
        began = time.perf_counter()
        subprocess.run(command, cwd=repo.parent, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        assert sorted(_git(repo, "log", "--format=%s", "HEAD..handrail/eight")) == names
        assert _git(repo, "diff", "--name-only", "HEAD", "handrail/eight") == names
    return seconds


def _name_of(number: int) -> str:
    folder = number // FILES_A_FOLDER
    return f"package_{folder // FILES_A_FOLDER}/part_{folder}/module_{number}.py"


@contextmanager
def new_repository(names: list[str]) -> Iterator[Path]:
    """Packed, as a cloned one is. While it exists, git reads none of the user's settings."""
    unset = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    with TemporaryDirectory() as folder, mock.patch.dict(os.environ, unset):
        (repo := Path(folder, "repo")).mkdir()
        _git(repo, "init", "--initial-branch=main")
        commit = "commit refs/heads/main\ncommitter Bench <bench@localhost> 0 +0000\ndata 0\n"
        files = (f"M 644 inline {name}\ndata <<END\n# {name}\nEND\n" for name in names)
        _git(repo, "fast-import", stdin=commit + "".join(files))
        _git(repo, "reset", "--hard")
        yield repo


def _wait_for_a_settled_index(repo: Path) -> None:
    """Git reads every file that is as new as its index, which would flatter the comparison."""
    time.sleep(1.1)
    _git(repo, "status")


def _time_status(repo: Path) -> float:
    began = time.perf_counter()
    _git(repo, "status")
    return time.perf_counter() - began


def _git(repo: Path, *arguments: str, stdin: str = "") -> list[str]:
    argv = ["git", "-C", str(repo), *arguments]
    ran = subprocess.run(argv, input=stdin, check=True, capture_output=True, text=True)
    return ran.stdout.splitlines()
