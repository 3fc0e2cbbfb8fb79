"""P9 for model calls: a turn that runs again gets its recorded replies back, free."""

import itertools
import uuid
from datetime import date, timedelta

import openai
import pytest
from google import genai

from handrail import Limits, Task
from tests.calls.kit import KEY
from tests.kit import goal, team
from tests.provider import READ, WRITTEN, Reply, Tool

pytestmark = pytest.mark.conformance

A_CALL = READ + WRITTEN


@pytest.fixture
def chat(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    provider.script = lambda request: f"Reply {len(provider.requests)}"

    def converse(texts, later_role="user"):
        messages = []
        for text in texts:
            messages.append({"role": later_role if messages else "user", "content": text})
            reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return [message["content"] for message in messages[1::2]]

    return converse


def resumed(crew, *caps, aim=None):
    result = crew.run(aim or goal(), run_id="run")
    for cap in caps:
        assert result.reason == "max_tokens"
        result = crew.resume("run", limits=Limits(max_tokens=cap))
    return result


def test_a_turn_of_ten_calls_that_meets_the_cap_twice_makes_ten_in_all(chat, provider):
    crew = team(lambda turn: chat(map(str, range(10))), max_tokens=4000, max_attempts=1)
    result = resumed(crew, 7500, 11_500)
    assert result.tasks["t"].output == [f"Reply {number}" for number in range(1, 11)]
    assert result.spend.tokens == provider.billed == 10 * A_CALL


@pytest.mark.parametrize(
    ("role", "text", "days", "calls"),
    [
        ("system", "It is {:%A, %B %d, %Y}.", [-3, 0], 3),
        ("user", "Today is {:%F}.", [-3, 0], 3),
        ("system", "Orders end on {:%F}.", [30, 40], 5),
        ("user", "Sum up {:%F}.", [-3, 0], 5),
    ],
)
def test_only_todays_date_may_change_before_a_resume(role, text, days, calls, chat, provider):
    def work(turn):
        dated = {"role": role, "content": text.format(date.today() + timedelta(days.pop(0)))}
        for number in "123":
            messages = [dated, {"role": "user", "content": number}]
            openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages)

    days = list(days)
    assert resumed(team(work, max_tokens=2 * A_CALL + 100), 100_000).status == "done"
    assert len(provider.requests) == calls


@pytest.mark.parametrize("timing", ["3 passed in 0.{}s", "real\t0m0.{}s", "Dec  3 10:{:02} a.py"])
def test_a_timing_in_a_tools_output_does_not_break_the_conversation(timing, chat, provider):
    seconds = itertools.count()

    def work(turn):
        return chat([f"Turn {turn.id}", *(timing.format(next(seconds)) for _ in range(4))], "tool")

    assert resumed(team(work, max_tokens=4000), 20_000).spend.tokens == 5 * A_CALL


@pytest.mark.parametrize(
    ("texts", "role"),
    [
        (lambda n: [f"What happened at 2026-01-01 {n}:00?", "Why?", "And?"], "user"),
        (lambda n: ["Hello.", f"What happened at {n}:00:00?", "And?"], "user"),
        (lambda n: ["Take the next day.", f"It is 2026-01-{n}", "And?"], "tool"),
        (lambda n: ["Make an order.", f"Its id is {uuid.uuid4()}", "And?"], "tool"),
        (lambda n: [f"Today's date is 2026-01-01, so pay {n}", "Why?", "And?"], "user"),
    ],
    ids=["a time", "a time in a later question", "a tool's date", "a tool's id", "after the date"],
)
def test_a_reply_is_never_reused_for_another_question(texts, role, chat):
    hours = itertools.count(10)
    result = resumed(team(lambda turn: chat(texts(next(hours)), role), max_tokens=2500), 20_000)
    assert "Reply 2" not in result.tasks["t"].output


def test_a_reply_that_was_stored_without_its_key_is_asked_for_again(chat, provider, monkeypatch):
    monkeypatch.setenv("DB_PASS", password := "hunter2-0123456789")
    provider.script = [f"Log in with {password}", "Fine"]
    seen = []
    resumed(team(lambda turn: [seen.extend(chat(each)) for each in "abc"], max_tokens=2500), 20_000)
    assert "Log in with [DB_PASS]" not in seen


def test_a_new_attempt_asks_again(chat, provider):
    crew = team(lambda turn: chat(["The same question"]) and 1 / 0, max_attempts=2, min_novelty=0)
    assert crew.run(goal()).spend.tokens == provider.billed == 2 * A_CALL


def test_a_model_that_edits_files_makes_its_edits_again_for_nothing(chat, provider, repo):
    edits = [
        Tool("edit_file", {"path": "n", "old": f"<{n}>", "new": f"<{n + 1}>"}) for n in range(5)
    ]
    provider.script = [*edits, "Counted."]
    project = repo({"n": "<0>"})
    crew = team("openai:gpt-4o", workspace=project.workspace(), max_tokens=5000)
    result = resumed(crew, 20_000, aim=goal(Task(id="t", writes="n")))
    assert (project.read(result, "n"), result.spend.tokens) == ("<5>", 6 * A_CALL)


def test_a_nested_teams_calls_are_paid_once_too(chat, provider):
    inner = team(lambda turn: chat("abcd"))
    crew = team(lambda turn: inner.run(goal()).tasks["t"].output, max_tokens=3000)
    assert resumed(crew, 20_000).spend.tokens == provider.billed == 4 * A_CALL


def test_a_turn_keeps_its_id_through_caps_and_a_new_attempt_gets_another(chat):
    ids = []

    def work(turn):
        ids.append((turn.id, turn.launcher.env["HANDRAIL_TURN_ID"], turn.handoff.attempt))
        return chat("abcde") / 0 if turn.handoff.attempt == 1 else "ok"

    assert resumed(team(work, max_tokens=2500), 4000, 20_000).status == "done"
    assert ids[:3] == [("run/t/1", "run/t/1", 1)] * 3
    assert ids[3:] == [("run/t/4", "run/t/4", 2)]


def test_a_gemini_chat_that_keeps_each_chunk_is_paid_once_and_reruns(served):
    def work(turn):
        client = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": served.url})
        chat = client.chats.create(model="gemini-2.5-flash")
        return ["".join(each.text or "" for each in chat.send_message_stream(q)) for q in "123"]

    served.script = [Reply("Owls hunt at night.", pieces=3)]
    result = resumed(crew := team(work, max_tokens=2 * A_CALL + 100), 100_000)
    assert (result.status, len(served.requests)) == ("done", 3)
    assert len(served.requests[1]["contents"]) > 3 and crew.rerun("run") == result
