"""A second attempt continues the conversation of the first."""

import pytest
from langchain.agents import create_agent

from handrail import Limits, Role, Task, Team, Verdict
from handrail.testing import ScriptedModel, tool_call
from tests.kit import goal, team

pytestmark = pytest.mark.conformance


def look_up() -> str:
    """Look it up."""
    return "Owls have three eyelids."


def second_time(turn):
    return Verdict(turn.handoff.attempt > 1, ["Say more."])


@pytest.mark.parametrize("is_own_graph", [False, True])
def test_it_has_its_tool_results_and_the_feedback(is_own_graph):
    model = ScriptedModel([tool_call("look_up"), "A first draft.", "A longer text."])
    settings = {"agent": model, "tools": [look_up]}
    writer = Role(id="w", **{"agent": create_agent(model, [look_up])} if is_own_graph else settings)
    crew = Team([writer, Role(id="critic", agent=second_time, lane="reviewer")])
    result = crew.run(goal(), run_id="run")
    before, (*earlier, reply, news) = model.calls[1].messages, model.calls[2].messages
    assert [each.content for each in earlier] == [each.content for each in before]
    assert (reply.text, "Say more." in news.text, "Do t" in news.text) == (
        "A first draft.",
        True,
        False,
    )
    assert crew.rerun("run") == result


def test_it_remembers_across_a_stop_a_question_and_a_fork(db):
    model = ScriptedModel([tool_call("ask_person", question="Which owl?"), "Barn.", "Snowy."])
    crew = Team([Role(id="w", agent=model, asks=True)])
    [question] = crew.run(goal(), db, "run").questions
    fork = crew.open("run", db).fork(1)
    crew.resume("run", db, answers={question.id: "The barn owl"})
    fork.answer({question.id: "The snowy owl"})
    assert fork.finish().tasks["t"].output == "Snowy."
    for call, answer in zip(model.calls[1:], ["barn", "snowy"], strict=True):
        assert [each.type for each in call.messages] == ["system", "human", "ai", "tool", "human"]
        assert answer in call.messages[-1].text


def test_a_reviewer_starts_fresh():
    model = ScriptedModel(['{"approved": false, "findings": ["Vague."]}', '{"approved": true}'])
    assert team(lambda turn: f"Draft {turn.id}", model).run(goal()).status == "done"
    assert [len(call.messages) for call in model.calls] == [2, 2]


def test_after_a_turn_that_failed_it_starts_fresh():
    model = ScriptedModel(["A first draft.", RuntimeError("too long"), "Another text."])
    assert team(model, second_time).run(goal()).status == "done"
    assert [len(call.messages) for call in model.calls] == [2, 4, 2]
    assert "A first draft." in model.calls[2].text


def test_it_is_told_that_its_edits_are_there_and_why_the_check_failed(repo):
    writes = [tool_call("write_file", path="made", content=text) for text in ("wrong", "right")]
    model = ScriptedModel([writes[0], "Made it.", writes[1], "Mended it."])
    crew = Team([Role(id="w", agent=model)], Limits(), repo({"start": ""}).workspace())
    assert crew.run(goal(Task(id="t", writes="made", check="grep right made"))).status == "done"
    news = model.calls[2].messages[-1].text
    assert "grep right made" in news and "Your edits so far are in the files" in news
