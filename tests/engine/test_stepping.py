"""Stepping through a run, and reading its state at any step."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from handrail import Ask, Done, InputError, Limits, RunBusy, Task, Verdict
from handrail.store import Store
from tests.kit import PATIENCE, Spy, approve, goal, numbered, team, until, write


def draft(turn):
    with turn.reserve(tokens=20) as charge:
        charge.settle(tokens=10)
    return f"v{turn.handoff.attempt}"


def is_not_the_first(handoff):
    return "Again." if handoff.output == "v1" else None


def decisions(step):
    return [(each.gate, each.admitted, each.reason) for each in step.gates]


def test_a_step_says_what_happened(db):
    crew = team(work := Spy(draft), approve, gates=[is_not_the_first])
    run = crew.start(goal(Task(id="t", brief="Write", check="true")), db)
    first = run.step()
    assert (first.number, first.task_id, first.role) == (1, "t", "worker")
    assert (first.handoff, first.returned) == (work.handoffs[0], Done("v1"))
    assert decisions(first) == [
        ("check", True, "`true` exited 0"),
        ("is_not_the_first", False, "Again."),
        ("handoff", False, "Again."),
    ]
    second, third = run
    assert second.nodes == ["collect", "worker", "orchestrator"]
    assert (second.handoff.feedback, second.spend.tokens) == (["Again."], 10)
    assert {"frontier", "leases", "ledger", "spend"} <= {
        *second.changed
    } and "tasks" not in second.changed
    assert (third.returned, third.nodes[-1]) == (Verdict(True), "finish")
    assert (third.state.spend.tokens, third.state.tasks["t"].status) == (20, "accepted")
    assert run.step() is None
    result = run.finish()
    assert [entry for step in (first, second, third) for entry in step.entries] == result.ledger


def test_stepping_decides_just_what_running_does():
    crew, tasks = team(draft, approve, gates=[is_not_the_first]), numbered(3)
    run = crew.start(tasks)
    assert run.until(lambda step: step.state.tasks["t0"].status == "accepted").number == 3
    assert run.step(node=True).nodes == ["collect"]
    assert run.step().nodes == ["worker", "send_back", "orchestrator"]
    assert run.finish().ledger == crew.run(tasks).ledger
    assert run.until(lambda step: True) is None


def test_the_finer_mode_stops_at_every_node():
    run = team(work := Spy(draft)).start(goal())
    seen = [
        (*step.nodes, len(work.turns), len(step.gates))
        for step in iter(lambda: run.step(node=True), None)
    ]
    assert seen == [
        ("intake", 0, 0),
        ("collect", 0, 0),
        ("orchestrator", 0, 0),
        ("collect", 1, 0),
        ("worker", 1, 1),
        ("orchestrator", 1, 0),
        ("finish", 1, 0),
    ]


def test_between_steps_no_turn_starts_and_the_clock_stands(pauses):
    run = team(work := Spy(draft), max_children=2, max_seconds=100).start(numbered(6))
    for taken in range(1, 7):
        assert run.step().number == taken
        pauses.append(1000)
        assert len(work.turns) <= taken + 1
    assert run.finish().status == "done"


def test_a_step_takes_its_landing_along_and_no_other_turn(repo):
    project = repo({"a": ""})
    crew = team(
        lambda turn: write(turn.workdir, {turn.handoff.task_id: "x"}),
        workspace=project.workspace(),
        max_children=3,
    )
    steps = list(crew.start(goal(*(Task(id=name, writes=name) for name in "bcde"))))
    assert [step.number for step in steps] == [1, 2, 3, 4]
    for step in steps:
        assert [each.gate for each in step.gates][:2] == ["handoff", "landing"]
        assert step.state.tasks[step.task_id].commit == step.state.head
    assert steps[-1].gates[-1].gate == "audit"


def test_async_iteration_runs_async_agents_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def work(turn):
            return asyncio.get_running_loop() is loop

        run = team(work).start(numbered(4))
        assert (await run.auntil(lambda step: step.number == 2)).task_id == "t1"
        assert [step.returned.output async for step in run] == [True, True]
        assert (await run.afinish()).status == "done"

    asyncio.run(main())


def test_a_blocking_step_is_refused_where_it_would_block_a_running_turn():
    async def main():
        go = asyncio.Event()

        async def work(turn):
            return turn.handoff.task_id == "t0" or await go.wait()

        run = team(work, max_children=2).start(numbered(2))
        await run.astep()
        with pytest.raises(InputError, match=r"await run\.astep"):
            run.step()
        go.set()
        assert (await run.afinish()).status == "done"

    asyncio.run(main())


def test_an_async_agent_keeps_one_http_client(provider):
    """N5."""
    client, loops = httpx.AsyncClient(trust_env=False), []

    async def work(turn):
        loops.append(asyncio.get_running_loop())
        return (await client.get(provider.url)).status_code > 0

    crew = team(work, max_attempts=1)
    run = crew.start(numbered(3))
    run.step()
    asyncio.run(run.astep())
    results = [run.finish(), crew.run(numbered(2)), crew.run(numbered(2))]
    assert [result.status for result in results] == ["done"] * 3
    assert (len(loops), len(set(loops))) == (7, 1)


def test_an_interrupted_step_goes_on_and_is_returned_by_the_next_call():
    """N4."""
    interrupted = threading.Event()

    def work(turn):
        if turn.handoff.task_id == "t0":
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(PATIENCE)
        return draft(turn)

    run = team(spy := Spy(work)).start(numbered(2))
    with pytest.raises(KeyboardInterrupt):
        run.step()
    interrupted.set()
    assert (run.step().task_id, spy.task_ids) == ("t0", ["t0"])
    assert (run.finish().spend.tokens, spy.task_ids) == (20, ["t0", "t1"])


def test_a_run_that_is_opened_again_is_taken_over_and_nothing_is_paid_twice(db):
    """N4."""
    go = threading.Event()
    work = Spy(lambda turn: (turn.handoff.task_id != "t1" or go.wait(PATIENCE)) and draft(turn))
    crew = team(work, max_children=2)
    old = crew.start(numbered(4), db, "run")
    old.step()
    threading.Timer(0.3, go.set).start()
    with pytest.raises(InputError, match="exists already"):
        crew.start(numbered(4), db, "run").step()
    assert crew.open("run", db).step().number == 2
    assert old.step().number == 3
    assert (old.finish().spend.tokens, sorted(work.task_ids)) == (40, ["t0", "t1", "t2", "t3"])


def test_a_paused_run_holds_its_lock_until_it_is_closed_dropped_or_stopped(cli):
    crew = team(draft)
    with crew.start(numbered(4), "db", "run") as run:
        run.step()
        is_driven = Store("db").drivers.is_driven
        assert is_driven("run")
    assert not is_driven("run")
    crew.open("run", "db").step()
    gc.collect()
    until(lambda: not is_driven("run"))
    run.step()
    assert cli("stop", "run", "--db", "db").stdout.endswith("has stopped.\n")
    assert (run.step(), run.step(), run.finish().reason) == (None, None, "cancelled")
    assert run.finish().spend.tokens == 40


@pytest.mark.slow
def test_a_program_that_ends_between_steps_leaves_a_run_that_resumes():
    program = """
import time
from tests.kit import numbered, team
run = team(lambda turn: turn.handoff.task_id == "t0" or time.sleep(600), max_children=2).start(
    numbered(2), "db", "run"
)
run.step()
"""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    ran = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, timeout=PATIENCE
    )
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert team(work := Spy(draft), max_children=2).resume("run", "db").status == "done"
    assert work.task_ids == ["t1"]


def test_stepping_goes_on_once_a_question_is_answered():
    crew = team(lambda turn: turn.handoff.feedback or Ask("Which?"))
    run = crew.start(goal())
    [asked] = run
    crew.answer(run.run_id, {asked.state.questions[0].id: "This"})
    assert run.step().returned.output == ["This"]


def test_the_state_at_any_step_is_what_that_step_left(db):
    crew = team(draft, approve, gates=[is_not_the_first], max_children=2, max_steps=4)
    run = crew.start(numbered(2), db, "run")
    with pytest.raises(InputError, match="has not begun"):
        run.fork(0)
    steps = [*run, *crew.open("run", db, Limits(max_steps=9))]
    opened = crew.open("run", db)
    for step in steps:
        if step.number != 4:  # the resume, which changed the limits, follows that one
            assert opened.at(step.number) == step.state
    assert (opened.at(0).spend.tokens, opened.at(-1), opened.at(-2).step) == (0, opened.state, 5)
    with pytest.raises(InputError, match="has steps 0 to 6, not 7"):
        opened.at(7)


def test_two_steps_can_be_compared():
    run = team(draft, approve).start(goal())
    run.finish()
    assert run.diff(1, 2) == {
        "tasks.t.status": ("open", "accepted"),
        "tasks.t.lease": ("t/2", None),
    }
    assert run.diff(0, 1)["tasks.t.output"] == (None, "v1")


def test_a_run_that_has_not_begun_has_a_state():
    run = team(work := Spy(lambda turn: "work")).start(goal())
    assert (run.state.step, run.at(0).tasks["t"].status, work.turns) == (0, "open", [])
    assert "1 open" in run.state._repr_html_()


def test_a_step_is_named_by_a_whole_number_or_by_itself():
    run = team(work := Spy(lambda turn: "work")).start(numbered(2))
    with pytest.raises(InputError, match="a function of the step, not 2"):
        run.until(2)
    assert work.turns == []
    first, second = run
    assert run.diff(first, second.state) == run.diff(-2, 2) != {}
    for wrong in (1.5, "1", None):
        with pytest.raises(InputError, match="a whole number"):
            run.at(wrong)


def test_one_async_step_is_taken_at_a_time():
    async def is_last(step):
        return step.task_id == "t2"

    async def main():
        async with team(lambda turn: "work").start(numbered(3)) as run:
            taken, refused = await asyncio.gather(run.astep(), run.astep(), return_exceptions=True)
            return taken.number, type(refused), (await run.auntil(is_last)).number

    assert asyncio.run(main()) == (1, RunBusy, 3)
