"""One table has every change of a task's state."""

import re

import pytest

from handrail.models import Stage, TaskStatus
from handrail.nodes import Draft
from handrail.rules.lifecycle import TRANSITIONS, InvalidTransition, TaskEvent, transition
from tests.pages import ROOT
from tests.rules.diagram import diagram


def draft_of(**progress):
    return Draft({"frontier": {"t": progress}, "queue": []})


def test_the_diagram_in_the_docs_is_drawn_from_the_table():
    page = (ROOT / "docs/architecture.md").read_text()
    assert f"```mermaid\n{diagram()}\n```" in page, "run python -m tests.rules.diagram"


def test_every_event_has_a_row_and_a_node_that_names_it():
    source = "".join(
        path.read_text() for path in ROOT.glob("handrail/**/*.py") if path.stem != "lifecycle"
    )
    assert {*TRANSITIONS} == {*TaskEvent}
    assert {*re.findall(r"TaskEvent\.(\w+)", source)} == {*TaskEvent.__members__}
    assert source.count(".set_state(") == 0


def test_an_event_that_the_state_does_not_allow_is_refused_and_changes_nothing():
    draft = draft_of(status="accepted")
    with pytest.raises(InvalidTransition, match=r"'t' is in the state 'accepted'.* 'fail' .* work"):
        transition(draft, "t", TaskEvent.FAIL)
    assert draft.update() == {}


def test_a_node_cannot_go_round_the_table():
    with pytest.raises(AssertionError, match="transition"):
        draft_of().patch("t", status=TaskStatus.ACCEPTED)


def test_a_reopened_task_goes_on_at_the_stage_where_it_failed():
    draft = draft_of(stage="review", owns=True)
    transition(draft, "t", TaskEvent.FAIL)
    assert draft.update() == {"closed": 1, "frontier": {"t": {"status": "failed", "owns": False}}}
    transition(draft, "t", TaskEvent.REOPEN)
    assert (draft.status("t"), draft.progress("t").stage) == (TaskStatus.OPEN, Stage.REVIEW)
    assert draft.update()["closed"] == 0
