"""The files that the panes follow."""

import re
from pathlib import Path

from handrail import Limits, Role, Task, Team
from handrail.live_output import routing_prints
from handrail.testing import ScriptedModel, tool_call
from handrail.views import lanes
from tests.kit import goal, numbered, team


def watched(crew, work=None):
    shown = lanes.Lanes(Path("lanes"), crew.roster, crew.limits.max_children)
    run = crew.start(work or goal())
    run.show_on(shown.show)
    with routing_prints():
        run.finish(shown.watch)
    ours = r"\x1b\]2;.*?\x1b\\|\x1b\[(0|2|1;36)m"
    return {file.stem: re.sub(ours, "", file.read_text()) for file in shown.files}


def test_both_streams_are_shown_as_text():
    agent = [
        "sh",
        "-c",
        r"printf 'caf\303'; sleep 0.1; printf '\251\033[2J\r\n'; printf '\033[31merr' >&2",
    ]
    assert watched(team(agent))["lane-1"].splitlines() == [
        "worker: work t, attempt 1",
        "café\\x1b[2J",
        "err",
        "returned: done",
        "accepted: it passed every gate",
    ]


def test_a_key_is_hidden_even_if_it_comes_in_pieces(monkeypatch):
    monkeypatch.setenv("OUR_API_KEY", "sk-0123456789")

    def work(turn):
        for piece in ("a sk-01", "2\x1b[", "1m34", "56789 and sk-0"):
            print(piece, end="")

    assert "a [OUR_API_KEY] and sk-0\n" in watched(team(work))["lane-1"]


def test_each_python_agents_prints_and_output_go_to_its_own_lane(capsys):
    async def work(turn):
        print("thinking of", turn.handoff.task_id)
        return {"of": turn.handoff.task_id}

    shown = watched(team(work, max_children=2), numbered(2))
    assert 'thinking of t0\n{"of": "t0"}\n' in shown["lane-1"] and "t0" not in shown["lane-2"]
    assert capsys.readouterr().out == ""


def test_a_models_replies_and_tool_calls_are_shown_and_the_coordinator_has_its_own_lane():
    lead = ScriptedModel([tool_call("delegate", id="t", brief="Do it"), "All is well."])
    roles = [Role(id="lead", agent=lead, lane="orchestrator"), Role(id="a", agent=repr)]
    shown = watched(Team(roles, Limits(max_children=2)), goal(Task(id="first")))
    assert [*shown] == ["coordinator", "lane-1", "lane-2"]
    assert "> delegate {'id': 't', 'brief': 'Do it'}" in shown["coordinator"]
    assert shown["coordinator"].count("All is well.") == 1


def test_a_flood_is_cut_off_for_that_turn_alone(monkeypatch):
    monkeypatch.setattr(lanes, "CHARACTERS_PER_TURN", 10)
    shown = watched(team(["seq", "1000"]), numbered(2))["lane-1"]
    assert shown.count("1\n2\n3\n4\n5\n\n[the rest of this turn's output is not shown]") == 2
