"""A check that can be green over red work is named before any spend."""

import pytest

from handrail import Task
from tests.kit import goal, said, team, write


@pytest.mark.parametrize(
    "check",
    [
        "test -e missing; true",
        "cd . && test -e missing && true; true",
        "test -e missing | tail -5",
        "set -e; test -e missing | cat",
        "true\ntest -e missing | head\n",
        "test -e missing && true\ntrue",
    ],
)
def test_a_failure_that_the_shell_drops(check):
    result = team(lambda turn: "work").run(goal(Task(id="t", check=check)))
    assert result.status == "done"
    assert said(result, "notice") == [
        "the check of task 't' can pass though 'test -e missing' fails; "
        "join its commands with && alone"
    ]


def test_a_negated_line_is_dropped_too():
    result = team(lambda turn: "TODO").run(goal(check="! grep TODO\ntrue"))
    assert result.status == "done"
    assert "the check of the goal can pass though '! grep TODO' fails" in said(result, "notice")[0]


@pytest.mark.parametrize(
    "check",
    [
        "test -d . && test -e missing;",
        "test -d .\ntest -e missing\n",
        "test -d . &&\ntest -e missing\n",
        "set -eu; test -d .; test -e missing",
        "cd .; A=1; mkdir -p out; echo checking; test -e missing",
        "ls | grep missing",
        "ls | head | grep missing",
        "test -d .; test $? = 1",
        "if test -d .; then false; fi",
        "test -d . && exit 1\ntrue",
        "grep 'a; b | tail'",
    ],
)
def test_a_check_that_heeds_its_failure_is_left_alone(check):
    result = team(lambda turn: "work", max_attempts=1).run(goal(Task(id="t", check=check)))
    assert (result.tasks["t"].status, said(result, "notice")) == ("failed", [])


def test_many_tasks_give_one_notice():
    tasks = [Task(id=name, check=f"test -e {name}; true") for name in "abc"]
    assert len(said(team(lambda turn: "work").run(goal(*tasks)), "notice")) == 1


def test_the_plan_names_it_in_the_guard(repo, cli):
    project = repo({"a": ""})
    spec = f"""
        goal_id = "g"
        workspace = {{ repo = "{project.path}", guard = "ls a | tail" }}
        roles = [{{ agent_id = "builder", command = ["true"] }}]
        tasks = [{{ id = "t" }}]
    """
    write(".", {"spec.toml": spec})
    assert "the guard can pass though 'ls a' fails" in cli("plan", "spec.toml").stdout
