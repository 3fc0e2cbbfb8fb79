"""Going on from a step, as a new run."""

import pytest

from handrail import (
    Ask,
    Divergence,
    Done,
    Failed,
    InputError,
    Limits,
    Role,
    Split,
    Task,
    Team,
    Transfer,
    Verdict,
)
from tests.kit import Spy, approve, entries, goal, statuses, team, write

NOTES = goal(
    Task(id="research", role="researcher"),
    Task(id="write", brief="Write", role="writer", after="research"),
)


def paid(tokens, say):
    def work(turn):
        with turn.reserve(tokens=tokens):
            return say(turn.handoff)

    return Spy(work)


def newsroom(**limits):
    return Team(
        [
            Role(id="researcher", agent=paid(100, lambda handoff: "facts")),
            Role(id="writer", agent=paid(10, lambda h: f"{h.brief}: {h.inputs['research']}")),
            Role(id="editor", agent=Spy(approve), lane="reviewer"),
        ],
        Limits(**limits),
    )


def test_a_fork_pays_only_for_what_follows_and_leaves_the_original_intact(db):
    """N3."""
    crew = newsroom()
    original = (run := crew.start(NOTES, db)).finish()
    poet = Role(id="writer", agent=paid(7, lambda handoff: handoff.inputs["research"].upper()))
    fork = crew.open(run.run_id, db).fork(2, roles=[poet])
    assert (fork.state.step, fork.state.spend.tokens, poet.agent.turns) == (2, 0, [])
    result = fork.finish()
    assert (result.status, result.tasks["write"].output) == ("done", "FACTS")
    assert (result.spend.tokens, result.spend.steps, [*result.spend.by_role]) == (7, 2, ["writer"])
    assert len(crew.roles[0].agent.turns) == 1
    assert result.run_id == fork.run_id != run.run_id
    assert f"forked from {run.run_id} after step 2" in entries(result, "opened")[1].reason
    assert (fork.at(1), fork.at(3).tasks["write"].output) == (run.at(1), "FACTS")
    assert crew.replay(run.run_id, db) == original


@pytest.mark.parametrize("step", range(5))
def test_a_fork_that_changes_nothing_ends_the_same(step):
    original = (run := newsroom().start(NOTES)).finish()
    result = run.fork(step).finish()
    assert [task.output for task in result.tasks.values()] == ["facts", "Write: facts"]
    assert (result.status, result.spend.steps) == ("done", original.spend.steps - step)


def test_a_fork_takes_other_briefs_tasks_and_limits():
    crew = newsroom(max_tokens=105)
    run = crew.start(NOTES)
    assert run.finish().reason == "max_tokens"
    tasks = [
        NOTES.tasks[0],
        *(NOTES.tasks[1].model_copy(update={"id": n, "brief": n}) for n in ("write", "more")),
    ]
    fork = run.fork(2, limits=Limits(max_tokens=15), goal=goal(*tasks, constraints=["Be brief"]))
    result = fork.finish()
    assert (result.reason, result.tasks["write"].output) == ("max_tokens", "write: facts")
    assert crew.roles[1].agent.handoffs[-1].constraints == ["Be brief"]
    assert crew.replay(fork.run_id) == fork.replay() == result
    assert fork.fork(4).finish().status == "done"


def test_work_that_was_done_on_other_terms_is_done_again():
    run = team(work := Spy(lambda turn: turn.handoff.brief), approve).start(goal())
    run.step()
    stricter = goal(Task(id="t", brief="new", check="grep new"))
    assert run.fork(1, goal=stricter).finish().tasks["t"].output == "new"
    assert (run.finish().tasks["t"].output, len(work.turns)) == ("Do t", 2)


def test_new_roles_are_the_whole_team():
    run = team(lambda turn: "old", lambda turn: Verdict(False)).start(goal())
    run.finish()
    fork = run.fork(1, roles=[Role(id="loner", agent=lambda turn: "new")])
    assert fork.finish().tasks["t"].output == "new"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"goal": goal(Task(id="research", brief="Other", role="researcher"))},
            "brief cannot change",
        ),
        ({"goal": goal("other")}, "'research' has had a turn"),
        ({"roles": [Role(id="poet", agent=approve)]}, "unknown role 'researcher'"),
        ({"roles": [Role(id="new", agent=approve, lane="reviewer")]}, "list its workers too"),
        ({"roles": Role(id="writer", agent=approve)}, "must be a list"),
        ({"run_id": "run"}, "exists already"),
    ],
)
def test_a_fork_that_cannot_work_is_refused(changes, message):
    (run := newsroom().start(NOTES, run_id="run")).finish()
    with pytest.raises(InputError, match=message):
        run.fork(2, **changes)


def test_turns_that_were_under_way_run_again_with_their_messages():
    def lead(turn):
        if turn.handoff.task_id == "t" and not turn.handoff.inputs:
            return Split([Task(id="part")])
        turn.send("scribe", turn.handoff.task_id)
        return Done("work")

    scribe = Spy(lambda turn: Done())
    crew = Team([Role(id="lead", agent=lead), Role(id="scribe", agent=scribe)])
    (run := crew.start(goal())).finish()
    assert statuses(run.fork(2).finish()) == {"t": "accepted", "part": "accepted"}
    assert [turn.inbox[0].payload for turn in scribe.turns] == ["part", "t", "part", "t"]


def test_a_fork_gets_its_own_branch(repo):
    def writing(text):
        return lambda turn: write(turn.workdir, {turn.handoff.task_id: text})

    project = repo({"x": ""})
    tasks = goal(Task(id="a", writes="a"), Task(id="b", writes="b"))
    run = team(writing("old"), workspace=project.workspace()).start(tasks)
    original = run.finish()
    result = run.fork(1, roles=[Role(id="worker", agent=writing("new"))], run_id="other").finish()
    assert (result.branch, project.landed(result)) == ("handrail/other", ["a", "b"])
    assert [project.read(result, name) for name in "ab"] == ["old", "new"]
    assert [project.read(original, name) for name in "ab"] == ["old", "old"]


def test_a_fork_is_replayed_with_its_own_roles():
    (run := (crew := newsroom()).start(NOTES)).finish()
    fork = run.fork(2, roles=[crew.roles[1].model_copy(update={"instructions": "Rhyme"})])
    result, path = fork.finish(), fork.save("fork.jsonl")
    with pytest.raises(Divergence, match=r"step 3, roles\.writer\.instructions"):
        crew.replay(path)
    assert fork.replay() == result
    crew = Team(
        [crew.roles[0], crew.roles[1].model_copy(update={"instructions": "Rhyme"}), crew.roles[2]]
    )
    assert crew.replay(path) == result


def test_a_task_on_new_terms_starts_afresh():
    def work(turn):
        if turn.handoff.brief == "owls":
            return Transfer("peer", "Polish", output="On owls")
        return Failed("No") if turn.handoff.brief == "Polish" else turn.handoff.brief

    spy = Spy(work)
    crew = Team([Role(id=name, agent=spy) for name in ("worker", "peer")])
    run = crew.start(goal(Task(id="t", brief="owls", role="worker")))
    assert run.finish().status == "stopped"
    for step in (1, 2, -1):
        fork = run.fork(step, goal=goal(Task(id="t", brief="larks", role="worker")))
        assert fork.finish().tasks["t"].output == "larks"
        given = spy.handoffs[-1]
        assert (given.attempt, given.feedback, given.output) == (1, [], None)


def test_a_task_that_has_been_split_keeps_its_terms():
    run = team(lambda turn: Split([Task(id="part")])).start(goal())
    run.step()
    with pytest.raises(InputError, match="'t' is split by then, so its brief cannot change"):
        run.fork(1, goal=goal(Task(id="t", brief="Other")))


def test_the_goal_is_checked_again_after_a_task_is_added():
    (run := team(lambda turn: turn.handoff.task_id).start(goal(check="! grep bad"))).finish()
    assert run.fork(-1, goal=goal("t", "bad", check="! grep bad")).finish().reason == "goal_check"
    assert run.fork(-1, goal=goal("t", "good", check="! grep bad")).finish().status == "done"


def test_a_fork_of_a_fork_keeps_that_forks_terms():
    (run := team(lambda turn: "work").start(goal("a", "b", "c"))).finish()
    careful = goal("a", "b", Task(id="c", approval=True))
    result = (fork := run.fork(2, limits=Limits(max_usd=1), goal=careful).fork(1)).finish()
    assert (result.status, fork.state.limits.max_usd) == ("waiting", 1)


def test_a_forks_recording_is_held_against_the_whole_goal():
    (run := (crew := team(lambda turn: "work")).start(goal("a", "b"))).finish()
    with pytest.raises(InputError, match="no step of its own"):
        (fork := run.fork(1)).replay()
    fork.finish()
    careful = goal("a", Task(id="b", brief="Do b", approval=True))
    for given, field in ((careful, "tasks.b.approval"), (goal("a", "b", check="x"), "goal.check")):
        with pytest.raises(Divergence, match=field):
            crew.load(fork.save("fork.jsonl"), 1, goal=given)


def test_a_fork_is_compared_with_its_original():
    run = team(lambda turn: "Owls hunt.").start(goal())
    step = run.step()
    fork = run.fork(0, [Role(id="worker", agent=lambda turn: "Owls hoot.")])
    fork.finish()
    assert run.diff(step, fork.state) == {"tasks.t.output": ("Owls hunt.", "Owls hoot.")}
    assert run.finish().status == "done"


def asking(turn):
    return turn.handoff.answers[-1].text if turn.handoff.answers else Ask("Which?")


def test_a_fork_at_a_step_that_waited_waits_and_takes_an_answer_of_its_own(db):
    run = team(asking).start(goal(), db)
    step = run.step()
    assert run.finish().status == "waiting"
    waiting = run.state
    run.answer({"t/1": "Owls"})
    assert run.finish().tasks["t"].output == "Owls"
    assert run.at(1) == waiting
    for when in (waiting, step, 1, run.at(1)):
        fork = run.fork(when)
        assert fork.finish().status == "waiting"
        fork.answer({"t/1": "Larks"})
        assert fork.finish().tasks["t"].output == "Larks"
    run.save("answered.jsonl")
    assert team(asking).load("answered.jsonl", step=1).finish().status == "waiting"
    assert fork.fork(1).finish().status == run.fork(2).fork(waiting).finish().status == "waiting"


def test_a_snapshot_has_the_approvals_that_were_given_by_then_and_no_later_one():
    run = team(lambda turn: "work").start(goal(*(Task(id=name, approval=True) for name in "ab")))
    snapshots = []
    for answers in ({}, {"a/1": "yes"}, {"b/1": "yes"}):
        if answers:
            run.answer(answers)
        run.finish()
        snapshots.append(run.state)
    assert [snapshot.step for snapshot in snapshots] == [2, 2, 2]
    assert [len(run.fork(each).finish().questions) for each in (*snapshots, -1)] == [2, 1, 0, 0]


def test_a_fork_has_no_retry_or_limit_that_came_after_its_step():
    crew = team(lambda turn: "work" if turn.handoff.answers else Failed(), max_attempts=1)
    crew.run(goal(), run_id="r")
    crew.resume("r", limits=Limits(max_usd=5), retry=True, note="A hint")
    fork = crew.open("r").fork(1)
    assert (fork.finish().tasks["t"].status, fork.state.limits.max_usd) == ("failed", None)
