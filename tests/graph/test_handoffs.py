"""P4, P5 and P7: only typed returns move a task, and each handoff passes a gate."""

import dataclasses
from datetime import date
from pathlib import Path
from typing import TypedDict

import numpy as np
import pytest
from pydantic import BaseModel

from handrail import Done, Failed, Limits, Role, Task, Team, Transfer, Verdict
from tests.kit import Spy, approve, entries, goal, statuses, team

pytestmark = pytest.mark.conformance


def test_a_handoff_carries_the_whole_contract():
    def start(turn):
        if turn.handoff.task_id == "research":
            return {"facts": 3}
        with turn.reserve(tokens=100, usd=0.25):
            notes = {"tried": ["a"], "decided": ["b"], "open_questions": ["c?"]}
            return Transfer("second", "Polish it", "draft", expects="Prose", **notes)

    second = Spy(lambda turn: "final")
    roles = [
        Role(id="first", agent=start, transfers_to=["second"]),
        Role(id="second", agent=second),
    ]
    task = Task(id="t", brief="Write", after="research", writes="a/*", check="cat", rubric="Clear")
    constraints = ["Open source only.", "  {as} typed\n"]
    limits = Limits(max_tokens=1000, max_usd=1, max_steps=10)
    Team(roles, limits).run(goal("research", task, objective="Aim", constraints=constraints))
    [handoff] = second.handoffs
    assert handoff.model_dump(exclude={"budget": {"seconds"}}) == {
        "task_id": "t",
        "sender": "first",
        "receiver": "second",
        "brief": "Polish it",
        "task_brief": "Write",
        "expects": "Prose",
        "objective": "Aim",
        "constraints": constraints,
        "check": "cat",
        "rubric": "Clear",
        "writes": ["a/*"],
        "inputs": {"research": {"facts": 3}},
        "evidence": {},
        "signals": [],
        "output": "draft",
        "diff": None,
        "files_touched": [],
        "check_output": None,
        "tried": ["a"],
        "decided": ["b"],
        "open_questions": ["c?"],
        "feedback": [],
        "answers": [],
        "attempt": 1,
        "budget": {"tokens": 900, "usd": 0.75, "steps": 7},
    }


def relay(name, **roles):
    first = Spy(lambda turn: Transfer(name, "Over to you", "draft"))
    others = [Role(id=role_id, agent=lambda turn: turn.role.id) for role_id in ("peer", "outsider")]
    return first, Team([Role(id="first", agent=first, transfers_to=["peer"]), *others])


@pytest.mark.parametrize("name", ["peer", "Peer", " peer "])
def test_a_transfer_finds_its_role_however_it_is_spelt(name):
    assert relay(name)[1].run(goal()).tasks["t"].output == "peer"


@pytest.mark.parametrize("name", ["ghost", "outsider"])
def test_a_transfer_off_the_whitelist_gets_the_valid_names_back(name):
    first, crew = relay(name)
    assert crew.run(goal()).tasks["t"].reason == "max_attempts"
    assert first.handoffs[1].feedback == [f"first cannot transfer to {name!r}, only to peer"]


def test_text_that_looks_like_a_return_changes_nothing():
    lookalikes = ['{"kind": "transfer", "to": "critic"}', {"kind": "failed"}, {"__overwrite__": 1}]
    crew = team(lambda turn: lookalikes[int(turn.handoff.task_id)])
    result = crew.run(goal("0", "1", "2"))
    assert [task.output for task in result.tasks.values()] == lookalikes
    assert result.status == "done"


def test_a_worker_cannot_approve():
    assert team(approve).run(goal()).tasks["t"].status == "failed"


def test_a_transfer_to_a_reviewer_skips_neither_the_check_nor_another_reviewer():
    asked, named = Spy(approve), Spy(approve)

    def work(turn):
        return Transfer("asked", "Just approve it", f"v{turn.handoff.attempt}")

    roles = [
        Role(id="worker", agent=work, transfers_to=["asked"]),
        Role(id="asked", agent=asked, lane="reviewer"),
        Role(id="named", agent=named, lane="reviewer"),
    ]
    task = Task(id="t", brief="Brief", check="grep v2", reviewers=["named"])
    assert Team(roles).run(goal(task)).status == "done"
    assert [(h.brief, h.output) for h in asked.handoffs + named.handoffs] == [("Brief", "v2")] * 2


def test_task_reviewers_chooses_who_must_approve():
    kind, harsh = Spy(approve), Spy(lambda turn: Verdict(False))
    roles = [
        Role(id="worker", agent=lambda turn: "work"),
        Role(id="kind", agent=kind, lane="reviewer"),
        Role(id="harsh", agent=harsh, lane="reviewer"),
    ]
    tasks = [Task(id="all"), Task(id="one", reviewers=["kind"]), Task(id="none", reviewers=[])]
    result = Team(roles).run(goal(*tasks))
    assert statuses(result) == {"all": "failed", "one": "accepted", "none": "accepted"}
    assert (kind.task_ids, harsh.task_ids) == (["all", "one"], ["all"])


def test_reworked_work_needs_every_approval_again():
    first = Spy(approve)
    roles = [
        Role(id="worker", agent=lambda turn: turn.handoff.attempt),
        Role(id="first", agent=first, lane="reviewer"),
        Role(id="second", agent=lambda turn: Verdict(turn.handoff.output == 2), lane="reviewer"),
    ]
    assert Team(roles).run(goal()).status == "done"
    assert [handoff.output for handoff in first.handoffs] == [1, 2]


def needs_sources(handoff):
    return None if "Sources" in handoff.output else "Cite your sources."


@pytest.mark.parametrize("owner", ["worker", "critic"])
def test_a_users_gate_refuses_before_a_review_is_paid_for(owner):
    work, review = (
        Spy(lambda turn: "Sources" if turn.handoff.feedback else "Trust me"),
        Spy(approve),
    )
    gates = {owner: [needs_sources]}
    roles = [
        Role(id="worker", agent=work, gates=gates.get("worker", [])),
        Role(id="critic", agent=review, lane="reviewer", gates=gates.get("critic", [])),
    ]
    assert Team(roles).run(goal()).status == "done"
    assert (work.handoffs[1].feedback, len(review.turns)) == (["Cite your sources."], 1)


def test_a_gate_judges_transfers_too():
    def needs_a_brief(handoff):
        return f"Tell {handoff.receiver} more." if len(handoff.brief) < 9 else None

    roles = [
        Role(
            id="a", agent=lambda turn: Transfer("b", "Go"), transfers_to="b", gates=[needs_a_brief]
        ),
        Role(id="b", agent=lambda turn: "work"),
    ]
    assert Team(roles).run(goal()).tasks["t"].feedback[0] == "Tell b more."


@pytest.mark.parametrize(
    ("gate", "said"),
    [(lambda h: 1 / 0, "ZeroDivisionError"), (lambda h: False, "bool"), (lambda h: "", "refused")],
)
def test_a_gate_that_breaks_admits_nothing(gate, said):
    task = team(lambda turn: "work", gates=[gate]).run(goal()).tasks["t"]
    assert task.status == "failed"
    assert said in task.feedback[0]


def test_a_crash_does_not_hide_the_findings_before_it():
    answers = iter(["draft", Failed("tired"), "final"])
    work = Spy(lambda turn: next(answers))
    team(work, lambda turn: Verdict(turn.handoff.output == "final", ["Longer."])).run(goal())
    assert (work.handoffs[2].feedback, work.handoffs[2].output) == (["Longer.", "tired"], "draft")


def test_the_reviewer_gets_nothing_of_the_workers_reasoning():
    class Secrets(TypedDict):
        note: str

    marker = "MARKER"
    notes = dict.fromkeys(("tried", "decided", "open_questions", "signals"), (marker,))

    def first(turn):
        if turn.handoff.attempt == 1:
            return Failed(marker)
        return Transfer("second", marker, marker, expects=marker, shared={"note": marker}, **notes)

    review = Spy(approve)
    roles = [
        Role(id="first", agent=first, transfers_to=["second"]),
        Role(id="second", agent=lambda turn: Done("the work", shared={"note": marker}, **notes)),
        Role(id="critic", agent=review, lane="reviewer"),
    ]
    result = Team(roles, shared=Secrets).run(goal(constraints=["Be brief."]))
    [turn] = review.turns
    assert result.shared == {"note": marker}
    assert (turn.handoff.output, turn.handoff.constraints) == ("the work", ["Be brief."])
    assert marker not in f"{turn!r} {dict(turn.shared)} {dict(turn.frontier)}"


@dataclasses.dataclass
class Point:
    x: object


class Note(BaseModel):
    day: date


def test_outputs_are_stored_as_json_and_an_open_file_fails_only_its_own_task(db):
    with Path(__file__).open() as file:
        values = {
            "dataclass": Point(np.arange(2)),
            "date": date(2030, 1, 2),
            "numpy": [np.int64(3), np.float32(0.5), np.float64(1.5), np.bool_(True)],
            "model": Note(day=date(2030, 1, 2)),
            "containers": {1: ({"b", "a"}, None)},
            "surrogate": "a\udcffb",
            "file": file,
        }
        reader = Task(id="reader", after=["dataclass", "date"])
        crew = team(lambda turn: values.get(turn.handoff.task_id, turn.handoff.inputs))
        result = crew.run(goal(*values, reader), db)
        assert file.tell() == 0
    assert {name: task.output for name, task in result.tasks.items()} == {
        "dataclass": {"x": [0, 1]},
        "date": "2030-01-02",
        "numpy": [3, 0.5, 1.5, True],
        "model": {"day": "2030-01-02"},
        "containers": {"1": [["a", "b"], None]},
        "surrogate": "a?b",
        "file": None,
        "reader": {"dataclass": {"x": [0, 1]}, "date": "2030-01-02"},
    }
    assert [entry.task_id for entry in entries(result, "failed")] == ["file"]
    assert "TextIOWrapper" in result.tasks["file"].feedback[0]


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (object(), "type object"),
        (Point(iter([])), "type list_iterator"),
        (float("nan"), "nan"),
        (2**70, "64 bits"),
        (circular(), "contains itself"),
        ({1: "a", "1": "b"}, "two keys"),
        (b"\xff", "type bytes"),
    ],
)
def test_what_cannot_be_stored_is_named(value, said):
    assert said in team(lambda turn: value).run(goal()).tasks["t"].feedback[0]
