"""With `{prompt}`, any coding agent is a command."""

from pathlib import Path

import pytest

from handrail import Task
from handrail.errors import InputError
from handrail.models.base import MAX_COMMAND_BYTES
from tests.calls.kit import A_CALL, ANSWER, ASK
from tests.kit import goal, team
from tests.provider import Reply


def test_the_command_gets_its_task_as_text_and_is_metered(served):
    result = team([*ASK, "{prompt}"], max_tokens=50_000).run(goal(Task(id="t", brief="On owls")))
    assert "On owls" in served.requests[0]["messages"][0]["content"]
    assert (result.tasks["t"].output, result.spend.tokens) == (ANSWER.content, A_CALL)
    assert result.spend.unmeasured == []


def test_hostile_text_stays_one_argument():
    brief = "--help '; touch x; \" $(touch x) `touch x` {workdir} {writes} {prompt}\n* 🦉"
    command = ["sh", "-c", 'printf %s "$1" > seen; echo $#; cat', "sh", "{prompt}"]
    assert team(command).run(goal(Task(id="t", brief=brief))).tasks["t"].output == "1"
    assert brief in Path("seen").read_text()
    assert not Path("x").exists()


def test_it_cannot_be_a_part_of_a_script():
    with pytest.raises(InputError, match="an argument of its own"):
        team(["sh", "-c", "agent {prompt}"]).run(goal())


def test_a_prompt_that_is_too_long_fails_its_task_at_once():
    result = team(["true", "{prompt}"]).run(
        goal(Task(id="t", brief="🦉" * (MAX_COMMAND_BYTES // 4)))
    )
    assert (result.tasks["t"].status, result.spend.steps) == ("failed", 1)
    assert "let the command read its standard input" in result.tasks["t"].feedback[0]


@pytest.mark.parametrize(
    ("reply", "is_done"),
    [
        ('{"approved": true}', True),
        ('{"approved": false, "findings": ["No owls."]}', False),
        ("It is all wrong.", False),
    ],
)
def test_a_reviewer_is_judged_by_its_verdict_and_not_by_its_exit_code(reply, is_done, served):
    served.script = [Reply(reply, read=100)]
    result = team(lambda turn: "An essay.", [*ASK, "{prompt}"], max_attempts=1).run(goal())
    assert (result.status == "done") == is_done
    assert "An essay." in served.requests[0]["messages"][0]["content"]
