"""OpenTelemetry spans, in a process of their own: a tracer provider can be set only once."""

import json
import subprocess
import sys

import pytest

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
TRACED = f"""
import json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
provider, kept = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(export.SimpleSpanProcessor(kept))
trace.set_tracer_provider(provider)
span = trace.get_tracer("mine").start_as_current_span
{RUN}
names = {{each.context.span_id: each.name for each in kept.get_finished_spans()}}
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
    printed = python(TRACED)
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
def test_with_no_provider_none_is_set_up():
    before = "from contextlib import nullcontext as span\nfrom opentelemetry import trace"
    assert b"ProxyTracerProvider" in python(f"{before}{RUN}print(trace.get_tracer_provider())")
