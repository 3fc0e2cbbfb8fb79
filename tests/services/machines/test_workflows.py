"""A workflow whose worker, or whose driver, is in another process and is killed."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from handrail import Limits, Workflow, durable
from handrail.threads import spawn
from tests.kit import PATIENCE, until
from tests.workflow.kit import ROOT, chain, inner

PROGRAM = """
import sys, threading
from tests.services.machines.test_workflows import flow

role, db, executor = sys.argv[1:]
if role == "driver":
    flow().run({"count": 0}, db, "run", executor=executor)
else:
    with flow().worker(db, executor):
        threading.Event().wait()
"""


@durable
def refund():
    with Path("refunds").open("a") as file:
        file.write("refund ")


def flow():
    def marking(name):
        def node(state):
            if name == "held":
                refund()
            with Path("ran").open("a") as file:
                file.write(f"{name} ")
            until(lambda: name != "held" or Path("go").exists())
            return {"log": [name]}

        return node

    subgraph = inner(b=marking("b"), held=marking("held"))
    return Workflow(chain(a=marking("a"), outer=subgraph, last=marking("last")))


def ran():
    return Path("ran").read_text().split() if Path("ran").exists() else []


@pytest.fixture
def started(postgres, temporal):
    """Starts a driver or a worker. Has the `db` and the `executor` that they share."""

    def start(role):
        argv = [sys.executable, "-c", PROGRAM, role, start.db, start.executor]
        process = processes.enter_context(subprocess.Popen(argv, env=os.environ | paths))
        processes.callback(process.kill)
        return process

    start.db, start.executor = postgres.new_db(), temporal.new_executor()
    paths = {"PYTHONPATH": str(ROOT)}
    with ExitStack() as processes:
        yield start


def test_a_graph_moves_to_another_worker_and_runs_no_finished_node_again(started):
    first, run = (
        started("worker"),
        flow().start({"count": 0}, started.db, executor=started.executor),
    )
    driving = spawn(run.finish)
    until(lambda: "held" in ran())
    first.kill()
    first.wait()
    Path("go").touch()
    with flow().worker(started.db, started.executor):
        result = driving.result(PATIENCE)
    assert result.output["log"] == ["a", "b", "held", "last"]
    assert ran() == ["a", "b", "held", "held", "last"]
    assert Path("refunds").read_text() == "refund "


def test_a_worker_that_lacks_a_key_of_the_runs_config_stops_the_run(started):
    Path("go").touch()
    first = Workflow(flow().graph, Limits(max_steps=1), config={"configurable": {"model": "a"}})
    first.run({"count": 0}, started.db, "run")
    with flow().worker(started.db, started.executor):
        result = flow().resume("run", started.db, Limits(max_steps=9), executor=started.executor)
    assert (result.reason, ran()) == ("executor", ["a"])
    assert "the configurable key 'model'" in result.ledger[-1].reason


def test_what_a_worker_finishes_after_its_driver_was_killed_is_kept(started, postgres):
    with flow().worker(started.db, started.executor):
        driver = started("driver")
        until(lambda: "held" in ran())
        driver.kill()
        driver.wait()
        Path("go").touch()
        until(
            lambda: postgres.sql("SELECT 1 FROM handrail_parcels WHERE kind = 'graph'", started.db)
        )
        result = flow().resume("run", started.db, executor=started.executor)
    assert result.output["log"] == ran() == ["a", "b", "held", "last"]
