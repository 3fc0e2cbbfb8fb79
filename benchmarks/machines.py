"""A driver, worker processes, Postgres and Temporal: how full the lanes are, and who pays what."""

import json
import subprocess
import sys
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import psutil
import psycopg
from langgraph.checkpoint.postgres import PostgresSaver

from benchmarks.apart import apart, by_name
from benchmarks.peers.scripts import text_of
from benchmarks.work import AMPLE_TOKENS, approve, tasks_run
from handrail import Result, Turn
from handrail.graph.replay import config_for
from handrail.spec import load_spec
from handrail.threads import spawn
from tests.servers import Postgres, Temporal

TURNS, SECONDS, LANES, WORKERS = 2000, 2, 64, 4
_SECONDS_AT_REST = 15
_ROOT = Path(__file__).parents[1]
_SIZE = (
    "SELECT sum(pg_total_relation_size(oid))::float FROM pg_class"
    " WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"
)
_WRITTEN = "SELECT pg_current_wal_lsn() - '0/0', pg_current_xact_id()::text::bigint"


class Fleet(NamedTuple):
    postgres: Postgres
    db: str
    run: Callable[[], Result]
    cpu: Callable[[], Counter[str]]


def machines() -> dict[str, Any]:
    parts = (_full_lanes, _flat_out, _at_rest, _savers)
    return by_name(ChainMap(*(apart(part) for part in parts)) for _ in range(3))


def act(turn: Turn) -> object:
    with turn.reserve(tokens=200) as charge:
        time.sleep(float(turn.handoff.objective))
        charge.settle(tokens=150)
    return approve(turn) if turn.role.lane == "reviewer" else text_of(turn.id)


def _full_lanes() -> dict[str, float]:
    with _fleet(TURNS, SECONDS) as fleet, _counting() as counts:
        [written], cpu, began = fleet.postgres.sql(_WRITTEN), fleet.cpu(), time.perf_counter()
        stolen, result = _stolen(), fleet.run()
        seconds, used = time.perf_counter() - began, fleet.cpu() - cpu
        assert (result.status, result.spend.tokens) == ("done", 150 * TURNS)
        round_trips, [(wal, commits)] = counts["round trips"], fleet.postgres.sql(_WRITTEN)
        return {
            "busy": 100 * TURNS * SECONDS / (LANES * seconds),
            "stolen": 100 * (_stolen() - stolen) / (seconds * psutil.cpu_count()),
            "kb": fleet.postgres.sql(_SIZE, fleet.db)[0][0] / 1000 / TURNS,
            "wal kb": float(wal - written[0]) / 1000 / TURNS,
            "commits": (commits - written[1]) / TURNS,
            "round trips": round_trips / TURNS,
            **{f"{name} ms": 1000 * used[name] / TURNS for name in cpu},
        }


def _flat_out() -> dict[str, float]:
    with _fleet(TURNS // 2, 0) as fleet:
        began = time.perf_counter()
        return {"turns a second": fleet.run().spend.steps / (time.perf_counter() - began)}


def _at_rest() -> dict[str, float]:
    """While all the lanes are in long turns, there are only looks and heartbeats."""
    with _fleet(2 * LANES, _SECONDS_AT_REST + 6) as fleet:
        running = spawn(fleet.run)
        time.sleep(5)
        cpu = fleet.cpu()
        time.sleep(_SECONDS_AT_REST)
        used = fleet.cpu() - cpu
        assert running.result().status == "done"
        return {f"{name} ms a second": 1000 * used[name] / _SECONDS_AT_REST for name in cpu}


@contextmanager
def _fleet(turns: int, seconds: float) -> Iterator[Fleet]:
    with ExitStack() as held:
        folder = Path(held.enter_context(TemporaryDirectory()))
        postgres = held.enter_context(Postgres(folder / "postgres"))
        temporal = held.enter_context(Temporal(folder / "temporal", is_durable=False))
        db, executor, path = postgres.new_db(), temporal.url(), _spec(folder, turns, seconds)
        workers = [held.enter_context(_worker(path, db, executor)) for _ in range(WORKERS)]
        spec = load_spec(path)
        pids = {
            "driver": [psutil.Process().pid],
            "workers": [worker.pid for worker in workers],
            "postgres": [postgres.process.pid],
            "temporal": [temporal.process.pid],
        }
        run = partial(spec.team.run, spec.goal, db, executor=executor)
        yield Fleet(postgres, db, run, partial(_cpu, pids))


def _savers() -> dict[str, float]:
    """The same run, with local turns, on our checkpoints and on LangGraph's."""
    figures, (team, goal) = {}, tasks_run(300)
    with TemporaryDirectory() as folder, Postgres(folder) as postgres:

        def ours(db: str) -> Any:
            return team.run(goal, db)

        def stock(db: str) -> Any:
            with PostgresSaver.from_conn_string(db) as saver:
                saver.setup()
                graph, given = team.graph(db).compile(saver), {"goal": goal.to_json()}
                return graph.invoke(given, config_for("run"), durability="sync")["result"]

        for run in (ours, stock):
            db, [(_, before)] = postgres.new_db(), postgres.sql(_WRITTEN)
            began = time.perf_counter()
            turns = run(db).spend.steps
            figures[f"{run.__name__} ms"] = 1000 * (time.perf_counter() - began) / turns
            figures[f"{run.__name__} kb"] = postgres.sql(_SIZE, db)[0][0] / 1000 / turns
            figures[f"{run.__name__} commits"] = (postgres.sql(_WRITTEN)[0][1] - before) / turns
    return figures


def _spec(folder: Path, turns: int, seconds: float) -> Path:
    lanes = {"writer": "worker", "critic": "reviewer"}
    agent = "benchmarks.machines:act"
    spec = {
        "goal_id": "wide",
        "objective": str(seconds),
        "limits": {"max_children": LANES, "max_tokens": AMPLE_TOKENS},
        "roles": [{"agent_id": name, "lane": lanes[name], "python": agent} for name in lanes],
        "tasks": [{"id": f"t{number}"} for number in range(turns // 2)],
    }
    (path := folder / "spec.json").write_text(json.dumps(spec))
    return path


@contextmanager
def _worker(spec: Path, db: str, executor: str) -> Iterator[subprocess.Popen[bytes]]:
    flags = ["--db", db, "--executor", executor, f"--concurrency={LANES // WORKERS}"]
    argv = [sys.executable, "-m", "handrail", "worker", str(spec), *flags]
    with (
        TemporaryDirectory() as folder,
        (log := Path(folder, "log")).open("w") as file,
        subprocess.Popen(argv, cwd=_ROOT, stderr=file) as worker,
    ):
        try:
            while " serves " not in log.read_text():
                assert worker.poll() is None, log.read_text()
                time.sleep(0.1)
            yield worker
        finally:
            worker.terminate()


@contextmanager
def _counting() -> Iterator[Counter[str]]:
    """Each wait of psycopg's is one exchange with the server, or a few for a new statement."""
    counts, wait = Counter[str](), psycopg.Connection.wait

    def counted(*arguments: Any, **settings: Any) -> Any:
        counts["round trips"] += 1
        return wait(*arguments, **settings)

    with mock.patch.object(psycopg.Connection, "wait", counted):
        yield counts


def _stolen() -> float:
    """The seconds for which a virtual machine's host has kept its cores from it."""
    return getattr(psutil.cpu_times(), "steal", 0)


def _cpu(pids: dict[str, list[int]]) -> Counter[str]:
    """Seconds. Postgres has a process for each connection, and others that have ended."""
    seconds = Counter[str]()
    for name, processes in pids.items():
        for process in map(psutil.Process, processes):
            below = process.children() if name == "postgres" else []
            for each in [process, *below]:
                with suppress(psutil.NoSuchProcess):
                    seconds[name] += sum(each.cpu_times()[: 4 if name == "postgres" else 2])
    return seconds
