"""What a turn costs, counted and never timed. `make bench` has the clock."""

import gc
import sqlite3
import subprocess
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from langchain_core.language_models import FakeListChatModel

from handrail import Done, Limits, Role, Task, Team, Transfer
from handrail.agents import chat
from handrail.testing import ScriptedModel
from tests.kit import PATIENCE, approve, goal, numbered, team, write

pytestmark = pytest.mark.replays_itself  # a replay would be counted too

MOST = {"supersteps": 3.2, "statements": 21, "bytes": 10_000}
MOST_GROWTH = 1.05
MOST_GIT_CALLS = 18  # for a turn and its landing


def paid_output(turn):
    with turn.reserve(tokens=10):
        return turn.id.ljust(500, ".")


def many_tasks(count):
    tasks = [Task(id=f"t{n}", after=[f"t{n - 16}"] * (n >= 16)) for n in range(count // 2)]
    return team(paid_output, approve, max_children=8, max_tokens=10**6), goal(*tasks)


def many_handoffs(count):
    def passing_to(other):
        def work(turn):
            is_last = int(turn.id.rpartition("/")[2]) == count
            return Done("end") if is_last else Transfer(other, output=paid_output(turn))

        return work

    pairs = ("ab", "ba")
    roles = [Role(id=own, agent=passing_to(other), transfers_to=[other]) for own, other in pairs]
    return Team(roles, Limits(max_handoffs=count, max_tokens=10**6)), goal(Task(id="t", role="a"))


def counted(work, turns):
    """For each turn. `calls` are of Python functions, in the thread that runs the graph."""
    counts, connect, db = Counter(), sqlite3.connect, Path(f"{turns}.db")

    def traced(*arguments, **settings):
        connection = connect(*arguments, **settings)
        connection.set_trace_callback(lambda _: counts.update(["statements"]))
        return connection

    def on_call(*_):
        counts["calls"] += 1

    crew, given = work(turns)
    run, tracer = crew.start(given, db), sys.gettrace()
    with mock.patch.object(sqlite3, "connect", traced):
        sys.settrace(on_call)
        try:
            result = run.finish(lambda view: counts.update(["supersteps"]))
        finally:
            sys.settrace(tracer)
    assert (result.status, result.spend.steps) == ("done", turns)
    counts["bytes"] = db.stat().st_size
    return {name: count / turns for name, count in counts.items()}


@pytest.mark.slow
@pytest.mark.parametrize("work", [many_tasks, many_handoffs])
def test_a_turn_is_cheap_and_no_dearer_in_a_long_run(work):
    counted(work, 2)  # imports and caches
    short, long = counted(work, 100), counted(work, 600)
    assert set(short) == {*MOST, "calls"}
    assert {name: short[name] for name in MOST if short[name] > MOST[name]} == {}
    grown = {name: long[name] / short[name] for name in short}
    assert {name: ratio for name, ratio in grown.items() if ratio > MOST_GROWTH} == {}


@pytest.mark.parametrize("calls", [0, 1])
def test_a_finished_turn_is_freed_without_the_garbage_collector(calls):
    meters, model = weakref.WeakSet(), FakeListChatModel(responses=["Hoot."])

    def work(turn):
        meters.add(turn.meter)
        for _ in range(calls):
            model.invoke("Hello")
        return len(meters)

    gc.disable()
    try:
        result = team(work, max_children=1).run(numbered(20))
    finally:
        gc.enable()
    assert max(task.output for task in result.tasks.values()) < 10  # a thread may be slow to end


def test_a_warm_clone_is_mended_and_not_made_again(repo, monkeypatch):
    project = repo({f"folder {n % 10}/{n}": "" for n in range(100)})
    commands, stamps, run = [], [], subprocess.run

    def noted(argv, **settings):
        commands.append(argv)
        return run(argv, **settings)

    def work(turn):
        untouched = (turn.workdir / "folder 0/0").stat()
        stamps.append((len(commands), untouched.st_ino, untouched.st_mtime_ns))
        write(turn.workdir, {turn.handoff.task_id: "new"})

    monkeypatch.setattr(subprocess, "run", noted)
    tasks = [Task(id=f"t{n}", writes=f"t{n}", after=[f"t{n - 1}"] * (n > 0)) for n in range(6)]
    assert team(work, workspace=project.workspace()).run(goal(*tasks)).status == "done"
    assert len({stamp[1:] for stamp in stamps}) == 1
    assert 0 < (stamps[-1][0] - stamps[1][0]) / 4 <= MOST_GIT_CALLS


def test_a_chat_model_has_one_graph_for_all_its_turns_and_each_turn_keeps_its_own_ending():
    together = threading.Barrier(4, timeout=PATIENCE)

    def reply(call):
        together.wait()
        return call.text.partition("Do ")[2].split()[0]

    crew = team(ScriptedModel(reply), max_children=4)
    assert crew.run(numbered(4)).status == "done"
    with mock.patch.object(chat, "create_agent", wraps=chat.create_agent) as create:
        result = crew.run(numbered(12))
    assert create.call_count <= 4  # the first turns may race to compile it
    assert all(task.output == task_id for task_id, task in result.tasks.items())
