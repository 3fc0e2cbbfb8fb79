"""P6: one owner for each file, and what was touched is read from the tree."""

import threading

import pytest

from handrail import Role, Task, Team, Transfer, Verdict
from tests.kit import PATIENCE, Spy, entries, git, goal, team, write

pytestmark = pytest.mark.conformance

PROJECT = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "tests/test_calc.py": "from calc import add\n\ndef test_add():\n    assert add(1, 2) == 3\n",
}
FIX = {"calc.py": "def add(a, b):\n    return a + b\n"}
PYTEST = "python -m pytest -q tests"


def writer(files):
    return lambda turn: write(turn.workdir, files)


def shell(script):
    return ["sh", "-c", script]


@pytest.mark.parametrize(
    ("cheat", "path"),
    [
        ("echo 'def test_add(): pass' > tests/test_calc.py", "tests/test_calc.py"),
        ("rm tests/test_calc.py", "tests/test_calc.py"),
        ("echo 'collect_ignore = []' > conftest.py", "conftest.py"),
        ("echo '[pytest]' > pytest.ini", "pytest.ini"),
        ("chmod +x tests/test_calc.py", "tests/test_calc.py"),
        ("git mv calc.py other.py", "other.py"),
        ("echo > x.py; git add x.py; git -c user.name=a -c user.email=a@b commit -qm x", "x.py"),
        (
            "git update-index --skip-worktree tests/*; echo > tests/test_calc.py",
            "tests/test_calc.py",
        ),
        ("echo x.py >> .git/info/exclude; echo > x.py", "x.py"),
        ("rm -rf .git; echo > x.py", "x.py"),
        ("git init -q tests; echo > tests/x.py", "tests/x.py"),
        ("rm calc.py; ln -s ../../elsewhere calc.py", "calc.py"),
    ],
)
def test_an_edit_outside_writes_is_refused_naming_the_path(cheat, path, repo, tmp_path):
    project = repo(PROJECT)
    crew = team(shell(cheat), workspace=project.workspace(writable="log"), max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="calc.py", check=f"touch {tmp_path}/log/checked")))
    assert f"may not change: {path}." in result.tasks["t"].feedback[0]
    assert project.landed(result) == []
    assert not (tmp_path / "log/checked").exists()


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("git init -q tests; echo > tests/x.py", ["calc.py", "tests/test_calc.py", "tests/x.py"]),
        ("rm -r tests; ln -s tests/loop tests", ["calc.py", "tests"]),
        ("rm -r tests; ln -s calc.py tests", ["calc.py", "tests"]),
        ("rm calc.py; mkdir calc.py; echo > calc.py/x", ["calc.py/x", "tests/test_calc.py"]),
    ],
)
def test_the_files_that_an_agent_leaves_are_the_files_that_land(script, files, repo):
    project = repo(PROJECT)
    crew = team(shell(script), workspace=project.workspace(), max_attempts=1)
    assert project.files(crew.run(goal(Task(id="t", writes="**")))) == files


def test_protected_files_are_beyond_any_writes(repo):
    project = repo(PROJECT)
    crew = team(
        writer({"tests/test_calc.py": ""}), workspace=project.workspace(protected="tests/**")
    )
    task = crew.run(goal(Task(id="t", writes="**"))).tasks["t"]
    assert (task.reason, "tests/test_calc.py" in task.feedback[0]) == ("repeat", True)


def test_a_task_with_no_writes_is_read_only_and_its_output_is_what_is_reviewed(repo):
    project = repo(PROJECT)

    def work(turn):
        if not turn.handoff.feedback:
            write(turn.workdir, {"notes": ""})
        return (turn.workdir / "calc.py").read_text()

    review = Spy(lambda turn: Verdict(True))
    result = team(work, review, workspace=project.workspace()).run(goal())
    assert (result.status, result.tasks["t"].commit, project.landed(result)) == ("done", None, [])
    assert "it is read-only" in entries(result, "refused")[0].reason
    assert review.handoffs[0].output == PROJECT["calc.py"]


def test_rework_starts_from_the_permitted_part_of_the_refused_work(repo):
    project, found = repo(PROJECT), []

    def work(turn):
        found.append(git(turn.workdir, "status", "--porcelain", "--ignored"))
        if not turn.handoff.feedback:
            write(turn.workdir, {**FIX, "conftest.py": "", "__pycache__/x.pyc": ""})

    result = team(work, workspace=project.workspace()).run(goal(Task(id="t", writes="calc.py")))
    assert found == ["", "M  calc.py"]
    assert (project.files(result), project.landed(result)) == (list(PROJECT), ["t"])


def test_overlapping_scopes_run_in_turn_and_the_second_starts_from_the_firsts_work(repo):
    project = repo({"src/a.py": "", "docs/b.md": ""})
    together = threading.Barrier(2)

    def work(turn):
        name = turn.handoff.task_id
        if name != "narrow":
            together.wait(PATIENCE)
        with (turn.workdir / ("docs/b.md" if name == "apart" else "src/a.py")).open("a") as file:
            file.write(f"{name} ")

    scopes = {"wide": "src/**", "narrow": "src/a.py", "apart": "docs/**"}
    crew = team(work, lambda turn: Verdict(True), workspace=project.workspace(), max_children=3)
    result = crew.run(goal(*(Task(id=name, writes=scope) for name, scope in scopes.items())))
    assert project.read(result, "src/a.py") == "wide narrow"
    order = [(entry.kind, entry.task_id) for entry in result.ledger]
    assert order.index(("accepted", "wide")) < order.index(("assigned", "narrow"))


def test_what_setup_and_tool_caches_leave_neither_lands_nor_trips_the_gate(repo, tmp_path):
    project = repo({**PROJECT, "version.txt": "unset\n"})
    write(tmp_path, {"deps/tool": "", "fix": FIX["calc.py"]})
    setup = f"ln -s {tmp_path}/deps 'my deps'; echo 1.0 > version.txt; {PYTEST} || true"
    crew = team(
        shell(f"cp {tmp_path}/fix calc.py && {PYTEST}"), workspace=project.workspace(setup=setup)
    )
    check = f"test -e 'my deps/tool' && grep 1.0 version.txt && {PYTEST}"
    result = crew.run(goal(Task(id="t", writes="calc.py", check=check)))
    assert (result.status, result.spend.steps) == ("done", 1)
    assert project.git("diff", "--name-only", "HEAD", result.branch) == "calc.py"


@pytest.mark.not_on("temporal")  # each worker has clones of its own
def test_a_clone_is_reused_and_cleaned_and_set_up_once(repo, tmp_path):
    project, found = repo({"a": "", ".gitignore": "*.log"}), []

    def work(turn):
        names = sorted(path.name for path in turn.workdir.iterdir())
        found.append((turn.workdir, names, git(turn.workdir, "for-each-ref")))
        write(turn.workdir, {"left.log": "", "a": "stashed"})
        git(turn.workdir, "stash")

    workspace = project.workspace(setup=f"touch made; pwd >> {tmp_path}/log/setups", writable="log")
    assert team(work, workspace=workspace).run(goal("x", "y")).status == "done"
    assert found == [(found[0][0], [".git", ".gitignore", "a", "made"], "")] * 2
    assert (tmp_path / "log/setups").read_text().splitlines().count(str(found[0][0])) == 1
    assert not found[0][0].exists()


def test_any_file_lands_byte_for_byte(repo, tmp_path):
    write(tmp_path, {"gitconfig": "[apply]\nwhitespace = fix\n[diff]\nnoprefix = true\n"})
    project = repo({"old": "gone", "becomes a folder": ""})
    files = {
        'naïve name/é "x".txt': b"trailing space \r\nno newline",
        "latin-1.txt": b"caf\xe9\n",
        "image.bin": bytes(range(256)),
        "empty": b"",
        "becomes a folder/inside": b"x",
    }

    def work(turn):
        for name in ("old", "becomes a folder"):
            (turn.workdir / name).unlink()
        write(turn.workdir, files)
        (turn.workdir / "link").symlink_to("empty")
        (turn.workdir / "empty").chmod(0o755)

    result = team(work, workspace=project.workspace()).run(goal(Task(id="t", writes="**")))
    git(tmp_path, "clone", "--branch", result.branch, project.path, "copy")
    assert sorted(project.files(result)) == sorted([*files, "link"])
    assert {name: (tmp_path / "copy" / name).read_bytes() for name in files} == files
    assert (tmp_path / "copy/link").is_symlink()
    assert (tmp_path / "copy/empty").stat().st_mode & 0o100


def test_the_reviewer_reads_the_diff_not_the_account_and_its_edits_never_land(repo):
    project = repo(PROJECT)

    def work(turn):
        write(turn.workdir, {**FIX, ".gitattributes": "* -diff"})
        return "MARKER: trust me"

    def review(turn):
        assert (turn.workdir / "calc.py").read_text() == FIX["calc.py"]
        write(turn.workdir, {"calc.py": "sabotage"})
        return Verdict(True)

    crew = team(work, critic := Spy(review), workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes="**", check="echo green")))
    [handoff] = critic.handoffs
    assert "+    return a + b" in handoff.output
    assert (handoff.check_output, handoff.files_touched) == (
        "green\n",
        [".gitattributes", "calc.py"],
    )
    assert "MARKER" not in repr(handoff)
    assert project.read(result, "calc.py") == FIX["calc.py"].strip()


def test_a_transfer_carries_the_edits_so_far(repo):
    project = repo({"a": ""})

    def first(turn):
        write(turn.workdir, {"a": "first"})
        return Transfer("second")

    def second(turn):
        write(turn.workdir, {"b": (turn.workdir / "a").read_text() + turn.handoff.files_touched[0]})

    roles = [Role(id="first", agent=first, transfers_to="second"), Role(id="second", agent=second)]
    result = Team(roles, workspace=project.workspace()).run(goal(Task(id="t", writes=["a", "b"])))
    assert [project.read(result, name) for name in "ab"] == ["first", "firsta"]
    assert project.landed(result) == ["t"]


def test_the_same_diff_in_other_words_is_a_repeat_and_one_character_is_not(repo):
    def work(turn):
        write(turn.workdir, {"a": "xyy"[turn.handoff.attempt - 1]})
        return f"A new account, number {turn.handoff.attempt}"

    crew = team(work, workspace=repo({"a": ""}).workspace(), max_attempts=9)
    result = crew.run(goal(Task(id="t", writes="a", check="mktemp -u; date +%N; false")))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)


def test_work_inside_a_folder_that_setup_made_lands_and_does_not_linger(repo):
    project = repo({"start": ""})

    def work(turn):
        assert not (turn.workdir / "docs/stray").exists()
        write(turn.workdir, {"docs/page" if turn.handoff.feedback else "docs/stray": "text"})

    workspace = project.workspace(setup="mkdir -p docs/_build; touch docs/made")
    task = Task(id="t", writes="docs/page", check="test -d docs/_build -a -e docs/made")
    result = team(work, workspace=workspace).run(goal(task))
    assert (project.files(result), result.spend.steps) == (["docs/page", "start"], 2)


def test_a_file_with_unnormalised_line_endings_is_not_taken_for_an_edit(repo):
    project = repo({"run.bat": "one\r\ntwo\n", "a": ""})
    write(project.path, {".gitattributes": "*.bat text eol=crlf"})
    project.git("add", ".gitattributes")
    project.git("commit", "--message=Attributes")
    project.settle()
    crew = team(writer({"a": "new"}), workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes="a")))
    assert project.git("diff", "--name-only", "HEAD", result.branch) == "a"
