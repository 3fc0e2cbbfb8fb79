"""A run does the same under whatever settings the user has given git."""

import pytest

from handrail import Task
from handrail.workspace.repository import Repository
from tests.kit import goal, team, write

TASK = Task(id="t", brief="Greet Zoë", writes="*")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Git 2.31 finds the user's settings only by `HOME`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))


def attempt(turn):
    write(turn.workdir, {"a": f"attempt {turn.handoff.attempt}\n"})


def configured(project, settings):
    for name, value in settings.items():
        project.git("config", name, value)
    project.settle()
    return project


def test_a_commit_names_its_encoding_and_its_author_rightly(repo, tmp_path, monkeypatch):
    project = configured(repo({"a": ""}), {"user.name": "Ann"})
    write(tmp_path, {".gitconfig": "[i18n]\ncommitEncoding = ISO-8859-1\n"})
    monkeypatch.setenv("EMAIL", "ann@localhost")
    result = team(attempt, workspace=project.workspace()).run(goal(TASK))
    shown = project.git("log", "-1", "--encoding=UTF-8", "--format=%ae %s", result.branch)
    assert shown == "ann@localhost t: Greet Zoë"


def test_an_edit_of_the_setups_line_lands_even_if_only_its_spaces_differ(repo, tmp_path):
    project = repo({"a": "old\n"})
    write(tmp_path, {".gitconfig": "[apply]\nignoreWhitespace = change\n"})
    workspace = project.workspace(setup="echo 'x   y' > a")
    result = team(["sh", "-c", "echo x y > a"], workspace=workspace).run(goal(TASK))
    assert project.read(result, "a") == "x y"


def test_the_setups_edit_is_seen_when_git_is_told_to_take_paths_literally(repo, monkeypatch):
    project = repo({"a": "", "b": "old"})
    monkeypatch.setenv("GIT_LITERAL_PATHSPECS", "1")
    result = team(["cp", "b", "a"], workspace=project.workspace(setup="echo new > b")).run(
        goal(TASK)
    )
    assert (project.read(result, "a"), project.read(result, "b")) == ("new", "old")


@pytest.mark.parametrize("file", [".gitattributes", ".git/info/attributes"])
def test_workers_are_told_of_a_filter_for_files_that_are_yet_to_be_made(file, repo):
    project = repo({".gitattributes": ""})
    write(project.path, {file: "*.key filter=cipher\n"})
    display = {"grep.lineNumber": "true", "grep.patternType": "fixed", "color.grep": "always"}
    configured(project, {"filter.cipher.clean": "cat", "filter.unused.clean": "cat", **display})
    assert Repository(project.path, "r").filters_in_use() == {"cipher"}


def test_workers_get_the_excludes_from_gits_default_file(repo, tmp_path, monkeypatch):
    write(tmp_path, {"config/git/ignore": "*.tmp\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    files = Repository(repo({"a": ""}).path, "r").inherited_files()
    assert files["info/users-exclude"] == b"*.tmp\n"
