"""The tools that let a chat model work with its team."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from handrail import Goal, Limits, Role, Task, Team
from handrail.reducers import append
from handrail.testing import ScriptedModel, tool_call
from tests.kit import Spy, entries, goal, team


def together(*replies):
    return AIMessage("", tool_calls=[reply.tool_calls[0] for reply in replies])


def triage(model, limits=None, **role):
    peer = Spy(lambda turn: "answered")
    roles = [
        Role(id="triage", agent=model, transfers_to=["Billing Desk", "sales"], **role),
        Role(id="Billing Desk", agent=peer),
        Role(id="sales", agent=peer),
    ]
    return Team(roles, limits), peer


def test_a_tool_call_becomes_a_transfer_with_its_contract():
    contract = {
        "expects": "A sum",
        "tried": ["FAQ"],
        "decided": ["Refund"],
        "open_questions": ["When?"],
    }
    model = ScriptedModel([tool_call("transfer_to_billing_desk", brief="Refund it", **contract)])
    crew, peer = triage(model)
    assert crew.run(goal()).status == "done"
    assert model.calls[0].tools == ["transfer_to_billing_desk", "transfer_to_sales"]
    expected = {"sender": "triage", "receiver": "Billing Desk", "brief": "Refund it", **contract}
    assert peer.handoffs[0].model_dump(include=set(expected)) == expected


def test_a_models_transfer_meets_the_gate():
    model = ScriptedModel([tool_call("transfer_to_sales", brief="Go"), "I did it myself."])
    crew, peer = triage(
        model, gates=[lambda handoff: "Not to sales." if handoff.receiver else None]
    )
    assert (crew.run(goal()).status, peer.turns) == ("done", [])
    assert "Not to sales." in model.calls[1].text


@pytest.mark.parametrize("order", [list, reversed])
def test_a_tool_beside_a_transfer_runs_once_and_its_result_goes_along(order):
    ran = []

    def look_up(word: str) -> str:
        """Look a word up."""
        ran.append(word)
        return "a bird"

    calls = [tool_call("look_up", word="owl"), tool_call("transfer_to_sales", brief="Go")]
    crew, peer = triage(ScriptedModel([together(*order(calls))]), tools=[look_up])
    assert (crew.run(goal()).status, ran) == ("done", ["owl"])
    assert peer.handoffs[0].tried == ['look_up({"word": "owl"}) gave: a bird']


def test_every_call_id_has_one_result():
    def look_up() -> str:
        """Look it up."""
        return "found"

    names = ["transfer_to_ghost", "look_up", "no_such_tool", "transfer_to_sales"]
    model = ScriptedModel([together(*map(tool_call, names)), "work"])
    triage(model, tools=[look_up])[0].run(goal())
    _, _, reply, *results = model.calls[1].messages
    assert sorted(r.tool_call_id for r in results) == sorted(c["id"] for c in reply.tool_calls)


def test_a_second_transfer_in_one_reply_is_refused_aloud():
    calls = [tool_call(f"transfer_to_{name}", brief="Go") for name in ("sales", "billing_desk")]
    crew, peer = triage(ScriptedModel([together(*calls)]))
    [refusal] = entries(crew.run(goal()), "refused")
    assert [handoff.receiver for handoff in peer.handoffs] == ["sales"]
    assert "a transfer to Billing Desk, in a reply that already made a transfer" in refusal.reason


@pytest.mark.parametrize("name", ["transfer_to_Sales", "transfer_to_ sales "])
def test_a_transfer_tool_is_found_however_it_is_spelt(name):
    crew, peer = triage(ScriptedModel([tool_call(name, brief="Go")]))
    assert (crew.run(goal()).status, peer.handoffs[0].receiver) == ("done", "sales")


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        (tool_call("transfer_to_ghost", brief="Go"), "transfer_to_billing_desk, transfer_to_sales"),
        (tool_call("transfer_to_sales"), "brief: Field required"),
        (tool_call("browse"), "there is no tool 'browse'"),
    ],
)
def test_a_wrong_call_is_answered_and_its_retries_are_capped_and_charged(call, answer):
    model = ScriptedModel(lambda _: call)
    result = triage(model, Limits(max_attempts=1))[0].run(goal())
    assert answer in model.calls[1].messages[-1].text
    assert (result.tasks["t"].status, len(model.calls), len(entries(result, "charged"))) == (
        "failed",
        3,
        3,
    )


def test_one_reply_delegates_three_tasks_and_they_run_two_at_a_time():
    plan = [
        tool_call("delegate", id=f"t{n}", brief=f"Part {n}", role=role)
        for n, role in enumerate("aab")
    ]
    model = ScriptedModel([together(*plan), "All three."])
    workers = [Role(id=name, agent=lambda turn: turn.role.id * 3) for name in "ab"]
    crew = Team(
        [Role(id="lead", agent=model, lane="orchestrator"), *workers], Limits(max_children=2)
    )
    widths = []
    run = crew.start(Goal(id="g", objective="Three things"))
    result = run.finish(lambda view: widths.append(len(view.leases)))
    assert (result.status, result.output, max(widths)) == ("done", "All three.", 2)
    assert [task.output for task in result.tasks.values()] == ["aaa", "aaa", "bbb"]
    assert "Output of t2\nbbb" in model.calls[1].text


def test_a_delegation_that_brings_a_check_voids_the_whole_reply():
    good, bad = (
        tool_call("delegate", id="a", brief="A"),
        tool_call("delegate", id="b", brief="B", check="ls"),
    )
    model = ScriptedModel([together(good, bad), "I will do it myself."])
    result = Team([Role(id="worker", agent=model, splits=True)]).run(goal())
    assert list(result.tasks) == ["t"]
    assert "unknown key 'check'" in model.calls[1].messages[-1].text


class Notes(TypedDict):
    notes: Annotated[list[str], append]


def test_models_and_commands_read_and_update_shared_keys():
    updates = [
        tool_call("update_shared", key="notes", value=value) for value in (5, ["two"], ["three"])
    ]
    model = ScriptedModel([*updates, "work"])
    roles = [
        Role(id="command", agent=["echo", '{"kind": "done", "shared": {"notes": ["one"]}}']),
        Role(id="model", agent=model),
    ]
    result = Team(roles, shared=Notes).run(goal("a", Task(id="b", role="model")))
    assert result.shared == {"notes": ["one", "two", "three"]}
    assert '{"notes": ["one"]}' in model.calls[0].text
    assert "wrong type" in model.calls[1].messages[-1].text


def test_models_write_to_each_other():
    asker = ScriptedModel([tool_call("send_message", to="expert", text="How many?"), "Asked."])
    expert = ScriptedModel(["Noted."])
    roles = [Role(id="asker", agent=asker, messages_to="expert"), Role(id="expert", agent=expert)]
    assert Team(roles).run(goal()).status == "done"
    assert "From asker: How many?" in expert.calls[0].text
    assert expert.calls[0].tools == ["send_message"]


def test_a_reviewing_model_gets_none_of_the_teams_tools():
    model = ScriptedModel(['{"approved": true}'])
    team(lambda turn: "work", model, shared=Notes).run(goal())
    assert model.calls[0].tools == []


def test_a_coordinator_that_answers_without_a_plan_is_made_to_use_its_tools():
    model = ScriptedModel(["Easy.", tool_call("delegate", id="a", brief="Do it"), "Done."])
    roles = [Role(id="lead", agent=model, lane="orchestrator"), Role(id="a", agent=lambda turn: "")]
    assert Team(roles).run(Goal(id="g", objective="The aim")).output == "Done."
    assert [call.tool_choice for call in model.calls] == [None, "any", None]


def test_a_shared_update_goes_with_a_plan():
    calls = (
        tool_call("update_shared", key="notes", value=["x"]),
        tool_call("delegate", id="a", brief="A"),
    )
    model = ScriptedModel([together(*calls), "The part.", "The whole."])
    result = Team([Role(id="a", agent=model, splits=True)], shared=Notes).run(goal())
    assert (result.status, result.shared) == ("done", {"notes": ["x"]})


def test_a_bound_model_keeps_its_settings_and_a_direct_tool_loses_no_transfer():
    @tool(return_direct=True)
    def look_up() -> str:
        """Look it up."""
        return "found"

    model = ScriptedModel(
        [together(tool_call("look_up"), tool_call("transfer_to_sales", brief="Go"))]
    )
    crew, _ = triage(model.bind(max_tokens=99), tools=[look_up])
    assert (crew.run(goal()).tasks["t"].output, model.calls[0].max_tokens) == ("answered", 99)


def test_the_repair_of_a_cut_off_call_holds_no_call_without_a_result():
    block = {"type": "tool_use", "id": "1", "name": "transfer_to_sales", "input": {}}
    cut = AIMessage(
        [{"type": "text", "text": "Well"}, block],
        tool_calls=[{"id": "1", "name": "transfer_to_sales", "args": {"brief": "Half a"}}],
        response_metadata={"stop_reason": "max_tokens"},
    )
    crew, peer = triage(model := ScriptedModel([cut, "work"]))
    assert (crew.run(goal()).status, peer.turns) == ("done", [])
    assert (model.calls[1].messages[2].content, model.calls[1].messages[2].tool_calls) == (
        "Well",
        [],
    )
