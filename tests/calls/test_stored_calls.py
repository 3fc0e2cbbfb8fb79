"""Calls are stored whole, without keys, and in time to outlive a crash."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import example, given, strategies as st

from handrail.models import CallRecord
from handrail.spec import load_spec
from handrail.store import Store
from handrail.store.calls import Bases
from tests.calls.kit import (
    A_CALL,
    ANSWER,
    ASK,
    CHAT,
    KEY,
    PROMPT,
    gemini,
    opened,
    post,
    request_for,
    stored_calls,
)
from tests.formats.runs import newsroom, see_through
from tests.kit import driving, goal, spec, team, until, write
from tests.provider import Error, Silence

# Few keys and values, so that requests resemble each other as those of a conversation do.
KEYS = st.sampled_from(["messages", "keys", "value", "keep", "add", "order"])
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "", "a", "\0🦉"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
BODIES = st.dictionaries(KEYS, VALUES, max_size=2)


def as_text(calls):
    """`==` would take True for 1, and overlook the order of keys. A prompt shows both."""
    return [json.dumps(dict(call)) for call in calls]


@given(st.lists(st.tuples(st.sampled_from("ab"), BODIES, BODIES), max_size=6))
@example([("a", {}, {"value": [1, 1]}), ("a", {}, {"value": [1, True]})])
@example([("a", {}, {"keep": 0, "add": 1}), ("b", {}, {"add": 1, "keep": 0})])
def test_the_store_gives_back_the_calls_that_it_was_given(made):
    calls = [
        CallRecord(lease_id=turn, task_id="t", role="r", request=request, response=response)
        for turn, request, response in made
    ]
    first = Bases()
    bases = {turn: Bases(first) for turn in "ab"}
    with closing(Store(None, create=True)) as store:
        log = store.calls("run")
        for call in calls:
            log.add(call, bases[call.lease_id])
        assert as_text(log.all()) == as_text(calls)
        assert as_text(log.of_turns(["b"])) == as_text(c for c in calls if c.lease_id == "b")


def test_a_credential_that_is_in_no_variable_is_not_stored_either(served):
    own = "a-key-that-only-the-code-has-0123"
    server = {"type": "mcp", "authorization": own, "headers": {"X-Key": own}}
    schema = {"type": "function", "parameters": {"properties": {"headers": {"type": "object"}}}}
    served.script, body = [Error(400, f"Not with {own}")], request_for(CHAT, tools=[server, schema])
    crew = team(
        lambda turn: opened(served.url + CHAT, body, Authorization=f"Bearer {own}"), max_attempts=1
    )
    crew.run(goal(), "db", "r")
    [call] = stored_calls("db", "r")
    assert (served.requests, call.request["tools"][1]) == ([body], schema)
    assert own not in call.model_dump_json() and "Not with" in call.model_dump_json()


def test_no_key_or_header_is_in_the_database_or_a_recording(served, pauses):
    served.script = [Error(429, KEY), f"Your key is {KEY}", ANSWER]

    def work(turn):
        headers = {"Authorization": "Bearer from-a-login", "X-Tenant": "from-a-header"}
        opened(served.url + CHAT, request_for(CHAT, f"My key is {KEY}"), **headers).read()
        opened(f"{served.url}{gemini()}?key=from-a-query", request_for(gemini())).read()
        return team([*ASK, PROMPT]).run(goal()).status

    crew = team(work)
    crew.run(goal(), "runs.db", "run")
    crew.open("run", "runs.db").save("run.jsonl")
    with closing(sqlite3.connect("runs.db")) as db:
        calls = [zlib.decompress(body) for [body] in db.execute("SELECT body FROM handrail_calls")]
    files = [path.read_bytes() for path in Path().glob("run*") if path.is_file()]
    assert len(calls) == 3
    assert b"My key is [OPENAI_API_KEY]" in calls[0]
    assert "My key is [OPENAI_API_KEY]" in Path("run.jsonl").read_text()
    for secret in (KEY, "from-a-"):
        assert not any(secret.encode() in stored for stored in [*calls, *files])


FUNCTION = f"""
from tests.calls.ask import ask
def work(turn):
    return [ask({PROMPT!r}) for _ in range(4)]
"""


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["asking:work", [*ASK, PROMPT, "4"]], ids=["function", "command"])
def test_a_kill_in_mid_call_loses_no_charge_and_no_finished_call(agent, served):
    served.script, served.bills_silence = [ANSWER, ANSWER, Silence, ANSWER], True
    write(".", {"asking.py": FUNCTION})
    with driving("run", spec(agent, "a", limits={"max_tokens": 20_000}), "--run-id", "r"):
        until(lambda: served.billed > 2 * A_CALL)
    lost = served.billed - 2 * A_CALL
    result = load_spec("spec.json").team.resume("r", ".handrail/runs.db")
    assert (result.status, len(served.requests)) == ("done", 5)
    assert result.spend.tokens - result.spend.uncertain.tokens == 4 * A_CALL
    assert lost <= result.spend.uncertain.tokens <= 10_000


def test_a_database_of_format_1_is_read_unchanged_and_takes_calls_when_it_is_resumed(served):
    sample = Path(__file__).parents[1] / "formats" / "1" / "mid-run.db"
    shutil.copy(sample, "old.db")
    newsroom().open("article", "old.db").save("old.jsonl")
    assert stored_calls("old.db", "article") == []
    assert Path("old.db").read_bytes() == sample.read_bytes()
    assert see_through(newsroom(lambda turn: post(served)), "article", "old.db").status == "done"
    assert len(stored_calls("old.db", "article")) == len(served.requests) > 5
