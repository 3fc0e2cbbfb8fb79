"""A landing's commit is made as the user's own would be."""

import pytest
from pydantic import ValidationError

from handrail import InputError, Task, Workspace
from handrail.workspace.commits import commit_message
from tests.kit import Spy, goal, team, write

TASK = Task(id="7", brief="Fix $(it) {id}\n\nIn full.", writes="a")


def attempt(turn):
    write(turn.workdir, {"a": f"attempt {turn.handoff.attempt}\n"})


def with_hooks(project, folder=".git/hooks", **scripts):
    for name, script in scripts.items():
        write(
            project.path, {(path := f"{folder}/{name.replace('_', '-')}"): f"#!/bin/sh\n{script}"}
        )
        (project.path / path).chmod(0o755)
    project.settle()
    return project


def test_a_commit_has_the_users_name_and_message_and_says_who_did_the_work(repo):
    project = repo({"a": ""})
    project.git("config", "user.name", "Zoë")
    project.git("config", "user.email", "zoe@localhost")
    project.settle()
    workspace = project.workspace(commit_message="fix: {title} (#{id})")
    result = team(attempt, workspace=workspace).run(goal(TASK))
    shown = project.git("log", "-1", "--format=%an %ce%n%s%n%(trailers)", result.branch)
    assert shown.splitlines()[:4] == [
        "Zoë zoe@localhost",
        "fix: Fix $(it) {id} (#7)",
        "Handrail-Task: 7",
        "Handrail-Role: worker",
    ]


def test_a_message_repeats_its_title_only_if_the_subject_has_cut_it_short():
    assert commit_message(None, TASK, "worker") == "7: Fix $(it) {id}\n\nIn full."
    long = Task(id="7", brief="word " * 20 + "end")
    assert commit_message(None, long, "worker").endswith(f" ...\n\n{long.brief}")


def test_a_misspelt_placeholder_in_the_message_is_refused():
    with pytest.raises(ValidationError, match=r"titel.*title"):
        Workspace(commit_message="{titel}")


@pytest.mark.conformance
def test_hooks_see_what_lands_and_their_refusal_goes_to_the_agent(repo, db):
    project = with_hooks(
        repo({"a": ""}),
        pre_commit="if git diff --cached | grep -q 'attempt 1'; then echo Not so; exit 1; fi",
        commit_msg='printf "\\nChange-Id: 1\\n" >> "$1"',
        post_commit="touch announced",
    )
    agent = Spy(attempt)
    result = team(agent, workspace=project.workspace()).run(goal(TASK), db)
    assert project.read(result, "a") == "attempt 2"
    assert "pre-commit" in (feedback := agent.handoffs[1].feedback[0]) and "Not so" in feedback
    trailers = project.git("log", "-1", "--format=%(trailers:keyonly)", result.branch)
    assert trailers.split()[:2] == ["Change-Id", "Handrail-Task"]


def test_what_a_formatting_hook_changes_is_checked_and_lands(repo):
    project = repo({"a": "", "b": ""})
    project.git("config", "core.hooksPath", "hooks")
    script = "if grep -q attempt a; then echo tidy | tee a b; exit 1; fi"
    workspace = with_hooks(project, "hooks", pre_commit=script).workspace(guard="! grep attempt a")
    result = team(attempt, workspace=workspace).run(goal(TASK))
    assert (project.read(result, "a"), project.read(result, "b")) == ("tidy", "")


def test_a_hook_that_nothing_could_pass_is_refused_before_any_turn_and_can_be_left_out(repo):
    project = with_hooks(repo({"a": ""}), commit_msg='grep -q "^fix: " "$1"')
    with pytest.raises(InputError, match=r"(?s)commit-msg.*commit_message"):
        team(attempt, workspace=project.workspace()).run(goal(TASK))
    for settings in ({"commit_message": "fix: {title}"}, {"hooks": False}):
        assert (
            team(attempt, workspace=project.workspace(**settings)).run(goal(TASK)).status == "done"
        )
