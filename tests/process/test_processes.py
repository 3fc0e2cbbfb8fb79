"""Time limits end whole process trees, and nothing fills the memory."""

import asyncio
import os
import queue
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest

from handrail import Task
from handrail.process import launcher
from handrail.threads import CancelScope
from tests.kit import PATIENCE, entries, goal, is_running, pids, team

pytestmark = pytest.mark.conformance

# Children that ignore SIGTERM, leave the session, or drop their environment.
SCATTER = """
sh -c 'trap "" TERM; exec sleep 600' & a=$!
b=$(setsid sh -c 'sleep 600 >/dev/null & echo $!')
c=$(env -i /bin/sh -c 'sleep 600 >/dev/null & echo $!')
echo $a $b $c > pids
"""


@pytest.mark.parametrize(
    ("agent", "check", "limits", "said"),
    [
        (SCATTER, None, {}, "every task is accepted"),
        (f"{SCATTER} wait", None, {"turn_seconds": 1}, "turn_seconds"),
        (f"{SCATTER} wait", None, {"max_seconds": 1}, "max_seconds"),
        ("true", f"{SCATTER} wait", {"check_seconds": 1}, "ran out of time"),
    ],
)
@pytest.mark.slow
def test_every_process_is_gone_and_there_is_one_result(agent, check, limits, said):
    """R4."""
    result = team(["sh", "-c", agent], max_attempts=1, **limits).run(
        goal(Task(id="t", check=check))
    )
    assert not any(map(is_running, pids()))
    assert any(said in entry.reason for entry in result.ledger)
    assert len(entries(result, "returned")) == ("max_seconds" not in limits)


def test_a_process_of_the_users_own_is_left_alone():
    def work(turn):
        started.set()
        return launched.wait(PATIENCE)

    started, launched, own = threading.Event(), threading.Event(), []

    def launch():
        started.wait(PATIENCE)
        own.append(subprocess.Popen(["sleep", "600"]))
        launched.set()

    threading.Thread(target=launch).start()
    team(work).run(goal(Task(id="t", check="true")))
    with own[0] as process:
        assert process.poll() is None
        process.kill()


def blocks(turn):
    subprocess.run(
        ["sh", "-c", f"{SCATTER} wait"], env={"PATH": "/usr/bin:/bin"}, start_new_session=True
    )


async def awaits(turn):
    await (await asyncio.create_subprocess_shell(f"{SCATTER} wait", start_new_session=True)).wait()


@pytest.mark.parametrize("work", [blocks, awaits])
@pytest.mark.slow
def test_what_a_python_agent_started_ends_with_its_time(work):
    result = team(work, turn_seconds=1, max_attempts=1).run(goal())
    assert (result.reason, any(map(is_running, pids()))) == ("tasks_failed", False)


def test_a_late_result_is_refused_and_its_spend_is_still_charged():
    """R5."""
    given_up, threads = threading.Event(), []

    def work(turn):
        if turn.handoff.attempt > 1:
            given_up.set()
            threads[0].join(PATIENCE)
            return "in time"
        threads.append(threading.current_thread())
        with turn.reserve(tokens=100) as charge:
            given_up.wait(PATIENCE)
            charge.settle(tokens=130)
        with pytest.raises(BaseException, match="the turn is over"), turn.reserve(tokens=1):
            pass
        return "late"

    result = team(work, turn_seconds=1).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ("in time", 130)
    assert "came after the turn had been given up" in entries(result, "refused")[1].reason


def test_a_slow_live_owner_keeps_its_lease(pauses):
    """R5, on a fake clock."""
    billed = threading.Event()

    def work(turn):
        with turn.reserve(tokens=1):
            pauses.append(3000)
        return billed.wait(PATIENCE)

    run = team(work).start(goal())
    result = run.finish(lambda view: view.spend.tokens and billed.set())
    assert (result.status, result.spend.steps, result.spend.seconds > 3000) == ("done", 1, True)


def test_a_command_that_is_stopped_can_still_report_what_it_spent():
    report = """echo '{"kind": "failed", "usage": {"tokens": 7}}'"""
    Path("report").write_text(report)
    crew = team(["sh", "-c", "trap 'sh report' TERM; sleep 600 & wait"], max_seconds=1)
    assert crew.run(goal()).spend.tokens == 7


@pytest.mark.parametrize(("agent", "check"), [("yes", None), ("yes >&2", None), ("true", "yes")])
def test_what_prints_for_ever_is_ended(agent, check, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_PRINTED_BYTES", 1_000_000)
    result = team(["sh", "-c", agent], max_attempts=1).run(goal(Task(id="t", check=check)))
    [feedback] = result.tasks["t"].feedback
    assert "printed more than 256,000,000 bytes" in feedback and len(feedback) < 9_000


def test_a_python_agents_process_is_out_of_reach_of_the_terminals_signals():
    def work(turn):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            return os.getpgid(process.pid) != os.getpgrp()

    assert team(work).run(goal()).tasks["t"].output is True


def test_an_abandoned_thread_starts_no_process_and_no_nested_turn():
    is_over, seen = threading.Event(), queue.Queue()

    def work(turn):
        run.cancel()
        is_over.wait(PATIENCE)
        with pytest.raises(ChildProcessError):
            subprocess.run(["touch", "ran"])
        seen.put(team(["touch", "ran"]).run(goal()).reason)

    run = team(work).start(goal())
    assert run.finish().reason == "cancelled"
    is_over.set()
    assert (seen.get(timeout=PATIENCE), Path("ran").exists()) == ("cancelled", False)


@pytest.mark.not_on("temporal")  # what stops a driver does not shut a worker's machine down
def test_a_turn_that_fails_once_the_run_is_stopping_uses_no_attempt():
    def work(turn):
        if not stops:
            return "work"
        stops.pop()()
        told.wait(PATIENCE)
        raise OSError("the shutdown took my server")

    told, crew = threading.Event(), team(work, max_attempts=1, max_children=2)
    stops = [(run := crew.start(goal())).stop]
    with mock.patch.object(
        CancelScope,
        "begin_stop",
        lambda cancel_scope, warn=CancelScope.begin_stop: (warn(cancel_scope), told.set()),
    ):
        assert run.finish().reason == "cancelled"
    assert run.finish().status == "done"


def test_a_script_that_is_ended_does_not_go_on_to_its_next_command():
    step = "(sh -c 'echo $$ >> pids; exec sleep 600'; echo > went-on) &"
    script = f"for _ in $(seq 30); do {step} done; until [ $(wc -l < pids) = 30 ]; do :; done"
    Path("pids").touch()
    assert team(["sh", "-c", script]).run(goal("t")).status == "done"
    assert not Path("went-on").exists()
