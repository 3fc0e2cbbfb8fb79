"""How a repository reaches a worker that cannot see it."""

import pytest

from handrail import InputError, Task
from handrail.remote import commits
from tests.kit import git, goal, team, write
from tests.services.machines.fleet import SPEC, said

TELLING = "git describe > a; git log --format=%s >> a; basename $PWD >> a; touch ignored"
PACKED = "SELECT count(*) FROM handrail_parcels WHERE kind = 'commits'"


def with_history(fleet, **workspace):
    fleet.repo.git("tag", "--annotate", "--message=First", "v1")
    fleet.repo.git("commit", "--allow-empty", "--message=Second")
    write(fleet.repo.path, {".git/info/exclude": "ignored\n"})
    fleet.repo.settle()
    roles = [{"agent_id": "w", "command": ["sh", "-c", TELLING]}]
    tasks = [{"id": "a", "writes": ["a"], "each": "sta*"}]
    fleet.set_spec(roles=roles, tasks=tasks, workspace={"repo": "repo", **workspace})


def told(fleet):
    described, *rest = fleet.repo.git("show", "handrail/r:a").splitlines()
    return [described[:5], *rest]


def test_through_the_store_a_clone_has_the_history_the_tags_and_the_name(fleet, postgres):
    with_history(fleet)
    fleet.worker()
    assert fleet.run().result()["status"] == "done"
    assert told(fleet) == ["v1-1-", "Second", "Start", "repo"]
    assert postgres.sql(PACKED, fleet.db) == [(0,)]


def test_through_a_remote_the_start_must_be_pushed_and_nothing_is_pushed_there(fleet):
    git(fleet.home, "clone", "--bare", fleet.repo.path, hub := fleet.home / "hub.git")
    fleet.repo.git("remote", "add", "origin", str(hub))
    with_history(fleet, remote="origin")
    fleet.worker()
    stopped = fleet.run().result()
    assert "Is that pushed" in said(stopped, "stopped")[0]

    fleet.repo.git("push", "--tags", str(hub), "main")
    before = git(hub, "show-ref")
    assert fleet.resume().result()["status"] == "done"
    assert told(fleet) == ["v1-1-", "Second", "Start", "repo"]
    assert git(hub, "show-ref") == before


def test_with_a_remote_only_the_landings_go_through_the_store(fleet, postgres):
    git(fleet.home, "clone", "--bare", fleet.repo.path, fleet.home / "hub.git")
    fleet.set_spec(workspace=SPEC["workspace"] | {"remote": "../hub.git"})
    _, driver = fleet.worker(), fleet.run()
    fleet.in_mid_run()
    start = fleet.repo.git("rev-parse", "HEAD")
    assert postgres.sql(f"{PACKED} AND label LIKE '%{start}%'", fleet.db) == [(0,)]
    fleet.let_go()
    fleet.verify(driver)


@pytest.mark.parametrize("kind", ["shallow", "sha256"])
def test_an_unusual_repository_goes_through_the_store(kind, repo, temporal, tmp_path, monkeypatch):
    if kind == "sha256":
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    project = repo({"a": "old"})
    monkeypatch.delenv("GIT_DEFAULT_HASH", raising=False)
    if kind == "shallow":
        project.git("commit", "--allow-empty", "--message=Second")
        project.settle()
        git(tmp_path, "clone", "--depth=1", project.path.as_uri(), tmp_path / "shallow")
    path = tmp_path / "shallow" if kind == "shallow" else project.path
    crew = team(["sh", "-c", "git log --oneline | wc -l >> a"], workspace={"repo": path})
    tasks = goal(Task(id="1", writes=["a"]), Task(id="2", writes=["a"]))
    with crew.worker("db", executor := temporal.new_executor()):
        assert crew.run(tasks, "db", "r", executor=executor).status == "done"
    assert git(path, "show", "handrail/r:a").split() == ["old1", "2"]


@pytest.mark.parametrize("has_remote", [False, True])
def test_lfs_content_goes_to_a_worker_and_comes_back(has_remote, fleet):
    fleet.repo.git("lfs", "install", "--local")
    write(fleet.repo.path, {".gitattributes": "*.bin filter=lfs -text", "a.bin": "one\n"})
    fleet.repo.git("add", "--all")
    fleet.repo.git("commit", "--message=Large")
    git(fleet.home, "init", "--bare", hub := fleet.home / "hub.git")
    fleet.repo.git("push", hub.as_uri(), "main")
    fleet.repo.settle()
    fleet.set_spec(
        roles=[{"agent_id": "w", "command": ["sh", "-c", "echo more >> a.bin"]}],
        tasks=[{"each": ["1", "2"], "writes": "a.bin", "check": "grep one a.bin"}],
        workspace={"repo": "repo", **({"remote": hub.as_uri()} if has_remote else {})},
    )
    fleet.worker()
    assert fleet.run().result()["status"] == "done"
    assert fleet.repo.git("cat-file", "--filters", "handrail/r:a.bin") == "one\nmore\nmore"


def test_a_worker_that_lacks_the_repositorys_filter_takes_no_turn(fleet):
    write(fleet.repo.path, {".git/info/attributes": "* filter=cipher"})
    fleet.repo.git("config", "filter.cipher.clean", "cat")
    fleet.repo.settle()
    fleet.worker()
    assert "uses the git filter 'cipher'" in said(fleet.run().result(), "stopped")[0]


def test_a_history_that_is_too_large_for_the_store_is_refused(repo, temporal, monkeypatch):
    monkeypatch.setattr(commits, "MAX_PACK_BYTES", 100)
    project = repo({"a": ""})
    crew = team(["true"], workspace=project.workspace())
    with pytest.raises(InputError, match="carries up to 100 to workers; name a `remote`"):
        crew.run(goal(), "db", "r", executor=temporal.url())
    assert project.git("branch", "--list", "handrail/*") == ""
