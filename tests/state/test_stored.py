"""The types of the stored JSON say what the records really write."""

from typing import get_args, get_type_hints

import pytest
from pydantic import TypeAdapter

from handrail import Ask, Task, Transfer, models
from handrail.state import TeamState, stored
from tests.kit import approve, goal, team

RECORDS = {
    stored.TaskJson: [models.Task],
    stored.PlannedJson: [models.Planned],
    stored.ProgressJson: [models.Progress],
    stored.LeaseJson: [models.Lease],
    stored.EntryJson: [models.Entry],
    stored.EventJson: get_args(models.RunEvent),
}


@pytest.mark.parametrize("form", RECORDS)
def test_each_key_is_a_field_of_the_record(form):
    assert {*form.__annotations__} <= {name for kind in RECORDS[form] for name in kind.model_fields}


def test_each_kind_of_event_is_listed():
    kinds = {kind.model_fields["kind"].default for kind in get_args(models.RunEvent)}
    assert {*get_args(get_type_hints(stored.EventJson)["kind"])} == kinds


def test_every_state_of_a_run_has_its_declared_types():
    def work(turn):
        return {"a": Transfer("nobody"), "b": Ask("Which?")}.get(turn.handoff.task_id, "work")

    graph = team(work, approve, max_children=2).graph().compile()
    given = {"goal": goal("a", "b", "c", Task(id="d", after="c", writes="d", role="worker"))}
    hints = get_type_hints(TeamState)
    types = {key: TypeAdapter(hints[key]) for key in stored.GROWING}
    states = list(graph.stream(given, {"recursion_limit": 200}, stream_mode="values"))
    assert len(states) > 20
    for state in states:
        for key in types.keys() & state.keys():
            types[key].validate_python(state[key], strict=True)
