import asyncio

import pytest

from handrail import Goal, InputError, Limits, Role, Task, Team, Verdict, Workspace
from tests.kit import Spy, approve, entries, goal, numbered, team


def test_a_dependency_cycle_is_spelt_out():
    tasks = [Task(id="a", after=["b"]), Task(id="b", after=["c"]), Task(id="c", after=["a"])]
    with pytest.raises(ValueError, match="cycle: a after b after c after a"):
        goal(*tasks)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: goal(Task(id="a", after="a")), "cycle: a after a"),
        (lambda: goal("intro", Task(id="b", after="intor")), "'intor'; did you mean 'intro'"),
        (lambda: goal("a", "a"), "two tasks have the id 'a'"),
        (lambda: goal("__overwrite__"), "reserves the name"),
        (lambda: Goal(id=" "), "must not be blank"),
        (lambda: Task(id="a\nb"), "one line"),
        (lambda: Task(id="a", breif=""), "unknown key 'breif'; did you mean 'brief'"),
        (lambda: Task(id="a", check=" "), "must not be blank"),
        (lambda: Limits(max_dollars=1), "unknown key 'max_dollars'"),
        (lambda: Limits(max_usd=float("nan")), "finite"),
        (lambda: Limits(max_tokens=2**63), "at most 9,223,372,036,854,775,807"),
        (lambda: Limits(max_steps=True), "must be a number"),
        (lambda: Workspace(protect=[]), "did you mean 'protected'"),
        (lambda: Role(id="a", agent=approve, lane="critic"), "'reviewer' or 'orchestrator'"),
        (lambda: Role(id="a", agent=approve, gates=[asyncio.sleep]), "cannot be async"),
        (lambda: Verdict(approved="no"), "valid boolean"),
        (lambda: Team([Role(id="a", agent=approve)] * 2), "two roles have the id 'a'"),
        (lambda: Team([Role(id="a", agent=approve, lane="reviewer")]), "worker lane"),
        (lambda: Team([Role(id="ann", agent=approve, transfers_to="an")]), "did you mean 'ann'"),
        (lambda: team(approve, shared=dict), "TypedDict"),
    ],
)
def test_mistakes_fail_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "name", sorted(Limits.model_fields.keys() - {"min_novelty", "grace_seconds"})
)
@pytest.mark.parametrize("value", [0, -1])
def test_zero_never_means_unlimited(name, value):
    with pytest.raises(ValueError, match=rf"{name}(.a)?\n.*greater than 0"):
        Limits(**{name: {"a": value} if "role" in name else value})


def test_roles_that_a_transfer_could_confuse_are_refused_naming_both():
    roles = [Role(id="Billing Agent", agent=approve), Role(id="billing-agent", agent=approve)]
    with pytest.raises(InputError, match="'Billing Agent' and 'billing-agent'"):
        Team(roles)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (goal("a", Task(id="b", role="wroker")), "role 'wroker'; did you mean 'worker'"),
        (goal("a", Task(id="b", reviewers=["critik"])), "did you mean 'critic'"),
        (goal("a", Task(id="b", role="critic")), "in the reviewer lane"),
        (goal("a", Task(id="b", reviewers=["worker"])), "in the worker lane"),
        (goal("a", Task(id="b", check="no-such-tool -q")), "'no-such-tool', which was not found"),
        (goal("a", Task(id="b", check="./chekc.sh")), "'./chekc.sh', which was not found"),
        (Goal(id="empty"), "has no tasks"),
        (numbered(4), "4 tasks, and max_tasks is 3"),
    ],
)
def test_a_goal_that_cannot_work_is_refused_before_any_turn(given, message):
    work = Spy(lambda turn: "work")
    with pytest.raises(InputError, match=message):
        team(work, approve, max_tasks=3).run(given)
    assert work.turns == []


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (["no-such-agent"], "no executable command 'no-such-agent'"),
        ([], "one or more strings"),
        (42, "of type int"),
        (lambda: "work", "must take one Turn"),
        (["python", "agnet.py"], "runs the script 'agnet.py', which was not found"),
        ("no-such-provider-or-model", "cannot use the model"),
    ],
)
def test_an_agent_that_cannot_run_is_refused_and_its_run_id_stays_free(agent, message, tmp_path):
    work = Spy(lambda turn: "work")
    with pytest.raises(InputError, match=message):
        Team([Role(id="a", agent=work), Role(id="b", agent=agent)]).run(
            goal(), db=tmp_path / "db", run_id="first"
        )
    assert work.turns == []
    assert team(work).run(goal(), db=tmp_path / "db", run_id="first").status == "done"


@pytest.mark.parametrize("run_id", ["", "a b", "../up", "a..b", "x.lock", "-x", "a/b", "end."])
def test_a_run_id_must_be_able_to_name_a_branch(run_id):
    with pytest.raises(InputError, match="cannot name a branch"):
        team(approve).run(goal(), run_id=run_id)


def test_records_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        Task(id="a").brief = "changed"


def test_what_would_quietly_go_unenforced_is_said_before_the_first_turn(repo):
    loose = team(lambda turn: "work").run(goal(Task(id="t", writes="a", rubric="Good")))
    typo = team(
        lambda turn: "work",
        workspace=repo({"tests/a": ""}).workspace(protected=["test/**", "tests"]),
    ).run(goal())
    assert [entry.reason for result in (loose, typo) for entry in entries(result, "notice")] == [
        "no reviewer will hold task 't' to its rubric",
        "there is no workspace, so nothing checks that agents keep to their writes",
        "the protected glob 'test/**' matches no file yet",
    ]


def test_the_largest_limit_can_be_stored_and_replayed():
    crew = team(lambda turn: "work", max_attempts=2**63 - 1, max_handoffs=2**63 - 1)
    result = crew.run(goal())
    assert result.status == "done" and crew.replay(result.run_id) == result
