"""P3: bounded width, and no lane waits for another."""

import threading

import pytest

from handrail import Limits, Role, Task, Team, Verdict
from handrail.budget.shared import SharedBudget
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered, statuses, team

pytestmark = pytest.mark.conformance


def test_a_free_lane_never_waits_for_a_slow_one(tmp_path):
    release, saved = threading.Event(), []

    def work(turn):
        assert turn.handoff.task_id != "t0" or release.wait(PATIENCE)
        return "work"

    def watch(view):
        accepted = [name for name in view.state["tasks"] if view.status(name) == "accepted"]
        if len(accepted) == 5 and not release.is_set():
            with crew._place(tmp_path / "db").open() as store, store.connection.use() as other:
                saved.extend(other.execute("SELECT lease_id FROM handrail_receipts"))
            release.set()

    crew = team(work, approve, max_children=2)
    result = crew.start(numbered(6), tmp_path / "db").finish(watch)
    assert result.status == "done"
    assert sorted(saved) == [(f"t{task}/{turn}",) for task in range(1, 6) for turn in (1, 2)]


def test_each_setting_keeps_the_run_and_takes_its_turns_where_it_says(setting):
    work = Spy(lambda turn: "work")
    team(work).run(goal(), "db")
    [turn] = work.turns
    assert turn.launcher.env["HANDRAIL_DB"].startswith("postgresql:") == ("postgres" in setting)
    assert isinstance(turn.account.budget, SharedBudget) == ("temporal" in setting)


@pytest.mark.parametrize("lanes", [1, 3, 40])
def test_exactly_max_children_turns_run_at_once(lanes):
    together, lock = threading.Barrier(lanes), threading.Lock()
    running, most = set(), []

    def work(turn):
        with lock:
            running.add(turn.id)
            most.append(len(running))
        together.wait(PATIENCE)
        with lock:
            running.remove(turn.id)

    assert team(work, max_children=lanes).run(numbered(2 * lanes)).status == "done"
    assert max(most) == lanes


@pytest.mark.parametrize("error", [RuntimeError("boom"), SystemExit(3), KeyboardInterrupt()])
def test_a_worker_that_raises_blocks_only_its_own_dependants(error, db):
    def work(turn):
        if turn.handoff.task_id == "c":
            raise error
        return turn.handoff.task_id

    later = [Task(id="x", after=["a", "c"]), Task(id="y", after="x"), Task(id="z", after="a")]
    result = team(work, max_children=5).run(goal(*"abcde", *later), db)
    assert (result.status, result.reason) == ("stopped", "tasks_failed")
    assert {name: task.output for name, task in result.tasks.items() if task.output} == {
        name: name for name in "abdez"
    }
    assert {
        name: (task.status, task.reason) for name, task in result.tasks.items() if task.reason
    } == {
        "c": ("failed", "max_attempts"),
        "x": ("blocked", "dependency_failed"),
        "y": ("blocked", "dependency_failed"),
    }
    assert result.tasks["c"].feedback[0].startswith(type(error).__name__)


def test_reviews_and_rework_go_first_then_priority_then_the_longest_path():
    tasks = [
        Task(id="short", estimate=1),
        Task(id="head", estimate=1),
        Task(id="tail", estimate=5, after="head"),
        Task(id="medium", estimate=3),
        Task(id="urgent", estimate=0, priority=1),
    ]

    def review(turn):
        return Verdict(turn.handoff.task_id != "urgent" or turn.handoff.attempt == 2)

    result = team(lambda turn: turn.handoff.attempt, review).run(goal(*tasks))
    order = ["urgent", "urgent", "head", "tail", "medium", "short"]
    assert [(entry.task_id, entry.role) for entry in entries(result, "assigned")] == [
        (name, role) for name in order for role in ("worker", "critic")
    ]
    assert list(result.tasks) == [task.id for task in tasks]


def test_a_task_waits_for_all_that_it_needs():
    work = Spy(lambda turn: sorted(turn.handoff.inputs))
    result = team(work, max_children=3).run(goal(Task(id="join", after=["a", "b", "a"]), "a", "b"))
    assert (work.task_ids[-1], result.tasks["join"].output) == ("join", ["a", "b"])


def test_tasks_with_no_role_go_to_the_least_busy_worker():
    roles = [Role(id=name, agent=lambda turn: turn.role.id) for name in "xy"]
    result = Team(roles, Limits(max_children=3)).run(goal(Task(id="a", role="x"), "b", "c"))
    assert [task.output for task in result.tasks.values()] == ["x", "y", "x"]


def test_a_task_that_fails_lets_go_of_its_files():
    def work(turn):
        assert turn.handoff.task_id == "b"

    tasks = [Task(id=name, writes="src/**") for name in "ab"]
    result = team(work, max_children=2).run(goal(*tasks))
    assert statuses(result) == {"a": "failed", "b": "accepted"}
    assert [entry.task_id for entry in entries(result, "assigned")] == ["a", "a", "a", "b"]
