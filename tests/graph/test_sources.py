"""A reviewer is given the accepted outputs that the work was built from."""

import pytest
from pydantic import BaseModel

from handrail import Done, Role, Split, Task, Team, Verdict
from handrail.testing import ScriptedModel
from tests.kit import Spy, approve, goal, team

pytestmark = pytest.mark.conformance


class Fact(BaseModel):
    text: str


def test_a_reviewer_can_hold_the_work_to_its_sources(db):
    def write(turn):
        return turn.handoff.inputs["research"].text if turn.handoff.feedback else "Owls swim."

    def review(turn):
        return Verdict(turn.handoff.output == turn.handoff.inputs["research"].text)

    roles = [
        Role(id="researcher", agent=lambda turn: Fact(text="Owls hunt."), output=Fact),
        Role(id="writer", agent=write),
        Role(id="critic", agent=review, lane="reviewer"),
    ]
    research = Task(id="research", role="researcher", reviewers=[])
    result = Team(roles).run(goal(research, Task(id="essay", role="writer", after="research")), db)
    assert (result.status, result.tasks["essay"].output) == ("done", "Owls hunt.")


def test_the_sources_of_a_split_task_are_its_parts_and_no_other_task():
    def work(turn):
        is_first = turn.handoff.task_id == "t" and not turn.handoff.inputs
        return Split([Task(id="part")]) if is_first else turn.handoff.task_id

    team(work, review := Spy(approve)).run(goal("other", "t", rubric="It hangs together"))
    assert {each.task_id: each.inputs for each in review.handoffs} == {
        "other": {},
        "part": {},
        "t": {"part": "part"},
        "(goal)": {},  # its work is those outputs
    }


def test_a_model_that_reviews_reads_the_sources_and_none_of_their_notes():
    model = ScriptedModel(lambda call: '{"approved": true}')
    crew = team(lambda turn: Done(f"Text of {turn.handoff.task_id}", tried="a guess"), model)
    crew.run(goal("a", Task(id="b", after="a")))
    first, second = (call.text for call in model.calls)
    assert "## Source: the output of a\nText of a" in second and "not under review" in second
    assert "Source" not in first and "a guess" not in second
