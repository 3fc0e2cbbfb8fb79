"""The orchestration contract."""

import json
import threading
from collections import Counter
from itertools import permutations

import pytest
from pydantic import ValidationError

from handrail import (
    Divergence,
    Done,
    InputError,
    Limits,
    Role,
    Split,
    Task,
    Team,
    Transfer,
    Verdict,
)
from handrail.models import Orchestration
from handrail.spec import load_spec
from tests.kit import PATIENCE, PEERS, Spy, entries, goal, launch_spec, numbered, statuses


def contract_of(*roles, **keys):
    return load_spec(launch_spec(*roles, **keys)).plan().contract


def crew(agent, names="abcd", limits=None, *, role=None, **terms):
    roles = [Role(id=name, agent=agent, **(role or {})) for name in names]
    return Team(roles, limits, orchestration=Orchestration(**PEERS | {"coordinator": "d"} | terms))


@pytest.mark.parametrize(("width", "peers", "deferred"), [(2, 2, 1), ("3", 3, 0), (9, 3, 0)])
def test_peers_are_cut_to_max_children_and_the_coordinator_is_not_counted(width, peers, deferred):
    contract = contract_of(*"wxyz", orchestration=PEERS | {"max_children": width})
    assert contract.max_children == int(width)
    assert (len(contract.peer_lanes), len(contract.deferred)) == (peers, deferred)
    assert sorted([contract.coordinator, *contract.peer_lanes, *contract.deferred]) == [*"wxyz"]


@pytest.mark.parametrize(
    "change",
    [
        {"max_children": None},
        {"spawn_allowed": False},
        {"spawn_allowed": "false", "max_children": 0},
        {"mode": "single_agent"},
    ],
)
def test_anything_less_has_one_agent_at_a_time(change):
    spec = load_spec(launch_spec(*"wxyz", orchestration=PEERS | change), "true", "Ship")
    contract = spec.plan().contract
    assert (contract.max_children, contract.coordinator, contract.peer_lanes) == (1, None, ())
    assert any("one agent works at a time" in note for note in spec.plan().notes)
    run = spec.team.start(spec.goal)
    assert all(len(step.state.view.leases) <= 1 for step in run)
    with pytest.raises(InputError, match="max_children must be 1"):
        run.fork(1, limits=Limits(max_children=2))


@pytest.mark.parametrize(
    ("change", "limits", "message"),
    [
        ({"max_children": -1}, {}, r"orchestration\.max_children: must be greater than 0"),
        ({"max_children": 0}, {}, r"orchestration\.max_children: must be greater than 0"),
        (
            {},
            {"max_children": 3},
            r"limits\.max_children is 3, and the orchestration table allows 2",
        ),
        ({}, {"max_children": 1}, r"limits\.max_children is 1"),
        ({"max_children": None}, {"max_children": 3}, "allows 1"),
        ({"mode": "multi_subagnet"}, {}, "did you mean 'multi_subagent'"),
        ({"coordinator": "zed"}, {}, "unknown worker 'zed'"),
    ],
)
def test_a_contract_that_contradicts_itself_is_refused(change, limits, message):
    with pytest.raises(InputError, match=message):
        contract_of(*"wxyz", orchestration=PEERS | change, limits=limits)


def test_the_same_max_children_twice_and_another_spelling_are_taken():
    terms = {"mode": "Multi-Subagent", "spawn_allowed": "TRUE", "max_children": "2"}
    assert (
        len(contract_of(*"wxyz", orchestration=terms, limits={"max_children": 2}).peer_lanes) == 2
    )


def test_the_election_goes_by_the_goal_and_not_by_the_order():
    def elected(goal_id, names):
        return Orchestration(**PEERS).elect(goal_id, names).coordinator

    assert {elected("g", names) for names in permutations("wxyz")} == {"z"}
    assert {elected(f"goal {number}", "wxyz") for number in range(40)} == {*"wxyz"}
    assert contract_of("reviewer", "x", orchestration=PEERS).coordinator == "x"


def test_a_role_in_the_orchestrator_lane_needs_no_election():
    contract = contract_of("a", {"agent_id": "lead", "lane": "orchestrator"}, orchestration=PEERS)
    assert (contract.coordinator, contract.peer_lanes) == ("lead", ("a",))


def test_peers_start_and_the_deferred_take_their_turn_when_a_lane_frees():
    c_has_begun = threading.Event()

    def work(turn):
        if turn.role.id == "c":
            c_has_begun.set()
        return turn.role.id != "a" or c_has_begun.wait(PATIENCE)

    tasks = [Task(id=name, role=name) for name in "cab"]
    result = crew(work).run(goal(*tasks))
    assigned = [(entry.step, entry.role) for entry in entries(result, "assigned")]
    assert assigned == [(0, "a"), (0, "b"), (1, "c"), (3, "d")]
    assert result.tasks["a"].output is True


def test_tasks_that_name_no_role_go_round_the_peers_one_to_a_lane():
    run = crew(lambda turn: "work", max_children=9).start(numbered(12))
    for step in run:
        busy = Counter(lease.role for lease in step.state.view.leases.values())
        assert max(busy.values(), default=0) <= 1
    narrow = crew(lambda turn: "work", max_children=1).run(numbered(6))
    assert "".join(entry.role for entry in entries(narrow, "assigned")) == "abcabcd"


def test_an_elected_coordinator_does_a_task_of_its_own_as_a_worker_in_a_counted_lane():
    spy = Spy(lambda turn: "work")
    assert crew(spy).run(goal(Task(id="own", role="d"))).status == "done"
    seen = [(turn.role.id, turn.role.lane, turn.lease.takes_lane) for turn in spy.turns]
    assert seen == [("d", "worker", True), ("d", "orchestrator", False)]


def test_an_elected_coordinator_cannot_pass_the_goal_on():
    def work(turn):
        return Transfer("a", "", "mine") if turn.role.lane == "orchestrator" else "work"

    result = crew(work, role={"transfers_to": ["a"]}).run(goal())
    assert (result.reason, entries(result, "handed_off")) == ("coordinator", [])


def test_the_contract_travels_unchanged_and_a_resume_builds_a_new_one(db):
    spy = Spy(lambda turn: "work")
    team = crew(spy, limits=Limits(max_steps=2))
    team.run(numbered(3), db, "r")
    with pytest.raises(ValidationError, match="frozen"):
        spy.turns[0].contract.max_children = 9
    result = team.resume("r", db, Limits(max_steps=9, max_children=3))
    assert [turn.contract.deferred for turn in spy.turns] == [("c",), ("c",), (), ()]
    assert [entry.reason for entry in entries(result, "contract")] == [
        "max_children 2; coordinator d; peer lanes a, b; deferred c",
        "max_children 3; coordinator d; peer lanes a, b, c",
    ]


def test_a_resume_cannot_widen_a_contract_that_allows_no_peers():
    team = crew(print, limits=Limits(max_steps=1), spawn_allowed=False, coordinator=None)
    team.run(numbered(2), run_id="r")
    with pytest.raises(InputError, match="spawn_allowed is not true"):
        team.resume("r", limits=Limits(max_children=2))
    assert team.resume("r", limits=Limits(max_steps=2)).status == "done"


def test_a_replay_notices_another_contract():
    crew(lambda turn: "work").run(goal(), "db", "r")
    with pytest.raises(Divergence, match="coordinator d"):
        crew(print, coordinator="c").replay("r", "db")


def test_the_coordinator_weighs_the_evidence_in_a_second_phase_and_may_go_back():
    def work(turn):
        if turn.role.lane == "worker":
            return "finding"
        return Done("weighed") if "more" in turn.frontier else Split([Task(id="more")])

    spy = Spy(work)
    result = crew(spy, role={"hints": ["found"]}).run(goal(Task(id="t", check="echo 3 passed")))
    phases = ["task_orchestration", "peer_evidence_review"] * 2
    assert [entry.reason for entry in entries(result, "phase")] == phases
    assert [turn.view.contract_phase for turn in spy.turns] == phases
    evidence = spy.handoffs[-1].evidence["t"]
    assert (evidence.role, evidence.signals, evidence.check_output) == (
        "a",
        ["found"],
        "3 passed\n",
    )
    assert result.output == "weighed"


def test_a_team_with_no_table_has_no_phases():
    result = Team([Role(id="a", agent=lambda turn: "work")]).run(goal())
    assert entries(result, "phase") == entries(result, "contract") == []


@pytest.mark.parametrize(
    ("brought", "is_admitted"),
    [({}, False), ({"output": " "}, False), ({"output": 0}, True), ({"tried": ["the FAQ"]}, True)],
)
def test_a_lane_must_attempt_its_work_before_it_passes_it_on(brought, is_admitted):
    def work(turn):
        return Transfer("b", "Yours", **brought) if turn.role.id == "a" else "work"

    result = crew(work, role={"transfers_to": ["b"]}).run(goal())
    assert (result.tasks["t"].status == "accepted") == is_admitted
    assert is_admitted or "must attempt its task" in result.tasks["t"].feedback[0]


def test_what_was_handed_over_is_no_attempt_and_refused_work_is_one():
    def work(turn):
        if turn.role.id == "a":
            return Transfer("b", "", "draft")
        if turn.role.id == "b":
            return [Transfer("c", "", "draft"), "red", Transfer("c")][turn.handoff.attempt - 1]
        return "green"

    task = Task(id="t", check="grep green")
    result = crew(work, role={"transfers_to": ["b", "c"]}).run(goal(task))
    assert ["must attempt" in entry.reason for entry in entries(result, "refused")] == [True, False]
    assert result.tasks["t"].output == "green"


def test_a_split_that_only_passes_the_work_on_needs_an_attempt_too():
    def work(turn):
        is_first = turn.handoff.task_id == "t" and not turn.handoff.inputs
        return (
            Split([Task(id="p", role=None if turn.handoff.feedback else "b")])
            if is_first
            else "work"
        )

    result = crew(work).run(goal())
    assert [("must attempt" in e.reason) for e in entries(result, "refused")] == [True]
    assert result.status == "done"


def test_a_coordinators_edits_are_dropped_and_fail_nothing(repo):
    project = repo({"start": ""})
    edits = ["sh", "-c", "echo $HANDRAIL_TURN_ID >> notes"]
    roles = [{"agent_id": name, "command": edits} for name in "ab"]
    keys = {"orchestration": PEERS, "writes": "notes", "workspace": {"repo": str(project.path)}}
    spec = load_spec(launch_spec(*roles, **keys), objective="Take notes")
    result = spec.team.run(spec.goal)
    assert result.status == "done" and "(goal)" not in project.read(result, "notes")
    assert "edits of notes are dropped" in entries(result, "refused")[0].reason


def test_work_does_not_pile_up_before_the_reviewers_one_lane():
    def spend(turn):
        with turn.reserve(usd=1):
            return Verdict(True) if turn.role.lane == "reviewer" else "work"

    roles = [
        *(Role(id=name, agent=spend) for name in "ab"),
        Role(id="r", agent=spend, lane="reviewer"),
    ]
    terms = Orchestration(**PEERS | {"max_children": 3})
    tight = Team(roles, Limits(max_usd=10), orchestration=terms).run(numbered(30))
    assert [*statuses(tight).values()].count("accepted") == 5
    for step in Team(roles, orchestration=terms).start(numbered(30)):
        assert (
            sum(
                task.role is not None and task.status == "open"
                for task in step.state.tasks.values()
            )
            <= 2 * 3 + 1  # one is being reviewed
        )


def test_edits_are_an_attempt(repo):
    def work(turn):
        if turn.role.id == "a" and turn.handoff.feedback:
            (turn.workdir / "file").write_text("edited")
        return Transfer("b") if turn.role.id == "a" else "done"

    project = repo({"file": ""})
    roles = [Role(id=name, agent=work, transfers_to=["b"]) for name in "ab"]
    team = Team(roles, workspace=project.workspace(), orchestration=Orchestration())
    result = team.run(goal(Task(id="t", writes=["file"])))
    assert (len(entries(result, "refused")), project.read(result, "file")) == (1, "edited")


def test_every_envelope_has_the_contract_and_the_status_has_the_phase(cli):
    path = launch_spec(*"wxyz", orchestration=PEERS)
    ran = cli("run", path, "--agent", "cat", "--objective", "Ship", "--run-id", "r", "--json")
    result, status = json.loads(ran.stdout), json.loads(cli("status", "r", "--json").stdout)
    outputs = [*(task["output"] for task in result["tasks"].values()), result["output"]]
    envelopes = [*map(json.loads, outputs)]
    assert [each["contract"] for each in envelopes] == [status["contract"]] * 4
    assert status["contract"] == contract_of(*"wxyz", orchestration=PEERS).model_dump(mode="json")
    assert [each["lane"] for each in envelopes] == [*["worker"] * 3, "orchestrator"]
    assert envelopes[0]["phase"] == "task_orchestration"
    assert envelopes[-1]["phase"] == status["phase"] == "peer_evidence_review"
    assert "Phase: peer_evidence_review" in cli("status", "r").stdout
