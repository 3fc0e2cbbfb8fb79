"""Long conversations: what is paid twice when they are resumed, and what it takes to store them."""

import json
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.apart import apart
from benchmarks.calls.agent import TOOL, Message, command, converse, look
from benchmarks.calls.provider import GPT, Request, serving
from benchmarks.calls.texts import code, prose
from benchmarks.repository import new_repository
from benchmarks.work import AMPLE_TOKENS, LANES, new_db
from handrail import Goal, Limits, Role, Task, Team, Workspace
from tests.provider import Reply, Tool

FUNCTION, CHAT, COMMAND = "A function with an SDK", "A chat model as the role", "A command"
_RESUMED_CALLS, _STORED_CALLS = 40, 200
_PARTS = 8  # the cap starts at one part of the whole bill, and each resume adds another
_TEXT_A_CALL = (1500, 300)


def paid_twice() -> dict[str, dict[str, float]]:
    return {kind: apart(_paid_twice, kind) for kind in (FUNCTION, CHAT, COMMAND)}


def stored_calls() -> list[dict[str, object]]:
    return [apart(_stored, kind, size) for kind in (FUNCTION, CHAT) for size in _TEXT_A_CALL]


def _paid_twice(kind: str) -> dict[str, float]:
    model = partial(_model, _RESUMED_CALLS, _edit if kind == CHAT else partial(_look, 1500))
    jobs = [Task(id=f"job{n}", brief=f"Do job {n}.", writes=f"job{n}/") for n in range(LANES)]

    def bill_and_stops(step: int) -> tuple[int, int]:
        with (
            serving(model, seconds=0.01) as bill,
            new_repository(["start"]) as repo,
            new_db() as db,
        ):
            limits = Limits(max_children=LANES, max_tokens=step or None)
            team = Team([_role(kind)], limits, Workspace(repo=repo) if kind == CHAT else None)
            result, stops = team.run(Goal(id="jobs", tasks=jobs), db, "run"), 0
            while result.reason == "max_tokens" and (stops := stops + 1) < 4 * _PARTS:
                result = team.resume("run", db, Limits(max_tokens=(stops + 1) * step))
        assert result.status == "done" and len(bill) >= LANES * _RESUMED_CALLS, result
        return sum(each.tokens for each in bill), stops

    uncapped, _ = bill_and_stops(0)
    capped, stops = bill_and_stops(uncapped // _PARTS)
    return {"uncapped": uncapped, "stops": stops, "percent": 100 * (capped - uncapped) / uncapped}


def _stored(kind: str, size: int) -> dict[str, object]:
    requests: list[Request] = []

    def run(calls: int) -> tuple[int, int, int]:
        """Return the bytes of the database, of its calls table, and of the recording."""

        def model(request: Request) -> Reply:
            requests[:] = [request]
            return _model(calls, partial(_look, size), request)

        with serving(model) as bill, new_db() as db:
            team = Team([_role(kind, look)], Limits(max_tokens=AMPLE_TOKENS))
            result = team.run(Goal(id="long", tasks=[Task(id="t", brief="Do job 0.")]), db, "run")
            assert (result.status, len(bill)) == ("done", calls), result
            whole = sum(file.stat().st_size for file in db.parent.glob(f"{db.name}*"))
            recording = team.open("run", db).save(db.with_name("run.jsonl"))
            return whole, _calls_table_bytes(db), recording.stat().st_size

    (before, _, _), (after, table, recording) = run(1), run(_STORED_CALLS)
    text = json.dumps(requests[0]["messages"], separators=(",", ":"), ensure_ascii=False)
    transcript = len(text.encode())
    stored = {"database": after - before, "table": table, "recording": recording}
    ratios = {name: amount / transcript for name, amount in stored.items()}
    return {"agent": kind, "size": size, "transcript kb": transcript / 1000, **ratios}


def _calls_table_bytes(db: Path) -> int:
    """Count whole pages, with those of its index."""
    with closing(sqlite3.connect(db)) as connection:
        query = "SELECT sum(pgsize) FROM dbstat WHERE name LIKE 'handrail_calls%'"
        return connection.execute(query).fetchone()[0]


def _role(kind: str, *tools: Callable[..., str]) -> Role:
    from langchain_openai import ChatOpenAI
    from openai import OpenAI

    if kind == COMMAND:
        return Role(id="coder", agent=command(GPT, "timed"))
    if kind == CHAT:
        model = ChatOpenAI(model=GPT, use_responses_api=False)
        return Role(id="coder", agent=model, tools=list(tools), max_model_calls=_STORED_CALLS)
    create = OpenAI().chat.completions.create

    def ask(messages: list[Message]) -> Message:
        return create(model=GPT, messages=messages, tools=[TOOL]).choices[0].message.to_dict()

    return Role(id="coder", agent=lambda turn: converse(ask, turn.handoff.brief))


def _model(calls: int, act: Callable[[str, int, Random], Tool], request: Request) -> Reply:
    """Reply by the job and the step alone, so that a job costs the same however often it stops."""
    messages = request["messages"]
    job = re.search(r"Do job (\d+)", json.dumps(messages[:2]))[1]
    step = sum(each["role"] == "assistant" for each in messages)
    random = Random(f"{job} {step}")
    # One reply in twenty has long reasoning, which a limit near the cap may cut off.
    written = random.randint(2000, 6000) if random.random() < 0.05 else random.randint(50, 500)
    return Reply(act(job, step, random) if step < calls - 1 else "Finished.", written=written)


def _look(size: int, job: str, step: int, random: Random) -> Tool:
    """Ask for code. The call and its answer have `size` bytes of text, on average."""
    reason = prose(size // 5, random.random())
    return Tool("look", {"size": random.randint(size // 5, size * 7 // 5), "reason": reason})


def _edit(job: str, step: int, random: Random) -> Tool:
    """Write a file, edit it, read it and list its folder, and then start on the next."""
    path = f"job{job}/part{step // 4}.py"
    text = code(random.randint(500, 3000), random.random())
    return [
        Tool("write_file", {"path": path, "content": f"{text}\n# More to come.\n"}),
        Tool("edit_file", {"path": path, "old": "# More to come.", "new": text[:400]}),
        Tool("read_file", {"path": path}),
        Tool("list_files", {"folder": f"job{job}"}),
    ][step % 4]
