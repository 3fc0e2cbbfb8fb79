"""Structured returns, and returns that are too large or are no work at all."""

from datetime import date

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from handrail import CodingCli, Done, Failed, InputError, Limits, Role, Task, Team
from handrail.testing import ScriptedModel
from tests.kit import Spy, entries, goal, statuses, team, write


class Sighting(BaseModel):
    bird: str
    day: date


OWL = Sighting(bird="owl", day=date(2030, 1, 2))
TEXT = OWL.model_dump_json()


@pytest.mark.parametrize(
    "agent",
    [
        lambda turn: OWL,
        lambda turn: {"bird": "owl", "day": "2030-01-02"},
        ["echo", TEXT],
        ScriptedModel(lambda call: f"```json\n{TEXT}\n```"),
        create_agent(ScriptedModel(lambda call: TEXT)),
    ],
)
def test_dependants_get_the_typed_value_from_any_agent_also_after_a_resume(agent, tmp_path):
    reader = Spy(lambda turn: "read")
    roles = [Role(id="spotter", agent=agent, output=Sighting), Role(id="reader", agent=reader)]
    tasks = goal("a", Task(id="b", role="reader", after="a"))
    Team(roles, Limits(max_steps=1)).run(tasks, tmp_path / "db", "run")
    result = Team(roles, Limits(max_steps=1)).resume("run", tmp_path / "db", Limits(max_steps=2))
    assert reader.handoffs[0].inputs["a"] == result.tasks["a"].output == OWL


def test_a_function_is_told_what_is_wrong_with_its_output():
    work = Spy(lambda turn: OWL if turn.handoff.feedback else {"bird": "owl"})
    assert Team([Role(id="a", agent=work, output=Sighting)]).run(goal()).status == "done"
    assert "not a valid Sighting: day: Field required" in work.handoffs[1].feedback[0]


@pytest.mark.parametrize("wrap", [lambda model: model, create_agent])
@pytest.mark.parametrize("reply", ['{"bird": "owl"}', "I saw an owl.", '{"bird": "' + "o" * 900])
def test_a_model_gets_two_repairs_and_then_fails_with_its_raw_reply(reply, wrap):
    model = ScriptedModel(lambda call: reply, max_tokens=100)
    result = Team([Role(id="a", agent=wrap(model), output=Sighting)], Limits(max_attempts=1)).run(
        goal()
    )
    assert (len(model.calls), len(entries(result, "charged"))) == (3, 3)
    assert (result.tasks["t"].status, reply[:300] in result.tasks["t"].feedback[0]) == (
        "failed",
        True,
    )


def test_a_repair_costs_no_attempt():
    model = ScriptedModel(["", '{"bird": "owl"}', TEXT])
    result = Team([Role(id="a", agent=model, output=Sighting)], Limits(max_attempts=1)).run(goal())
    assert result.tasks["t"].output == OWL
    assert "day: Field required" in model.calls[2].messages[-1].text


@pytest.mark.parametrize("huge", [str, Failed])
def test_fifty_megabytes_fail_one_task_and_are_not_stored(huge, tmp_path):
    def work(turn):
        with turn.reserve(tokens=5):
            return huge("x" * 50_000_000) if turn.handoff.task_id == "a" else "work"

    result = team(work, max_attempts=1).run(goal("a", "b"), tmp_path / "db")
    assert (statuses(result), result.spend.tokens) == ({"a": "failed", "b": "accepted"}, 10)
    assert (tmp_path / "db").stat().st_size < 500_000


def test_an_agent_can_say_that_no_retry_would_help():
    result = team(lambda turn: Failed("The API is gone.", retry=False)).run(goal())
    assert (result.tasks["t"].reason, result.spend.steps) == ("gave_up", 1)


APPROVAL = '{"approved": true}'
TRUNCATED = {"input_tokens": 4096, "output_tokens": 4, "total_tokens": 4100}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (ContextOverflowError("4,096 tokens at most"), "too large for the reviewer's model"),
        (AIMessage(APPROVAL, usage_metadata=TRUNCATED), "read only 4,096 tokens"),
        (None, "The last line."),
    ],
)
def test_part_of_a_large_diff_never_earns_approval(answer, message, repo):
    def review(call):
        found = '{"approved": false, "findings": ["The last line."]}'
        return answer or (found if "+steal()" in call.text else APPROVAL)

    project = repo({"a.py": ""})
    crew = team(
        lambda turn: write(turn.workdir, {"a.py": "harmless()\n" * 100_000 + "steal()\n"}),
        model := ScriptedModel(review),
        workspace=project.workspace(),
    )
    result = crew.run(goal(Task(id="t", writes="a.py")))
    assert (result.tasks["t"].status, project.landed(result), len(model.calls)) == ("failed", [], 1)
    assert message in result.tasks["t"].feedback[0]


@pytest.fixture(autouse=True)
def no_settings_of_a_real_cli(tmp_path, monkeypatch):
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.setenv(name, str(tmp_path))


def printing(tmp_path, name, *lines, exit_code=0):
    """Return a fake CLI that prints `lines`, for output that a real one cannot be made to give."""
    write(
        tmp_path,
        {"events": "\n".join(lines) + "\n", "cli": f"#!/bin/sh\ncat events; exit {exit_code}"},
    )
    (tmp_path / "cli").chmod(0o755)
    return CodingCli(name=name, program="./cli")


def test_a_result_flagged_as_an_error_is_not_done_though_the_cli_exits_0(tmp_path):
    line = '{"type": "result", "subtype": "success", "is_error": true, "result": "Oops"}'
    result = team(printing(tmp_path, "claude", line), max_attempts=1).run(goal())
    assert result.tasks["t"].feedback == ["claude: Oops"]


def test_unknown_events_are_passed_over(tmp_path):
    line = '{"type": "result", "subtype": "success", "result": "Hi"}'
    cli = printing(tmp_path, "claude", '{"type": "novel"}', "not JSON", "[1]", line)
    assert team(cli).run(goal()).tasks["t"].output == "Hi"


@pytest.mark.parametrize("name", ["claude", "codex"])
@pytest.mark.parametrize(
    "event", ['{"type": "novel"}', '{"type": "assistant", "message": 1, "item": 2}']
)
def test_a_cli_that_says_nothing_known_fails(name, event, tmp_path):
    result = team(printing(tmp_path, name, event), max_attempts=1).run(goal())
    assert result.tasks["t"].status == "failed"
    assert event in result.tasks["t"].feedback[0]


def test_a_missing_cli_is_refused_before_any_turn():
    with pytest.raises(InputError, match=r"the coding CLI '\./nowhere' was not found"):
        team(CodingCli(name="codex", program="./nowhere")).run(goal())


@pytest.mark.parametrize("returned", [(Failed("no"),), Done(Failed("no"))])
def test_a_failure_inside_an_output_does_not_pass_for_work(returned):
    task = team(lambda turn: returned).run(goal()).tasks["t"]
    assert task.status == "failed" and "holds a Failed" in task.feedback[0]
