"""P9: a run that is cut short goes on, and no recorded turn runs again."""

import asyncio
import itertools
import linecache
import threading
import time

import pytest

from handrail import InputError, Limits, Role, RunBusy, Task, Team, Verdict
from handrail.threads import spawn
from tests.kit import PATIENCE, Spy, approve, entries, goal, numbered, team, until

pytestmark = pytest.mark.conformance


class Cut(Exception):
    pass


def cut_at(node_number):
    count = itertools.count()

    def watch(view):
        if next(count) == node_number:
            raise Cut

    return watch


@pytest.mark.parametrize("node_number", range(22))
def test_a_run_cut_after_any_node_resumes_without_repeating_a_turn(node_number, tmp_path):
    work = Spy(lambda turn: turn.handoff.attempt)
    review = Spy(lambda turn: Verdict(turn.handoff.output == 2 or turn.handoff.task_id == "b"))
    crew = team(work, review)
    with pytest.raises(Cut):
        crew.start(goal("a", Task(id="b", after="a")), tmp_path / "db", "run").finish(
            cut_at(node_number)
        )
    assert crew.replay("run", tmp_path / "db").run_id == "run"
    result = team(work, review).resume("run", tmp_path / "db")
    assert (result.status, result.spend.steps) == ("done", 6)
    assert sorted(turn.id for turn in work.turns + review.turns) == [
        *(f"run/a/{number}" for number in (1, 2, 3, 4)),
        *(f"run/b/{number}" for number in (1, 2)),
    ]
    assert len(entries(result, "returned")) == 6


def test_a_run_has_one_driver(db):
    def work(turn):
        with pytest.raises(RunBusy, match="'run' is already being driven"):
            crew.resume("run", db)
        return team(lambda turn: "other").run(goal(), db, "another").status

    crew = team(work)
    assert crew.run(goal(), db, "run").tasks["t"].output == "done"


def test_a_run_id_is_never_run_over(db):
    work = Spy(lambda turn: "work")
    crew = team(work)
    result = crew.run(goal(), db, "run")
    with pytest.raises(InputError, match="exists already"):
        crew.run(goal(), db, "run")
    assert (crew.resume("run", db), len(work.turns)) == (result, 1)


def test_cancelling_charges_what_was_reserved_and_can_be_resumed():
    release = threading.Event()

    def work(turn):
        with turn.reserve(tokens=100):
            if not release.is_set():
                run.cancel()
                release.wait(PATIENCE)

    crew = team(work)
    run = crew.start(goal())
    stopped = run.finish()
    assert (stopped.reason, stopped.spend.tokens) == ("cancelled", 100)
    release.set()
    result = run.finish()
    assert (result.status, result.spend.tokens, result.spend.steps) == ("done", 200, 1)


def test_a_resume_with_fewer_lanes_is_that_narrow_at_once():
    crew = team(work := Spy(lambda turn: None), max_children=4)
    with pytest.raises(Cut):
        crew.start(numbered(4), run_id="run").finish(cut_at(1))

    def watch(view):
        assert len(work.turns) <= view.state["step"] + 1

    assert crew.open("run", limits=Limits(max_children=1)).finish(watch).status == "done"


def test_a_resume_by_a_team_without_the_runs_roles_is_refused(tmp_path):
    team(lambda turn: "work", approve, max_steps=1).run(goal(), tmp_path / "db", "run")
    with pytest.raises(InputError, match="unknown role 'critic'"):
        Team([Role(id="worker", agent=approve)]).resume("run", tmp_path / "db")


def test_cancelling_arun_cancels_its_agents_and_frees_the_run():
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def work(turn):
            if started.is_set():
                return "work"
            started.set()
            try:
                await asyncio.sleep(PATIENCE)
            finally:
                cancelled.set()

        crew = team(work)
        running = asyncio.create_task(crew.arun(goal(), run_id="run"))
        await started.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await cancelled.wait()
        return await crew.aresume("run")

    assert asyncio.run(main()).status == "done"


@pytest.mark.not_on("postgres")  # it is about the file
def test_resuming_from_a_missing_database_creates_none(tmp_path):
    with pytest.raises(InputError, match="there is no database"):
        team(approve).resume("run", tmp_path / "missing")
    assert not (tmp_path / "missing").exists()


def test_a_stop_during_the_check_keeps_the_work(tmp_path):
    crew = team(work := Spy(lambda turn: "work"))
    run = crew.start(goal(Task(id="t", check="test -e begun || { touch begun; sleep 600; }")))
    spawn(lambda: (until((tmp_path / "begun").exists), run.cancel()))
    assert run.finish().reason == "cancelled"
    assert (run.finish().status, len(work.turns)) == ("done", 1)


def test_driven_time_counts_though_no_turn_came_back():
    def interrupt(view):
        time.sleep(0.2)
        raise KeyboardInterrupt

    crew = team(work := Spy(lambda turn: "work"), max_seconds=0.1)
    with pytest.raises(KeyboardInterrupt, match="'run' can be resumed"):
        crew.start(goal(), run_id="run").finish(interrupt)
    assert (crew.resume("run").reason, work.turns) == ("max_seconds", [])


def test_a_resume_tries_a_failed_goal_check_again(tmp_path):
    crew = team(lambda turn: "work")
    assert crew.run(goal(check="test -e mended"), run_id="run").reason == "goal_check"
    (tmp_path / "mended").touch()
    assert crew.resume("run").status == "done"


@pytest.mark.replays_itself
def test_a_run_keeps_its_limits_and_says_so_if_the_teams_differ(tmp_path):
    team(lambda turn: "work", max_steps=1).run(numbered(2), tmp_path / "db", "run")
    with pytest.warns(UserWarning, match="keeps its own max_steps of 1"):
        result = team(lambda turn: "work", max_steps=9).resume("run", tmp_path / "db")
    assert result.reason == "max_steps"


@pytest.mark.replays_itself
@pytest.mark.parametrize("how", ["resume", "aresume", "step"])
def test_the_warning_of_an_ignored_limit_points_at_the_users_line(tmp_path, how):
    db, crew = tmp_path / "db", team(lambda turn: "work", max_steps=9)
    team(lambda turn: "work", max_steps=1).run(numbered(2), db, "run")

    async def go_on():
        if how == "resume":
            return crew.resume("run", db)
        if how == "aresume":
            return await crew.aresume("run", db)
        with crew.open("run", db) as run:
            return run.step()

    with pytest.warns(UserWarning, match="keeps its own max_steps") as caught:
        asyncio.run(go_on())
    [warning] = [each for each in caught if each.category is UserWarning]
    assert warning.filename == __file__
    assert '("run", db)' in linecache.getline(__file__, warning.lineno)


def test_a_watcher_sees_only_what_is_stored_and_does_not_wait_for_the_next_turn(tmp_path):
    db, seen = tmp_path / "runs.db", threading.Event()
    crew = team(lambda turn: turn.handoff.task_id == "a" or seen.wait(PATIENCE), max_children=2)

    def watch(view):
        assert len(crew.open("r", db).state.ledger) >= len(view.ledger())
        if view.status("a") == "accepted":
            seen.set()

    result = crew.start(goal("a", "b"), db, "r").finish(watch)
    assert result.tasks["b"].output is True
