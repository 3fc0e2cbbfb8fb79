"""OpenTelemetry spans, in a process of their own: a tracer provider can be set only once."""

import json
import subprocess
import sys

import pytest

from tests.kit import write
from tests.provider import READ, WRITTEN, Error, Reply, Tool

RUN = """
from handrail import *
async def write(turn):
    with turn.reserve(tokens=5), span("the user's own"):
        return "secret"
roles = [
    Role(id="writer", agent=write, version=2, gates=[lambda h: None if h.feedback else "secret"]),
    Role(id="editor", agent=lambda turn: Verdict(True), lane="reviewer"),
]
run = Team(roles).start(Goal(id="notes", tasks=[Task(id="t", brief="secret")]), run_id="run")
run.step()
assert run.finish().status == "done"
"""
CALLS = """
import sys
from handrail import *
from handrail.testing import ScriptedModel
from asking import ask
roles = [
    Role(id="function", agent=lambda turn: ask()),
    Role(id="command", agent=[sys.executable, "-c", "import asking; asking.ask()"]),
    Role(id="scripted", agent=ScriptedModel(["secret"])),
]
tasks = [Task(id=role.id, role=role.id, brief="secret") for role in roles]
assert Team(roles).run(Goal(id="notes", tasks=tasks)).status == "done"
"""
ASKING = """
import openai
def ask():
    create, said = openai.OpenAI().chat.completions.create, [{"role": "user", "content": "secret"}]
    list(create(model="gpt-4o", messages=said, max_tokens=500, stream=True))
    try:
        create(model="gpt-4o", messages=said)
    except openai.BadRequestError:
        return "secret"
"""
BEFORE = """
import json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
provider, kept = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(export.SimpleSpanProcessor(kept))
trace.set_tracer_provider(provider)
span = trace.get_tracer("mine").start_as_current_span
"""
AFTER = """
names = {each.context.span_id: each.name for each in kept.get_finished_spans()}
print(json.dumps([
    (each.name, each.parent and names[each.parent.span_id], dict(each.attributes))
    for each in kept.get_finished_spans()
]))
"""


def python(program):
    return subprocess.run(
        [sys.executable, "-c", program], check=True, stdout=subprocess.PIPE
    ).stdout


@pytest.mark.slow
def test_runs_turns_handoffs_and_gates_are_spans_that_hold_no_content():
    printed = python(BEFORE + RUN + AFTER)
    spans, run = json.loads(printed), "invoke_workflow notes"
    a_try = [
        ["handoff writer", run],
        ["the user's own", "invoke_agent writer"],
        ["invoke_agent writer", run],
        ["gate handoff", run],
    ]
    review = [["handoff editor", run], ["invoke_agent editor", run], ["gate verdict", run]]
    assert [span[:2] for span in spans] == [*a_try, *a_try, *review, [run, None]]
    assert (
        spans[2][2].items()
        >= {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "writer",
            "gen_ai.agent.version": "2",
            "gen_ai.conversation.id": "run",
            "handrail.spend.tokens": 5,
        }.items()
    )
    assert [spans[place][2]["handrail.gate.admitted"] for place in (3, 7)] == [False, True]
    assert (spans[-1][2]["handrail.status"], b"secret" in printed) == ("done", False)


@pytest.mark.slow
def test_a_model_call_is_a_child_of_its_turn_in_this_process_and_in_another(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    write(".", {"asking.py": ASKING})
    cached = {"prompt_tokens_details": {"cached_tokens": 600}}
    provider.script = [Reply(Tool("secret", {}), usage=cached), Error(400, "secret")] * 2
    printed = python(BEFORE + CALLS + AFTER)
    chats = [span for span in json.loads(printed) if span[0].startswith("chat")]
    assert [span[:2] for span in chats] == [
        *[["chat gpt-4o", "invoke_agent function"]] * 2,
        *[["chat gpt-4o", "invoke_agent command"]] * 2,
        ["chat scripted", "invoke_agent scripted"],
    ]
    for (*_, answered), (*_, refused), reply_id in [(*chats[:2], "id_0"), (*chats[2:4], "id_2")]:
        assert answered == {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "gpt-4o",
            "gen_ai.request.max_tokens": 500,
            "gen_ai.request.stream": True,
            "gen_ai.response.id": reply_id,
            "gen_ai.response.model": "gpt-4o",
            "gen_ai.response.finish_reasons": ["tool_call"],
            "gen_ai.usage.input_tokens": READ,
            "gen_ai.usage.output_tokens": WRITTEN,
            "gen_ai.usage.cache_read.input_tokens": 600,
            "server.address": "127.0.0.1",
            "server.port": provider.server_port,
        }
        assert refused["error.type"].endswith("400")
    assert b"secret" not in printed


@pytest.mark.slow
def test_with_no_provider_none_is_set_up():
    before = "from contextlib import nullcontext as span\nfrom opentelemetry import trace"
    assert b"ProxyTracerProvider" in python(f"{before}{RUN}print(trace.get_tracer_provider())")
