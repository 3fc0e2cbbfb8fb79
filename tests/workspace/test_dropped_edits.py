"""When a task's edit is dropped, the rest of its work never passes for the whole unnoticed."""

import pytest

from handrail import Ask, Task
from tests.kit import Spy, approve, entries, goal, team, to_look_at, write

FIX = {"lib": "fixed\n", "log": "- Fix it\n"}


def gives_up(turn):
    if turn.handoff.feedback:
        return "I left lib alone."
    write(turn.workdir, FIX)
    return "Fixed."


@pytest.fixture
def project(repo):
    return repo({"lib": "old\n", "log": ""})


def synced(project, db, theirs, agent=gives_up, review=None, **terms):
    """Lands the fix, and then syncs with a base on which it has a conflict."""
    crew = team(agent, review, workspace=project.workspace(shares="**"))
    run_id = crew.run(goal(Task(id="t", **terms)), db).run_id
    project.commit({"lib": theirs})
    return crew, crew.sync(run_id, db)


@pytest.mark.conformance
def test_work_that_lost_its_fix_in_a_conflict_lands_only_if_a_person_approves(project, db):
    crew, waiting = synced(project, db, "old.\n", check="true")
    [question] = waiting.questions
    assert question.is_approval and "edits to lib were dropped" in question.text
    assert project.read(waiting, "lib") == "fixed"
    [again] = crew.resume(waiting.run_id, db, answers={question.id: "Fix lib"}).questions
    result = crew.resume(waiting.run_id, db, answers={again.id: "yes"})
    assert (result.status, project.read(result, "log")) == ("done", "- Fix it")
    project.commit({"more": ""})
    assert (result := crew.sync(result.run_id, db)).status == "done"
    assert crew.replay(result.run_id, db).ledger == result.ledger


def test_a_task_that_waits_for_that_approval_can_be_given_up(project, db):
    def work(turn):
        return gives_up(turn) if turn.handoff.task_id == "t" else "Read."

    crew, waiting = synced(project, db, "fixed by them\n", work)
    crew.amend(waiting.run_id, goal(Task(id="other", shares=[])), db)
    result = crew.resume(waiting.run_id, db)
    assert (result.status, result.tasks["t"].status) == ("done", "cancelled")
    assert project.read(result, "lib") == "fixed by them" and not project.landed(result)


def moves_the_fix(turn):
    write(turn.workdir, {"moved": "fixed"} if turn.handoff.feedback else FIX)


@pytest.mark.parametrize(
    "given",
    [{"check": "grep fixed lib"}, {"review": approve}, {"agent": moves_the_fix}],
    ids=["its check shows the fix", "a reviewer has seen it", "the agent has made other edits"],
)
def test_otherwise_the_rest_lands_and_the_report_names_what_was_dropped(given, project, db):
    crew, result = synced(project, db, "fixed by them\n", **given)
    assert (result.status, project.landed(result)) == ("done", ["t"])
    assert to_look_at(crew, result, db)["dropped edit"][0] == (
        "t",
        "it passed without its edits to lib",
    )


def test_an_agent_is_told_of_edits_that_were_dropped_between_its_turns(project, db):
    def work(turn):
        if not turn.handoff.answers:
            write(turn.workdir, FIX)
            return Ask("Like this?")
        if "has changed lib meanwhile" in turn.handoff.feedback[-1]:
            write(turn.workdir, FIX)
        return "Fixed."

    crew = team(agent := Spy(work), workspace=project.workspace(shares="**"))
    waiting = crew.run(goal(), db)
    project.commit({"lib": "old.\n"})
    crew.sync(waiting.run_id, db)
    result = crew.resume(waiting.run_id, db, answers={waiting.questions[0].id: "Yes"})
    assert (result.status, project.read(result, "lib"), len(agent.turns)) == ("done", "fixed", 3)
    assert [entry.code for entry in entries(result, "refused")] == ["conflict"]
    assert "dropped edit" not in to_look_at(crew, result, db)


def test_the_report_names_a_protected_edit_that_was_dropped_with_the_last_words(project, db):
    crew = team(gives_up, workspace=project.workspace(shares="**", protected="lib"))
    assert to_look_at(crew, crew.run(goal(), db), db)["dropped edit"] == [
        ("t", "it passed without its edits to lib"),
        ("t", "its agent's last words: I left lib alone."),
    ]
