"""P10 inside an agent: a rerun runs the agent's code on the recorded calls."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import pytest
from langchain.agents import create_agent

from handrail import Divergence, InputError, Limits, Role, Task, Verdict
from handrail.runtime import session
from handrail.testing import Recorded, ScriptedModel, tool_call
from tests.kit import goal, team, write
from tests.provider import Error, Reply, Tool

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture
def offline(provider, monkeypatch):
    """Call it after recording: from then on there is no key, and a request fails the test."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)

    def unplug():
        provider.requests.clear()
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.delenv(name)

    yield unplug
    assert provider.requests == []


def ask(text, **settings):
    given = {"model": "gpt-4o", "messages": [{"role": "user", "content": text}], **settings}
    return openai.OpenAI().chat.completions.create(**given).choices[0].message.content


def echo(request):
    return request["messages"][-1]["content"].upper()


def saved(crew, aim=None, **settings):
    run = crew.start(aim or goal(), **settings)
    return run.finish(), run.save("run.jsonl")


def diverges(crew, path, **settings):
    with pytest.raises(Divergence) as raised:
        crew.rerun(path, **settings)
    return raised.value.field, raised.value.recorded, raised.value.replayed


@pytest.mark.conformance
def test_the_agents_code_runs_with_no_key_and_gives_the_same_result(offline, db):
    ran = []
    crew = team(lambda turn: ran.append(turn.id) or ask(turn.handoff.brief), max_children=2)
    result, path = saved(crew, goal("a", "b"), db=db, run_id="run")
    offline()
    assert crew.rerun(path).tasks == crew.rerun("run", db).tasks == result.tasks
    assert sorted(ran) == ["run/a/1"] * 3 + ["run/b/1"] * 3


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"text": "Larks"}, ("calls[0].messages[0].content", "Owls", "Larks")),
        ({"model": "gpt-5"}, ("calls[0].model", "gpt-4o", "gpt-5")),
        ({"temperature": 1}, ("calls[0].temperature", 0, 1)),
        ({"tools": [WEATHER]}, ("calls[0].tools", None, [WEATHER])),
    ],
)
def test_a_changed_request_is_named_though_a_replay_passes(change, found, offline):
    before = {"text": "Owls", "temperature": 0}
    _, path = saved(team(lambda turn: ask(**before), max_tokens=3000))
    offline()

    def forgiving(turn):
        try:
            return ask(**before | change)
        except BaseException:
            return "Hi"

    assert team(forgiving, max_tokens=3000).replay(path).status == "done"
    assert diverges(team(forgiving, max_tokens=3000), path) == found


@pytest.mark.parametrize(
    ("agent", "field"),
    [
        (lambda turn: ask("One") + ask("Two") + ask("Three"), "calls[2]"),
        (lambda turn: ask("One") * 2, "calls[1]"),
        (lambda turn: (ask("One") + ask("Two")).lower(), "returned.output"),
        (lambda turn: ask("One") + 1, "returned.kind"),
    ],
)
def test_one_call_more_or_fewer_or_another_return_is_a_change(agent, field, offline):
    _, path = saved(team(lambda turn: ask("One") + ask("Two")))
    offline()
    assert diverges(team(agent), path)[0] == field


def test_parallel_calls_match_in_any_order_and_equal_ones_in_turn(provider, offline):
    def survey(topics):
        def work(turn):
            with ThreadPoolExecutor(3) as pool:
                answers = dict(zip(topics, pool.map(ask, topics), strict=True))
            return [answers[name] for name in sorted(answers)] + [ask("again"), ask("again")]

        return team(work)

    provider.script = lambda request: f"{echo(request)} {len(provider.requests)}"
    result, path = saved(survey(["a", "b", "c"]))
    offline()
    assert survey(["c", "b", "a"]).rerun(path).tasks == result.tasks


def test_ids_and_times_may_differ_and_the_user_can_name_more(offline):
    def work(turn):
        now = datetime.now()
        text = f"{uuid.uuid4()} {uuid.uuid4().hex} {now} {now.isoformat()} {time.time()} {object()}"
        took, ticket = f"{random.random():.4f}s", random.randrange(10**6)
        return ask(f"{text} took {took} for T-{ticket} in {turn.workdir}", seed=ticket)

    _, path = saved(team(work))
    offline()
    assert diverges(team(work), path, ignore=[r"T-\d+"])[0] == "calls[0].seed"
    assert diverges(team(work), path, ignore="seed")[0] == "calls[0].messages[0].content"
    assert team(work).rerun(path, ignore=[r"T-\d+", "seed"]).status == "done"
    with pytest.raises(InputError, match=r"'T-\(' is not a regular expression"):
        team(work).rerun(path, ignore=["T-("])


def test_a_date_may_differ_only_if_it_has_moved_with_the_clock(offline, monkeypatch):
    def crew(now, model="gpt-4o-2024-05-13", cutoff="2026-01-01"):
        text = (
            f"Today's date is {now:%F (%A)}, due {now + timedelta(30):%F}. Refuse before {cutoff}"
        )
        return team(lambda turn: ask(text, model=model))

    then, now = datetime.now() - timedelta(40), datetime.now()
    with monkeypatch.context() as patched:
        patched.setattr(
            session, "time", SimpleNamespace(time=then.timestamp, localtime=time.localtime)
        )
        _, path = saved(crew(then))
    offline()
    assert crew(now).rerun(path).status == "done"
    assert diverges(crew(now, model="gpt-4o-2024-06-22"), path)[0] == "calls[0].model"
    assert diverges(crew(now, cutoff="2019-06-30"), path)[0] == "calls[0].messages[0].content"


def test_a_recording_knows_the_time_zone_that_it_was_made_in(offline, set_time_zone):
    crew = team(lambda turn: ask(f"Due {datetime.now() + timedelta(30):%F %R}"))
    set_time_zone(timezone(timedelta(hours=-8)))
    _, path = saved(crew)
    offline()
    set_time_zone(timezone(timedelta(hours=5.5)))
    assert crew.rerun(path).status == "done"


def test_the_times_in_a_listing_and_a_log_of_a_scratch_clone_may_differ(offline, repo, monkeypatch):
    def crew(now):
        def work(turn):
            os.utime(turn.workdir / "notes", (now.timestamp(), now.timestamp()))
            script = "ls -l notes; ls -l --full-time notes; git log"
            return ask(subprocess.check_output(script, shell=True, cwd=turn.workdir, text=True))

        monkeypatch.setenv("GIT_AUTHOR_DATE", f"{now - timedelta(minutes=9):%F %T}")
        return team(work, workspace=repo({"notes": ""}).workspace())

    then = datetime.now() - timedelta(40)
    with monkeypatch.context() as patched:
        patched.setattr(
            session, "time", SimpleNamespace(time=then.timestamp, localtime=time.localtime)
        )
        _, path = saved(crew(then))
    offline()
    assert crew(datetime.now()).rerun(path).status == "done"


def test_a_reply_that_quotes_an_id_gets_the_new_one(provider, offline):
    def work(turn):
        orders = {str(uuid.uuid4()): "paid"}
        return orders[ask(f"Which order? {next(iter(orders))}")]

    provider.script = lambda request: request["messages"][0]["content"].split()[-1]
    _, path = saved(team(work))
    offline()
    assert team(work).rerun(path).tasks["t"].output == "paid"


def test_a_number_is_not_taken_for_an_id(offline):
    _, path = saved(team(lambda turn: ask("Give 3 owls of 2024, in 1.5 pages")))
    offline()
    for text in ("Give 4 owls of 2024, in 1.5 pages", "Give 3 owls of 2025, in 2.5 pages"):
        assert diverges(team(lambda turn, text=text: ask(text)), path)[2] == text


def test_streams_errors_and_reserved_calls_come_back_too(provider, offline):
    async def work(turn):
        asked = {"model": "claude-haiku-4-5", "max_tokens": 500}
        asked["messages"] = [{"role": "user", "content": "Owls"}]
        async with anthropic.AsyncAnthropic().messages.stream(**asked) as stream:
            streamed = await stream.get_final_text()
        try:
            await asyncio.to_thread(ask, "Too long")
        except openai.BadRequestError as error:
            with turn.reserve(tokens=2000):
                return [streamed, error.body["message"], ask("Shorter")]

    provider.script = [Reply("Owls hunt at night.", pieces=4), Error(400, "Too long"), "Hi"]
    result, path = saved(team(work))
    assert result.tasks["t"].output == ["Owls hunt at night.", "Too long", "Hi"]
    offline()
    assert team(work).rerun(path).tasks == result.tasks


def test_langchains_tools_are_answered_but_a_sub_agent_is_tested():
    def crew(prompt, replies, facts):
        def look_up(word: str) -> str:
            """Look a word up."""
            return facts.pop()

        def ask_expert() -> str:
            """Ask an expert."""
            return ScriptedModel(replies[-1:]).invoke(prompt).text

        return team(create_agent(ScriptedModel(replies), [look_up, ask_expert]))

    script = [tool_call("look_up", word="owl"), tool_call("ask_expert"), "A bird."]
    result, path = saved(crew("Be exact.", script, ["a bird"]))
    assert crew("Be exact.", [], []).rerun(path).tasks == result.tasks
    assert diverges(crew("Be brief.", [], []), path)[1:] == ("Be exact.", "Be brief.")


def test_a_run_that_a_cap_stopped_and_that_was_sent_back_reruns(provider, offline):
    def work(turn):
        return [ask(f"{n} {turn.handoff.feedback}") for n in range(4)]

    crew = team(work, lambda turn: Verdict(turn.handoff.attempt > 1, ["More."]), max_tokens=3000)
    assert crew.run(goal(), run_id="run").reason == "max_tokens"
    result = crew.resume("run", limits=Limits(max_tokens=50_000))
    assert len(provider.requests) == 8
    offline()
    assert crew.rerun("run") == result


def test_a_fork_and_a_nested_team_rerun(offline):
    inner = team(lambda turn: ask("Inner"))
    run = team(lambda turn: inner.run(goal()).tasks["t"].output).start(goal("a", "b"))
    run.finish()
    fork = run.fork(1, [Role(id="worker", agent=lambda turn: ask("Other"))])
    forked = fork.finish()
    offline()
    assert (run.rerun().status, fork.rerun()) == ("done", forked)


def test_a_command_reruns_through_the_gateway(offline):
    script = """import json, os, sys, urllib.request as web
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": sys.argv[1]}]})
reply = web.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode())
print(json.load(reply)["choices"][0]["message"]["content"])"""
    write(".", {"agent.py": script})
    result, path = saved(team([sys.executable, "agent.py", "Owls"]))
    offline()
    assert team([sys.executable, "agent.py", "Owls"]).rerun(path).tasks == result.tasks
    assert diverges(team([sys.executable, "agent.py", "Larks"]), path)[1:] == ("Owls", "Larks")


def test_in_another_copy_of_the_repository_agents_see_the_files_of_their_turn(
    provider, offline, repo
):
    def crew(project, ending="\n"):
        def work(turn):
            file = turn.workdir / "notes"
            file.write_text(ask(f"{file.read_text()} {turn.handoff.task_id}") + ending)

        return team(work, workspace=project.workspace())

    provider.script = echo
    aim = goal(*(Task(id=name, writes="notes") for name in "ab"))
    result, path = saved(crew(repo({"notes": "start\n"})), aim)
    offline()
    other = repo({"notes": "start\n", "more": "since then"})
    assert crew(other).rerun(path).tasks == result.tasks
    assert diverges(crew(other, ending="!\n"), path)[0] == "diff"
    assert other.git("for-each-ref", "--format=%(refname)") == "refs/heads/main"


def test_a_named_model_that_edits_files_reruns_with_no_setup(provider, offline, repo, tmp_path):
    provider.script = [Tool("write_file", {"path": "made", "content": "text"}), "Made it."]
    workspace = repo({"start": ""}).workspace(setup=f"test ! -e {tmp_path}/run.jsonl")
    crew = team("openai:gpt-4o", workspace=workspace)
    result, path = saved(crew, goal(Task(id="t", writes="made", check="grep text made")))
    offline()
    assert (result.status, crew.rerun(path).tasks) == ("done", result.tasks)


def test_the_fixture_reruns_and_a_recording_has_each_message_once(provider, offline):
    def work(turn):
        messages = []
        for number in range(20):
            messages.append({"role": "user", "content": f"question {number}."})
            messages.append({"role": "assistant", "content": ask("", messages=list(messages))})

    Recorded(Path("chat.jsonl"), record=True).rerun(team(work), goal())
    text = Path("chat.jsonl").read_text()
    assert [text.count(f"question {number}.") for number in range(20)] == [1] * 20
    assert "dummy-key" not in text and all(map(json.loads, text.splitlines()))
    offline()
    assert Recorded(Path("chat.jsonl")).rerun(team(work), goal()).status == "done"
    with pytest.raises(Divergence, match="did not make this call") as raised:
        Recorded(Path("chat.jsonl")).rerun(team(lambda turn: None), goal())
    assert "--handrail-record" in raised.value.__notes__[0]
