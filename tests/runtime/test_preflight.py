"""What cannot work is one error, before any spend."""

import os
import sysconfig
import venv
from pathlib import Path

import pytest

from handrail import InputError, Role, Task, Team
from tests.kit import Spy, entries, goal, said, team, write

FILES = {".gitignore": "tools\n", "run.sh": "", "tests/test_a.py": ""}


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("no-such-tool --all", "runs 'no-such-tool', which was not found"),
        ("CI=1 no-such-tool", "runs 'no-such-tool'"),
        ("no-such-tool 2>&1 | tail && true", "runs 'no-such-tool'"),
        ("./tools/check", "runs './tools/check', which was not found"),
        ("./run.sh", "runs './run.sh', which .* is not executable"),
        ("echo 'unclosed", "has a syntax error"),
        ("# pytest\n", "is only a comment"),
    ],
)
def test_a_check_that_cannot_start(check, message, repo):
    """F7. The ignored files are in the user's checkout, and so in no clone."""
    project, work = repo(FILES | {"tools/check": "", "tools/env": ""}), Spy(lambda turn: "work")
    crew = team(work, workspace=project.workspace())
    with pytest.raises(InputError, match=f"the check of task 't' .*{message}"):
        crew.run(goal("fine", Task(id="t", check=check)), run_id="run")
    assert (work.turns, project.git("branch", "--list", "handrail/*")) == ([], "")
    with pytest.raises(InputError, match="unknown run"):
        crew.resume("run")


@pytest.mark.parametrize(
    ("check", "feedback"),
    [
        ("true && no-such-tool", "no-such-tool: command not found"),
        ("sh tools/check", "tools/check"),
        ("python -m no_such_module", "No module named no_such_module"),
    ],
)
def test_anything_else_that_is_missing_fails_the_check(check, feedback, repo):
    crew = team(["true"], workspace=repo(FILES).workspace(), max_attempts=1)
    task = crew.run(goal(Task(id="t", check=check))).tasks["t"]
    assert task.status == "failed" and feedback in task.feedback[0].partition("exited")[2]


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "none is on the PATH"), ({"git": "#!/bin/sh\necho git version 2.4.11"}, "is .* 2.4.11")],
)
def test_a_git_that_is_missing_or_too_old(files, message, repo, monkeypatch):
    crew = team(lambda turn: "work", workspace=repo(FILES).workspace())
    write("bin", files)
    for name in files:
        Path("bin", name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(Path("bin").absolute()))
        with pytest.raises(InputError, match=f"needs git 2.31 or later, and .*{message}"):
            crew.run(goal())


def test_checks_that_can_start_are_let_through_and_none_is_run(repo, tmp_path):
    checks = [
        "./tools/check",
        "CI=1 PATH=tools from-setup",
        "CI='a b' true",
        "name=value",
        "no-such-tool & true",
        "helper () { true; }; helper",
        ". tools/env && from-setup",
        "PATH=tools:$PATH from-setup",
        "cd new && ./script",
        "python -m new.module",
        "no-such-tool || true",
        "bash -c 'source tools/env && from-setup'",
        "bash -c 'set -euo pipefail; [[ -e x ]]'",
        "source tools/env && from-setup && [[ -e x ]]",
        "timeout -s KILL 5 true",
        "command -v no-such-tool && false || true",
        "echo true > made.sh && sh made.sh",
        "pip install tool && tool",
        "helper() { true; }; helper",
        "if test -e x; then no-such-tool; fi",
        "! grep -r TODO . # no-such-tool; nor-this",
        "python -c 'import os; print(1)' && test $(echo 1) = 1",
        "python - <<EOF\nno_such_tool = 1\nEOF",
        "python -m pytest --ignore gone.py -k a.py \\\n tests/test_a.py",
        f"touch {tmp_path}/log/ran",
    ]
    setup = "mkdir tools; cd tools; touch check from-setup; chmod +x *; echo PATH=tools > env"
    tasks = [Task(id=f"t{n}", check=check, after="first") for n, check in enumerate(checks)]
    workspace = repo(FILES).workspace(setup=setup, writable="log")
    crew = team(["false"], workspace=workspace, max_attempts=1)
    assert crew.run(goal(Task(id="first"), *tasks)).spend.steps == 1
    assert not (tmp_path / "log/ran").exists()


@pytest.mark.parametrize(
    ("check", "setup"),
    [("./new/tool", None), ("tool", None), ("tools/tool", "sh run.sh")],
)
def test_a_checks_program_may_come_from_a_tasks_work(check, setup, repo, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:new")
    work = "mkdir new; echo true > new/tool; chmod +x new/tool; echo cp -r new tools > run.sh"
    crew = team(["sh", "-c", work], workspace=repo(FILES).workspace(setup=setup))
    assert crew.run(goal(Task(id="t", writes=["new", "run.sh"], check=check))).status == "done"


@pytest.mark.parametrize("check", ["no-such-program", "/no/such/program"])
def test_no_setup_can_bring_a_program_that_is_looked_for_outside_the_clone(check, repo):
    crew = team(["true"], workspace=repo(FILES).workspace(setup="true"))
    with pytest.raises(InputError, match="which was not found"):
        crew.run(goal(Task(id="t", writes="a", check=check)))


def test_with_setup_a_check_has_its_ignored_file(repo):
    """F7."""
    workspace = repo(FILES).workspace(setup="mkdir tools && echo true > tools/check")
    assert (
        team(["true"], workspace=workspace).run(goal(Task(id="t", check="sh tools/check"))).status
        == "done"
    )


@pytest.mark.parametrize(
    ("wrapper", "message"), [("no-such-jail", "was not found"), ("false", "cannot run a command")]
)
def test_a_wrapper_that_does_not_work(wrapper, message, repo):
    with pytest.raises(InputError, match=f"wrapper .*{message}"):
        team(["true"], workspace=repo(FILES).workspace(wrapper=wrapper)).run(goal())


FINDER = """
import importlib.machinery, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "shop":
            return importlib.machinery.PathFinder.find_spec(name, [{root!r}])
sys.meta_path.append(Finder)
"""


@pytest.fixture(params=["a path file", "a finder", "a copy", "another checkout"])
def installed(request, repo, tmp_path, monkeypatch):
    """A `src/` project, in each of the ways that pip puts one into an environment."""
    project = repo(
        {"src/shop/__init__.py": "price = 1", "check.py": "import shop; exit(shop.price != 2)"}
    )
    venv.create(env := tmp_path / "env", symlinks=True)
    root = str(project.path / "src")
    files = {
        "a path file": {"shop.pth": root},
        "a finder": {"shop.pth": "import finder", "finder.py": FINDER.format(root=root)},
        "a copy": {"shop/__init__.py": "price = 1"},
        "another checkout": {"shop.pth": str(tmp_path / "other/src")},
    }
    project.git("clone", ".", tmp_path / "other")
    write(Path(sysconfig.get_path("purelib", vars={"base": env})), files[request.param])
    monkeypatch.setenv("PATH", f"{env}/bin:{os.environ['PATH']}")
    return project


def reprice(turn):
    write(turn.workdir, {"src/shop/__init__.py": "price = 2"})


def test_a_check_tests_the_clones_code_and_not_what_is_installed(installed):
    """F5."""
    crew = team(reprice, workspace=installed.workspace())
    result = crew.run(goal(Task(id="t", writes="src", check="python check.py")))
    assert (result.status, installed.landed(result)) == ("done", ["t"])
    assert "each clone's src goes on PYTHONPATH" in entries(result, "notice")[0].reason


@pytest.mark.parametrize("is_editable", [True, False])
def test_so_does_one_of_a_project_with_no_src_folder(is_editable, repo, tmp_path):
    project = repo(
        {"shop/__init__.py": "price = 1", "ci/check.py": "import shop; exit(shop.price != 2)"}
    )
    project.git("clone", ".", other := tmp_path / "other")
    venv.create(env := tmp_path / "env", symlinks=True)
    files = {"shop.pth": str(other)} if is_editable else {"shop/__init__.py": "price = 1"}
    write(Path(sysconfig.get_path("purelib", vars={"base": env})), files)
    crew = team(
        lambda turn: write(turn.workdir, {"shop/__init__.py": "price = 2"}),
        workspace=project.workspace(),
    )
    task = Task(id="t", writes="shop", check=f"{env}/bin/python ci/check.py")
    assert crew.run(goal(task)).status == "done"


@pytest.fixture
def in_another_environment(repo, tmp_path):
    """Installed where the PATH does not lead."""
    venv.create(env := tmp_path / "env", symlinks=True)
    project = repo(
        {
            "src/shop/__init__.py": "price = 1",
            "check.py": "import shop; exit(shop.price != 2)",
            "named.sh": f"{env}/bin/python check.py",
            "Makefile": f"test:\n\tPYTHONPATH=. {env}/bin/python check.py\n",
            "hidden.sh": f"cd {tmp_path}; python=$PWD/env/b?n/python; cd -; $python check.py",
        }
    )
    site = sysconfig.get_path("purelib", vars={"base": env})
    write(site, {"shop.pth": str(project.path / "src")})
    return project, env


@pytest.mark.parametrize(
    "check",
    [
        "timeout 60 {env}/bin/python check.py",
        "sh named.sh",
        "sh hidden.sh",
        'test "$(sh hidden.sh > /dev/null && echo ok)" = ok',
    ],
)
def test_a_check_that_hides_its_interpreter_tests_the_clones_code_too(
    check, in_another_environment
):
    """F5."""
    project, env = in_another_environment
    task = Task(id="t", writes="src", check=check.format(env=env))
    assert team(reprice, workspace=project.workspace()).run(goal(task)).status == "done"


def test_a_hidden_interpreter_tests_the_clones_code_with_no_src_folder(repo, tmp_path):
    venv.create(env := tmp_path / "env", symlinks=True)
    hidden = f"python=$(echo {tmp_path}/env/b?n/python); $python tests/check.py"
    files = {"shop.py": "price = 1", "tests/check.py": "import shop; exit(shop.price != 1)"}
    project = repo({**files, "pyproject.toml": "", "hidden.sh": hidden})
    write(sysconfig.get_path("purelib", vars={"base": env}), {"shop.pth": str(project.path)})
    crew = team(["sh", "-c", "echo price = 2 > shop.py"], workspace=project.workspace())
    task = Task(id="t", writes="shop.py", check="sh hidden.sh")
    assert crew.run(goal(task)).tasks["t"].status == "failed"


@pytest.mark.parametrize(
    "check",
    [
        "make test",
        "env -i {env}/bin/python check.py",
        "PYTHONPATH=. sh named.sh",
        "export PYTHONPATH=.; . {env}/bin/activate && python check.py",
        "cd src && PYTHONPATH=src {env}/bin/python ../check.py",
        "bash -c 'unset PYTHONPATH; {env}/bin/python check.py'",
        "PATH={env}/bin:$PATH PYTHONPATH=. nice $RUNNER check.py",
    ],
)
def test_a_hidden_change_of_the_import_path_is_refused(check, in_another_environment):
    """F5."""
    project, env = in_another_environment
    with pytest.raises(InputError, match="would import 'shop' from"):
        team(reprice, workspace=project.workspace()).run(goal(check=check.format(env=env)))


@pytest.mark.parametrize(
    "check",
    [
        "PYTHONPATH=src {env}/bin/python check.py",
        'PYTHONPATH=".:$PYTHONPATH" {env}/bin/python check.py',
        "PYTHONPATH=$(pwd)/src {env}/bin/python check.py",
        "env -i PYTHONPATH=src {env}/bin/python check.py",
        "cd src && PYTHONPATH=. {env}/bin/python ../check.py",
        "cd src && {env}/bin/python -E -c 'import shop; exit(shop.price != 2)'",
        "python -I -c pass && sh named.sh # PYTHONPATH=. {env}/bin/python",
    ],
)
def test_a_change_of_the_import_path_that_keeps_the_clone_is_allowed(check, in_another_environment):
    project, env = in_another_environment
    task = Task(id="t", writes="src", check=check.format(env=env))
    assert team(reprice, workspace=project.workspace()).run(goal(task)).status == "done"


@pytest.mark.parametrize("check", ["PYTHONPATH=. python check.py", "python -I check.py"])
def test_a_check_that_would_still_import_what_is_installed_is_refused(check, installed):
    """F5."""
    with pytest.raises(InputError, match=r"would import 'shop' from .*Put 'src' first"):
        team(reprice, workspace=installed.workspace()).run(goal(Task(id="t", check=check)))


@pytest.mark.parametrize("check", ["cd '{}' && make", "make -C '{}' test"])
def test_a_check_that_goes_to_the_users_checkout_is_refused(check, repo):
    project = repo(FILES)
    with pytest.raises(InputError, match="changes to your checkout"):
        team(["true"], workspace=project.workspace()).run(goal(check=check.format(project.path)))


@pytest.mark.parametrize(
    ("install", "is_refused"),
    [
        ("pip install -e .", True),
        ("python -m venv .venv && pip3 install -qe '.[dev]'", True),
        ("python -m pip -q install --no-deps --editable src", True),
        ("pip install wheel && cd tests && CI=1 pip install -e ..", True),
        (".venv/bin/pip install -e .", False),
        (".venv/bin/python -m pip install -e .", False),
        ("pip install wheel && grep -e x run.sh", False),
        ("python -m venv .venv && . .venv/bin/activate && pip install -e .", False),
        ("uv sync && uv pip install -e .", False),
        ("pipenv run pip install -e .", False),
        ("pip install -e /opt/other", False),
    ],
)
def test_a_setup_that_would_break_the_users_environment_is_not_run(install, is_refused, repo):
    crew = team(["true"], workspace=repo(FILES).workspace(setup=f"false && {install}"))
    with pytest.raises(InputError, match="your own Python" if is_refused else "exited 1"):
        crew.run(goal())


def test_an_agents_module_may_be_an_earlier_tasks_work(repo):
    maker = Role(id="maker", agent=["sh", "-c", "echo 'print(7)' > made.py"])
    crew = Team(
        [maker, Role(id="user", agent=["python", "-m", "made"])], workspace=repo(FILES).workspace()
    )
    tasks = Task(id="a", role="maker", writes="made.py"), Task(id="b", role="user", after="a")
    assert crew.run(goal(*tasks)).tasks["b"].output == "7"


def test_an_agents_missing_module_is_found_before_its_turn():
    with pytest.raises(InputError, match="role 'worker' runs the module 'no_such', which python"):
        team(["python", "-m", "no_such.agent"]).run(goal())


@pytest.mark.parametrize(
    ("writes", "protected", "is_told"),
    [
        ("tests/test_a.py", "tests/**", True),
        ("tests/**", "tests", True),
        (["tests", "run.sh"], "tests", False),
        ("tests/**", "tests/*.py", False),
    ],
)
def test_a_task_that_can_change_nothing_is_remarked_on(writes, protected, is_told, repo):
    crew = team(["true"], workspace=repo(FILES).workspace(protected=protected), max_attempts=1)
    notices = said(crew.run(goal(Task(id="t", writes=writes))), "notice")
    assert notices == ["all that task 't' writes is protected, so it can change nothing"] * is_told
