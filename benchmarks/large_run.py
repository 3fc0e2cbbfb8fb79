"""Coming back to a run of 10,000 tasks that was killed near its end, and the command's start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.apart import apart, by_name
from benchmarks.work import AMPLE_TOKENS, LANES, many_tasks, reviewed_team, write
from handrail import Turn
from handrail.spec import load_spec

TASKS = 10_000
_LAST_TASK = TASKS - 50
_DB = Path(".handrail/runs.db")
_RUN = "large"


def large_run() -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        _run_until_killed(Path(folder))
        return by_name(_round(Path(folder)) for _ in range(5))


def write_or_die(turn: Turn) -> str:
    """Notes the time in a file, since a process that is killed says nothing."""
    if int(turn.handoff.task_id[1:]) >= _LAST_TASK or Path("killed").exists():
        with Path("killed").open("a") as times:
            print(time.time(), file=times)
        os.kill(os.getpid(), signal.SIGKILL)
    return write(turn)


def _run_until_killed(folder: Path) -> None:
    spec = {
        "goal_id": "many",
        "limits": {"max_children": LANES, "max_tokens": AMPLE_TOKENS},
        "roles": [
            {"agent_id": "writer", "python": "benchmarks.large_run:write_or_die"},
            {"agent_id": "critic", "python": "benchmarks.work:approve", "lane": "reviewer"},
        ],
        "tasks": [task.to_json() for task in many_tasks(TASKS).tasks],
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    _python(folder, "-m", "handrail", "run", "spec.json", "--run-id", _RUN, dies=True)
    shutil.copytree(folder / _DB.parent, folder / "as-killed")


def _round(folder: Path) -> dict[str, float]:
    in_python = f"from {__name__} import resume; resume()"
    return {
        "help": _seconds_of(folder, "-m", "handrail", "--help"),
        "python": _seconds_of(folder, "-c", ""),
        "import langgraph": _seconds_of(folder, "-c", "import langgraph.graph"),
        "status": _seconds_of(folder, "-m", "handrail", "status", _RUN),
        "import for status": _seconds_of(folder, "-c", "import handrail.cli.reading"),
        "import for resume": _seconds_of(folder, "-c", "import handrail.cli.running"),
        "state": apart(_to_read, folder / _DB, -1),
        "jump": apart(_to_read, folder / _DB, TASKS),
        "spec": apart(_to_load, folder / "spec.json"),
        "resume": _to_the_first_turn(folder, "-c", in_python),
        "resume command": _to_the_first_turn(folder, "-m", "handrail", "resume", _RUN),
    }


def resume() -> None:
    """The clock starts again once the imports are done."""
    team = reviewed_team(write_or_die)
    Path("began").write_text(str(time.time()))
    team.resume(_RUN, _DB)


def _to_the_first_turn(folder: Path, *arguments: str) -> float:
    (folder / "killed").write_text("")
    (folder / "began").write_text(str(time.time()))
    _python(folder, *arguments, dies=True)
    first_turn = float((folder / "killed").read_text().split()[0])
    shutil.rmtree(folder / _DB.parent)
    shutil.copytree(folder / "as-killed", folder / _DB.parent)
    os.sync()  # or the next command's first fsync would write this whole copy to the disk
    return first_turn - float((folder / "began").read_text())


def _to_read(db: Path, step: int) -> float:
    team, began = reviewed_team(), time.perf_counter()
    state = team.open(_RUN, db).at(step)
    assert state.step >= TASKS and state.result_of("t0").status == "accepted"
    return time.perf_counter() - began


def _to_load(spec: Path) -> float:
    began = time.perf_counter()
    assert len(load_spec(spec).goal.tasks) == TASKS
    return time.perf_counter() - began


def _seconds_of(folder: Path, *arguments: str) -> float:
    began = time.perf_counter()
    _python(folder, *arguments)
    return time.perf_counter() - began


def _python(folder: Path, *arguments: str, dies: bool = False) -> None:
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ran = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True)
    assert ran.returncode == (-signal.SIGKILL if dies else 0), ran.stderr.decode()
