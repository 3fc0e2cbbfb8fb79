"""What only a recent git has: hooks in its config, and reftable."""

import os

import pytest

from handrail import Task
from handrail.workspace.git import is_at_least
from handrail.workspace.repository import Repository
from tests.kit import Spy, goal, team, write
from tests.services.conftest import INSTALLED
from tests.workspace.test_git_settings import TASK, attempt, configured


@pytest.fixture(autouse=True)
def newest_git(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(INSTALLED / "git/bin"), prepend=os.pathsep)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))
    assert is_at_least([2, 55]), "run `make test-services`, which installs a recent git"


def test_hooks_in_the_config_decide_about_a_commit_in_gits_own_order(repo):
    hooks = {
        "lint": ("pre-commit", "if grep -q 'attempt 1' a; then echo Not so; exit 1; fi"),
        "off": ("pre-commit", "false"),
        "sign": ("commit-msg", "printf '\\nFirst: 1\\n' >>"),
    }
    project = repo({"a": ""})
    write(project.path, {".git/hooks/commit-msg": '#!/bin/sh\necho "Second: 2" >> "$1"'})
    (project.path / ".git/hooks/commit-msg").chmod(0o755)
    for name, (event, command) in hooks.items():
        configured(project, {f"hook.{name}.event": event, f"hook.{name}.command": command})
    configured(project, {"hook.off.enabled": "false"})
    result = team(agent := Spy(attempt), workspace=project.workspace()).run(goal(TASK))
    assert project.read(result, "a") == "attempt 2" and "Not so" in agent.handoffs[1].feedback[0]
    trailers = project.git("log", "-1", "--format=%(trailers:keyonly)", result.branch)
    assert trailers.split()[:3] == ["First", "Second", "Handrail-Task"]


def test_no_other_hook_in_the_config_runs(repo, tmp_path):
    project = repo({"a": ""})
    events = ("post-checkout", "post-index-change", "reference-transaction")
    hook = f"[hook 'spy']\ncommand = touch {tmp_path}/ran\n".replace("'", '"')
    write(tmp_path, {".gitconfig": hook + "".join(f"event = {each}\n" for each in events)})
    tasks = TASK, Task(id="u", after="t", writes="*", check="true")
    result = team(attempt, workspace=project.workspace()).run(goal(*tasks))
    assert (project.read(result, "a"), (tmp_path / "ran").exists()) == ("attempt 1", False)


def test_a_repository_with_reftable_has_no_stale_locks_to_remove(repo, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    repository = Repository(repo({"a": ""}).path, "r")
    repository.create_branch()
    repository.remove_stale_locks()
    assert repository.tip() == repository.start
