"""Landings are checked side by side, and every commit on the branch is still green."""

import threading

import pytest

from handrail import Task
from tests.kit import PATIENCE, entries, goal, statuses, team, write

NAMES = "abcd"
LIST_FILES = "echo $(ls) >> {0}/runs"


@pytest.fixture
def notes(tmp_path):
    """A folder that checks may write to."""
    (folder := tmp_path / "notes").mkdir()
    return folder


def all_at_once(work=lambda turn: write(turn.workdir, {turn.handoff.task_id: "good"})):
    begun = threading.Barrier(len(NAMES))

    def agent(turn):
        if turn.handoff.attempt == 1:
            begun.wait(PATIENCE)
        work(turn)

    return agent


def tasks(**fields):
    return goal(*(Task(id=name, writes=name, **fields) for name in NAMES))


def wait_for(count, file):
    """A command that goes on only when the file has this many lines."""
    return f"until test $(wc -l < {file}) -ge {count}; do sleep 0.02; done"


@pytest.mark.conformance
def test_guards_run_side_by_side_and_once_on_each_tree(repo, db, notes):
    project = repo({"start": ""})
    meet = f'test "$(ls)" = start || {wait_for(1 + len(NAMES), notes / "runs")}'
    workspace = project.workspace(guard=f"{LIST_FILES.format(notes)}\n{meet}", writable=[notes])
    crew = team(all_at_once(), workspace=workspace, max_children=4, check_seconds=PATIENCE)
    result = crew.run(tasks(), db)
    landed = project.landed(result)
    assert (result.status, sorted(landed)) == ("done", list(NAMES))
    trees = [" ".join([*sorted(landed[:count]), "start"]) for count in range(5)]
    assert sorted((notes / "runs").read_text().splitlines()) == sorted(trees)
    assert crew.replay(result.run_id, db).ledger == result.ledger


@pytest.mark.conformance
def test_only_the_patch_that_turns_the_guard_red_is_sent_back(repo, db):
    def work(turn):
        is_bad = (turn.handoff.task_id, turn.handoff.attempt) == ("b", 1)
        write(turn.workdir, {turn.handoff.task_id: "bad" if is_bad else "good"})

    project = repo({"start": ""})
    workspace = project.workspace(guard="sleep 0.2; ! grep -q bad *")
    crew = team(all_at_once(work), workspace=workspace, max_children=4)
    result = crew.run(tasks(), db)
    assert (result.status, sorted(project.landed(result))) == ("done", list(NAMES))
    assert [entry.task_id for entry in entries(result, "refused")] == ["b"]
    assert "+bad" not in project.git("log", "--patch", result.branch)


def test_no_more_checks_run_at_once_than_max_checks(repo, notes):
    alone = f"mkdir {notes}/busy && sleep 0.05 && rmdir {notes}/busy"
    workspace = repo({"start": ""}).workspace(guard=alone, writable=[notes])
    crew = team(all_at_once(), workspace=workspace, max_children=4, max_checks=1)
    result = crew.run(tasks(check=f"{alone} && true"))
    assert (result.status, entries(result, "flaky"), entries(result, "refused")) == ("done", [], [])


def test_the_audit_runs_its_checks_side_by_side(repo, notes):
    def check(name):
        meet = f"echo {name} >> {notes}/runs; {wait_for(3, notes / 'runs')}"
        return f"test -e {name} && if test -e d; then {meet}; fi"

    chain = [Task(id=name, writes=name, check=check(name)) for name in "abc"]
    workspace = repo({"start": ""}).workspace(writable=[notes])
    crew = team(
        lambda turn: write(turn.workdir, {turn.handoff.task_id: ""}),
        workspace=workspace,
        max_checks=3,
        check_seconds=PATIENCE,
    )
    result = crew.run(goal(*chain, Task(id="d", writes="d", after=list("abc"))))
    assert set(statuses(result).values()) == {"accepted"}
    assert sorted((notes / "runs").read_text().split()) == list("abc")
