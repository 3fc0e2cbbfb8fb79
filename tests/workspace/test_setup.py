"""P7: a check sees what a fresh clone with a fresh setup would. The setup runs only for that."""

from pathlib import Path

import pytest

from handrail import Task
from handrail.workspace import setup
from tests.kit import Spy, goal, statuses, team, write

pytestmark = pytest.mark.conformance

PROJECT = {
    ".gitignore": "site\n",
    "requirements.txt": "used\n",
    "more/first": "also\n",
    "src/app": "",
    "install.sh": """
        mkdir site
        for name in $(cat requirements.txt more/*); do touch site/$name; done
        if test -e src/minimal; then rm site/used; fi
        if test -e plugins; then rm site/used; fi
        if test -e "$(echo .installer)rc"; then rm site/used; fi
    """,
}
INSTALL = "sh install.sh"
IMPORTS = "test -e site/used -a -e site/also"


@pytest.mark.parametrize(
    "script",
    [
        "echo other > requirements.txt",
        "echo other > more/first",
        "mv more/first more/.first; touch more/second",
        "echo 'mkdir site' > install.sh",
        "touch src/minimal",
        "mkdir plugins; touch plugins/first",
        "touch .installerrc",
    ],
)
def test_work_that_passes_only_on_the_old_install_is_red(script, repo):
    project = repo(PROJECT)
    crew = team(["sh", "-c", script], workspace=project.workspace(setup=INSTALL), max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="**", check=IMPORTS)))
    assert f"the check `{IMPORTS}` exited 1" in result.tasks["t"].feedback[0]


def test_so_it_is_where_the_disk_keeps_no_times_of_access(repo, monkeypatch):
    monkeypatch.setattr(setup, "_was_read", lambda path: False)
    test_work_that_passes_only_on_the_old_install_is_red("echo other > more/first", repo)


def test_what_a_task_adds_is_installed_for_its_check_and_for_later_tasks(repo):
    def work(turn):
        if turn.handoff.task_id == "adds":
            return write(turn.workdir, {"more/second": "new\n"})
        return (turn.workdir / "site/new").exists()

    tasks = Task(id="adds", writes="more", check="test -e site/new"), Task(id="uses", after="adds")
    result = team(work, workspace=repo(PROJECT).workspace(setup=INSTALL)).run(goal(*tasks))
    assert (result.status, result.tasks["uses"].output) == ("done", True)


@pytest.mark.not_on("temporal")  # each worker has clones of its own
def test_the_setup_does_not_run_again_for_files_that_it_has_no_use_for(repo, tmp_path):
    def work(turn):
        name = turn.handoff.task_id
        write(turn.workdir, {"src/app": name, f"src/new/{name}.py": "", f"{name}.md": ""})

    setup = f"{INSTALL}; git describe --always --dirty; echo >> {tmp_path}/log/setups"
    crew = team(work, workspace=repo(PROJECT).workspace(setup=setup, writable="log"))
    tasks = [Task(id=f"t{number}", writes="**", check=IMPORTS) for number in range(4)]
    assert crew.run(goal(*tasks)).status == "done"
    assert Path("log/setups").read_text() == "\n" * 3  # for agents, checks and the final check


@pytest.mark.parametrize("check", [IMPORTS, None])
def test_work_that_breaks_the_setup_goes_back_to_be_mended(check, repo):
    def work(turn):
        assert (turn.workdir / "site/used").exists()
        ending = "echo mended" if turn.handoff.feedback else "echo no such package; false"
        write(turn.workdir, {"install.sh": f"{PROJECT['install.sh']}\n{ending}"})

    crew = team(spy := Spy(work), workspace=repo(PROJECT).workspace(setup=INSTALL))
    assert crew.run(goal(Task(id="t", writes="install.sh", check=check))).status == "done"
    assert "setup, in a new clone]\nno such package" in spy.handoffs[1].feedback[0]


@pytest.mark.parametrize("leaving", ["touch site/left", "echo left > site/used"])
def test_a_check_does_not_see_what_an_earlier_one_did_to_the_install(leaving, repo):
    crew = team(["true"], workspace=repo(PROJECT).workspace(setup=INSTALL), max_attempts=1)
    later = Task(id="later", after="first", check="test -e site/left -o -s site/used")
    result = crew.run(goal(Task(id="first", check=leaving), later))
    assert statuses(result) == {"first": "accepted", "later": "failed"}


@pytest.mark.parametrize(
    "setup",
    [
        "git archive HEAD src | tar x -C site",
        "git ls-files src | xargs cp --parents -t site",
        "tar c src | tar x -C site",
        "cp -rl src site",
    ],
)
def test_nor_does_work_stay_on_the_branch_whose_files_the_setup_reads_unseen(setup, repo):
    project = repo(PROJECT)
    workspace = project.workspace(setup=f"mkdir site; {setup}")
    crew = team(["sh", "-c", "echo bug > src/app"], workspace=workspace, max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="src", check="! grep bug site/src/app")))
    assert (result.tasks["t"].status, project.landed(result)) == ("failed", [])


@pytest.mark.parametrize(("files", "writes"), [({"lock": "old"}, "lock"), ({}, "**")])
def test_a_lock_file_that_the_setup_and_the_agent_both_write_lands(files, writes, repo):
    project = repo({"wanted": "new", "version": "", **files})
    workspace = project.workspace(setup="cp wanted lock; echo 1 > version")
    crew = team(["sh", "-c", "sleep 0.02; cp wanted lock"], workspace=workspace)
    result = crew.run(goal(Task(id="t", writes=writes, check="grep new lock")))
    assert project.git("diff", "--name-only", "HEAD", result.branch) == "lock"


def test_what_the_setup_tells_git_holds_for_agents_and_checks(repo):
    workspace = repo(PROJECT).workspace(setup="git config my.flag on; git branch base")
    asks = "git config my.flag && git rev-parse --verify base"
    crew = team(["sh", "-c", asks], workspace=workspace)
    assert crew.run(goal(Task(id="t", check=asks))).status == "done"
