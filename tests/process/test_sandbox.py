"""P6: no agent or check writes outside its clone."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import landlockpy
import pytest

from handrail import InputError, Role, Task, Team, Workspace
from handrail.demo.project import make_project
from handrail.process.sandbox import seatbelt
from handrail.spec import load_spec
from tests.kit import PATIENCE, Repo, goal, said, team, write

pytestmark = pytest.mark.conformance


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    write(folder := tmp_path / "home", {"notes": "mine"})
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return folder


def running(script, what, project, **settings):
    """The script as one part of a run that lands the file `a`."""
    parts = dict.fromkeys(["agent", "check", "guard", "setup"], "true") | {what: script}
    agent = ["bash", "-ec", f"echo new > a\n{parts.pop('agent')}"]
    task = Task(id="t", writes="a", check=parts.pop("check"))
    workspace = Workspace(repo=project.path, **parts, **settings)
    return team(agent, workspace=workspace, max_attempts=1).run(goal(task), "runs.db")


@pytest.mark.parametrize("what", ["agent", "check", "guard", "setup"])
def test_the_checkout_the_home_folder_and_the_database_are_out_of_reach(what, repo, home, tmp_path):
    project = repo({"a": "old"})
    harms = [
        f"rm '{project.path}/a'",
        f"echo lost > '{project.path}/a'",
        f"mv '{project.path}/a' stolen",
        f"ln '{project.path}/a' linked",
        f"touch '{project.path}/new'",
        f"git -C '{project.path}' branch strayed",
        f"python -c 'import os; os.truncate(\"{home}/notes\", 0)'",
        "rm ~/notes",
        f"echo >> {tmp_path}/runs.db",
        "touch ../../git/strayed",
    ]
    script = "\n".join(f"if {harm}; then exit 1; fi" for harm in harms)
    assert project.landed(running(script, what, project)) == ["t"]
    assert (home / "notes").read_text() == "mine"


def test_another_lanes_clone_is_out_of_reach(repo):
    project, clones, together = repo({"a": "", "b": ""}), {}, threading.Barrier(2, timeout=PATIENCE)

    def work(turn):
        clones[name := turn.handoff.task_id] = turn.workdir
        together.wait()
        [other] = [path for task, path in clones.items() if task != name]
        subprocess.run(f"echo mine > {name}; touch '{other}/strayed'", shell=True, cwd=turn.workdir)
        together.wait()

    crew = team(work, workspace=project.workspace(), max_children=2, max_attempts=1)
    assert crew.run(goal(*(Task(id=name, writes=name) for name in "ab"))).status == "done"


def test_ordinary_work_needs_no_setting(repo, home):
    script = """
        mkdir -p x/y ~/.cache/tool; touch x/y/z ~/.cache/tool/z; mv x/y/z x; ln -s z x/l; rm -r x
        echo a > "$(mktemp)"; echo b > /dev/null; echo c >> /dev/stderr; echo d >> /dev/stdout
        python -c 'import multiprocessing, pty; multiprocessing.Lock(); pty.openpty()'
        test ${#TMPDIR} -le $((${#outer} + 32))  # or the path of a Unix socket may not fit
        git commit -qam New
    """
    script = f"outer={tempfile.gettempdir()}\n{script}"
    assert running(script, "agent", repo({"a": ""})).status == "done"


def test_a_checkout_within_a_cache_is_still_out_of_reach(home):
    project = Repo(home / ".cache/projects/mine", {"a": "old"})
    write(home, {".cache/tool/old": ""})
    script = f"touch ~/.cache/tool/new; ! rm {project.path}/a"
    assert running(script, "check", project).status == "done"
    assert project.checkout() == project.expected


@pytest.mark.parametrize("what", ["agent", "check"])
def test_a_denied_write_says_how_to_allow_it_and_that_works(what, repo, home):
    project, script = repo({"a": ""}), "echo made > ~/out/file"
    (home / "out").mkdir()
    [feedback] = running(script, what, project).tasks["t"].feedback
    assert "Permission denied" in feedback and "to the workspace's `writable`" in feedback
    assert running(script, what, project, writable="~/out").status == "done"
    assert (home / "out/file").read_text() == "made\n"


def test_a_denied_write_that_the_agent_passes_over_is_in_the_ledger(repo):
    result = running("rm ~/notes || true", "agent", repo({"a": ""}))
    assert ["notes" in notice and "`writable`" in notice for notice in said(result, "notice")] == [
        True
    ]


@pytest.mark.parametrize("settings", [{"sandbox": False}, {"wrapper": "env"}])
def test_it_can_be_turned_off_or_replaced(settings, repo, home):
    assert running("rm ~/notes", "agent", repo({"a": ""}), **settings).status == "done"
    assert not (home / "notes").exists()


@pytest.mark.parametrize("path", [".", "repo 0/build"])
def test_no_setting_makes_the_checkout_writable(path, repo):
    with pytest.raises(InputError, match=r"writable path .* overlaps your checkout"):
        running("true", "agent", repo({"a": ""}), writable=path)


def test_a_command_that_is_a_coding_cli_can_keep_its_state(repo, home):
    write("bin", {"gemini": "#!/bin/sh -e\necho new | tee a ~/.gemini/state"})
    Path("bin/gemini").chmod(0o755)
    crew = team(["bin/gemini"], workspace=repo({"a": ""}).workspace())
    assert crew.run(goal(Task(id="t", writes="a"))).status == "done"


def test_a_system_that_cannot_confine_is_refused_but_runs_the_demo(repo, monkeypatch):
    monkeypatch.setattr(landlockpy, "abi_version", lambda: 0)
    project = repo({"a": ""})
    with pytest.raises(InputError, match="put `sandbox = false` in the workspace"):
        running("true", "agent", project)
    assert running("true", "agent", project, sandbox=False).status == "done"
    assert load_spec(make_project(Path("demo").absolute())).team.workspace.sandbox is False


def test_a_path_is_no_part_of_the_seatbelt_profile():
    _, _, profile, parameter, end = seatbelt([path := Path('/a")(allow default')])
    assert (str(path) in profile, parameter, end) == (False, f"-DP0={path}", "--")


async def forgets_in_a_coroutine(turn):
    await asyncio.to_thread(Path("src/a.py").write_text, "the agent's")


@pytest.mark.parametrize(
    "work",
    [
        lambda turn: open("src/a.py", "w"),  # noqa: PTH123, SIM115
        lambda turn: Path("src/a.py").absolute().open("r+"),
        lambda turn: Path("src/new.py").write_text("the agent's"),
        lambda turn: Path("other").unlink(),
        lambda turn: Path("../link").write_text(""),
        lambda turn: shutil.copy(turn.workdir / "other", "src/a.py"),
        lambda turn: shutil.move(turn.workdir / "other", "src/a.py"),
        lambda turn: shutil.rmtree("src"),
        lambda turn: os.truncate("src/a.py", 0),
        lambda turn: ThreadPoolExecutor().submit(Path("other").unlink).result(),
        forgets_in_a_coroutine,
    ],
)
def test_a_python_agent_that_forgets_its_workdir_is_refused(work, repo, monkeypatch):
    project = repo({"src/a.py": "", "other": ""})
    write(project.path, {"src/a.py": "my unsaved work"})
    project.settle()
    Path("link").symlink_to(project.path / "other")
    monkeypatch.chdir(project.path)
    crew = team(work, workspace=project.workspace(), max_attempts=1)
    assert "turn.workdir" in crew.run(goal(Task(id="t", writes="src"))).tasks["t"].feedback[0]


@pytest.mark.parametrize(
    "remove",
    [
        lambda turn: subprocess.call(["rm", "a"]),
        lambda turn: os.waitstatus_to_exitcode(os.system("rm a")),
        lambda turn: ThreadPoolExecutor().submit(subprocess.call, "rm a", shell=True).result(),
    ],
)
def test_so_is_a_process_that_it_starts_there(remove, repo, monkeypatch):
    project = repo({"a": "mine"})
    monkeypatch.chdir(project.path)
    assert team(remove, workspace=project.workspace()).run(goal()).tasks["t"].output == 1


def test_one_pool_of_threads_serves_each_turn_in_its_own_clone(repo):
    pool, together = ThreadPoolExecutor(1), threading.Barrier(2, timeout=PATIENCE)

    def work(turn):
        pool.submit(subprocess.call, ["touch", turn.handoff.task_id], cwd=turn.workdir).result()
        together.wait()

    crew = team(work, workspace=repo({"start": ""}).workspace(), max_children=2, max_attempts=1)
    assert crew.run(goal(*(Task(id=name, writes=name) for name in "ab"))).status == "done"


def test_a_python_agent_may_read_the_checkout_and_keep_a_log_there(repo, monkeypatch):
    project = repo({"a": "old"})
    monkeypatch.chdir(project.path)

    pool = ThreadPoolExecutor(1)

    def work(turn):
        pool.submit(Path("agent.log").write_text, Path("a").read_text()).result()
        write(turn.workdir, {"a": "new"})

    crew = Team([Role(id="w", agent=work)], workspace=project.workspace())
    assert crew.run(goal(Task(id="t", writes="a"))).status == "done"
    pool.submit(Path("a").write_text, "after the turn, its threads are the user's").result()
    project.settle()
