"""What the merge queue and shared files gain, on real git, at 8 lanes."""

import threading
import time

from benchmarks.repository import new_repository
from handrail import Goal, Limits, Result, Role, Task, Team, Turn, Workspace

LANES, TASKS, SHARING_TASKS, ROUNDS = 8, 24, 16, 3
AGENT_SECONDS, CHECK_SECONDS, GUARD_SECONDS = 2, 1, 2
BOUND_SECONDS = TASKS / LANES * (AGENT_SECONDS + CHECK_SECONDS)
ONE_BAD_IN = 8


def merge_queue() -> dict[str, list[float]]:
    """Seconds for a whole run: where all is green, and where some patches turn the guard red."""
    rounds = [(_seconds(has_bad=False), _seconds(has_bad=True)) for _ in range(ROUNDS)]
    green, red = map(list, zip(*rounds, strict=True))
    return {"green": green, "red": red, "bound": [BOUND_SECONDS]}


def shared_changelog() -> dict[str, list[float]]:
    """Of tasks that all add to one changelog: how many land, their turns, and the most at once."""
    rounds = [_share_a_changelog() for _ in range(ROUNDS)]
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def _seconds(*, has_bad: bool) -> float:
    def work(turn: Turn) -> None:
        time.sleep(AGENT_SECONDS)
        name, is_first = turn.handoff.task_id, turn.handoff.attempt == 1
        is_bad = has_bad and is_first and int(name) % ONE_BAD_IN == ONE_BAD_IN // 2
        (turn.workdir / name).write_text("bad\n" if is_bad else "good\n")

    names = [str(number) for number in range(TASKS)]
    tasks = [Task(id=n, writes=[n], check=f"sleep {CHECK_SECONDS}; test -s {n}") for n in names]
    with new_repository(names) as repo:
        workspace = Workspace(repo=repo, guard=f"sleep {GUARD_SECONDS}; ! grep -q bad *")
        began = time.perf_counter()
        result = _run(Role(id="worker", agent=work), tasks, workspace)
        seconds = time.perf_counter() - began
    assert result.status == "done"
    assert result.spend.steps == TASKS + has_bad * TASKS // ONE_BAD_IN
    return seconds


def _share_a_changelog() -> dict[str, float]:
    running, widths, lock = set[str](), list[int](), threading.Lock()

    def work(turn: Turn) -> None:
        with lock:
            running.add(name := turn.handoff.task_id)
            widths.append(len(running))
        time.sleep(AGENT_SECONDS)
        title, *rest = (log := turn.workdir / "CHANGELOG.md").read_text().splitlines(keepends=True)
        log.write_text("".join([title, f"- {name}\n", *rest]))
        (turn.workdir / name).write_text("new\n")
        running.remove(name)

    tasks = [Task(id=f"task-{number}", shares=["**"]) for number in range(SHARING_TASKS)]
    with new_repository(["CHANGELOG.md"]) as repo:
        # A task has landed only if its line is there once, beside those of all earlier tasks.
        guard = 'test "$(grep -c task- CHANGELOG.md)" = "$(ls | grep -c task-)"'
        result = _run(Role(id="worker", agent=work), tasks, Workspace(repo=repo, guard=guard))
    landed = sum(bool(task.commit) for task in result.tasks.values())
    return {"landed": landed, "turns": result.spend.steps, "at once": max(widths)}


def _run(role: Role, tasks: list[Task], workspace: Workspace) -> Result:
    team = Team([role], Limits(max_children=LANES), workspace)
    return team.run(Goal(id="backlog", tasks=tasks), workspace.repo.parent / "runs.db")
