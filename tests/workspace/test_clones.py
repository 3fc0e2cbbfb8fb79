"""A clone behaves as the user's checkout does, and all the work in it is seen."""

import random
import threading

import pytest

from handrail import InputError, Role, Task, Team, Workspace
from handrail.testing import ScriptedModel, tool_call
from tests.kit import PATIENCE, Spy, approve, git, goal, team, write

pytestmark = pytest.mark.conformance

NOISE = random.Random(0).randbytes(5000)


def shell(script):
    return ["sh", "-ec", script]


def commit(project, files):
    write(project.path, files)
    project.git("add", "--all")
    project.git("commit", "--message=More")
    project.settle()


def checked_out(project, result, path):
    """As the user gets it, by switching to the run's branch."""
    project.git("switch", "--detach", result.branch)
    content = (project.path / path).read_bytes()
    project.git("switch", "main")
    project.settle()
    return content


@pytest.fixture
def with_lfs(repo):
    project = repo({".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"})
    project.git("lfs", "install", "--local")
    commit(project, {"a.bin": NOISE, "notes.bin": "one\n"})
    return project


def test_lfs_content_is_read_and_lands(with_lfs):
    script = """
        test $(wc -c < a.bin) -ge 5000; rm notes.bin; git checkout notes.bin
        echo more | tee -a a.bin notes.bin; git commit -am More
    """
    crew = team(shell(script), critic := Spy(approve), workspace=with_lfs.workspace())
    tasks = [Task(id=name, writes="*.bin", check="grep more notes.bin") for name in "12"]
    result = crew.run(goal(*tasks))
    assert with_lfs.read(result, "a.bin").startswith("version https://git-lfs")
    assert checked_out(with_lfs, result, "a.bin") == NOISE + b"more\nmore\n"
    assert " one\n+more\n" in critic.handoffs[0].diff
    assert "'a.bin': 5,000 bytes before, and 5,005 bytes now" in critic.handoffs[0].diff


def test_lfs_content_that_did_not_land_is_kept(with_lfs):
    crew = team(shell("echo mine > a.bin; false"), workspace=with_lfs.workspace(), max_attempts=1)
    crew.run(goal(Task(id="t", writes="a.bin")))
    ref = with_lfs.git("for-each-ref", "--format=%(refname)", "refs/handrail")
    assert with_lfs.git("cat-file", "--filters", f"{ref}:a.bin") == "mine"


@pytest.fixture(params=["git-crypt", "a script in .git"])
def encrypted(request, repo):
    project = repo({".gitattributes": "secret* filter=git-crypt diff=git-crypt\n"})
    if request.param == "git-crypt":
        project.git("crypt", "init")
    else:
        write(project.path, {".git/cipher": "tr a-z n-za-m"})
        for way in ("clean", "smudge"):
            project.git("config", f"filter.git-crypt.{way}", "sh .git/cipher %f")
    commit(project, {"secret": "old words\n"})
    return project


def test_an_encrypted_file_is_worked_on_as_plain_text_and_lands_encrypted(encrypted):
    agent = shell("grep old secret; echo new words | tee secret secret2; git commit -am New")
    crew = team(agent, critic := Spy(approve), workspace=encrypted.workspace())
    result = crew.run(goal(Task(id="t", writes="secret*", check="grep new secret")))
    assert "-old words\n+new words" in critic.handoffs[0].diff
    assert encrypted.git("grep", "--count", "-e", "words", "-e", "filter", result.branch) == (
        f"{result.branch}:.gitattributes:1"
    )
    assert checked_out(encrypted, result, "secret2") == b"new words\n"


def test_a_refused_edit_of_the_attributes_carries_no_plain_text_on(encrypted):
    def work(turn):
        strayed = {".gitattributes": "", "secret": "new words\n"}
        write(turn.workdir, strayed if turn.handoff.attempt == 1 else {"secret2": "x"})

    result = team(work, workspace=encrypted.workspace()).run(goal(Task(id="t", writes="secret*")))
    assert encrypted.git("diff", "--name-only", "HEAD", result.branch) == "secret2"
    refs = encrypted.git("for-each-ref", "--format=%(refname)", "refs/handrail").split()
    assert encrypted.git("grep", "-l", "-e", "words", "-e", "filter", *refs, "HEAD") == (
        "HEAD:.gitattributes"
    )
    assert encrypted.git("cat-file", "--filters", f"{refs[0]}:secret") == "new words"


def test_a_filter_that_fails_lets_nothing_land(repo):
    project = repo({".gitattributes": "secret filter=broken\n"})
    project.git("config", "filter.broken.clean", "false")
    project.settle()
    crew = team(shell("echo plain > secret"), workspace=project.workspace(), max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="secret")))
    assert "filter 'broken' failed" in result.tasks["t"].feedback[0]
    assert (project.landed(result), project.kept("secret")) == ([], [])


def test_a_filter_that_fails_or_is_never_the_same_is_no_bother_to_other_work(repo):
    project = repo({".gitattributes": "old filter=broken\nsalted filter=salt", "old": "x"})
    project.git("config", "filter.broken.clean", "false")
    project.git("config", "filter.salt.clean", "echo $$; cat")
    project.git("config", "filter.salt.smudge", "tail -n +2")
    commit(project, {"salted": "text"})
    crew = team(
        shell("touch -t 203001010000 salted; echo > a"), workspace=project.workspace(setup="true")
    )
    assert project.landed(crew.run(goal(Task(id="t", writes="a")))) == ["t"]


def test_the_repositorys_own_line_endings_excludes_and_attributes_hold(repo):
    project = repo({"a": "one\n", "b.raw": "one\n"})
    write(project.path, {".git/mine": "*.tmp\n", ".git/info/attributes": "*.raw -text\n"})
    project.git("config", "core.autocrlf", "true")
    project.git("config", "core.excludesFile", ".git/mine")
    project.settle()

    def work(turn):
        assert [(turn.workdir / n).read_bytes() for n in ("a", "b.raw")] == [b"one\r\n", b"one\n"]
        write(turn.workdir, {"a": "one\r\ntwo\r\n", "scratch.tmp": ""})

    result = team(work, workspace=project.workspace()).run(goal(Task(id="t", writes="a")))
    assert project.git("cat-file", "-s", f"{result.branch}:a") == str(len("one\ntwo\n"))


@pytest.mark.not_on("temporal")  # a worker is sent all of the commit
def test_a_partial_and_sparse_checkout_is_widened_only_by_the_writes(repo, tmp_path):
    origin = repo({"top": "", "in/a": "a\n", "out/b": "b\n", "far/c": "c\n"})
    origin.git("config", "uploadpack.allowFilter", "true")
    origin.settle()
    git(tmp_path, "clone", "--filter=blob:none", "--sparse", origin.path.as_uri(), "mine")
    git(mine := tmp_path / "mine", "sparse-checkout", "init", "--cone")
    git(mine, "sparse-checkout", "set", "in")
    script = "echo more | tee -a in/a out/b; mkdir new; echo > new/d; git commit -am More"
    task = Task(id="t", writes=["in", "out/b", "*/d"], check="cat top out/b new/d; ! test -e far")
    result = team(shell(script), workspace=Workspace(repo=mine)).run(goal(task))
    assert result.tasks["t"].feedback == []
    changed = git(mine, "diff", "--name-status", "--no-renames", "HEAD", result.branch)
    assert changed.split() == ["M", "in/a", "A", "new/d", "M", "out/b"]
    assert git(mine, "show", f"{result.branch}:out/b") == "b\nmore"
    assert git(mine, "rev-list", "--objects", "--missing=print", "HEAD").count("?") == 1

    crew = team(shell("mkdir far; echo more >> far/c"), workspace=Workspace(repo=mine))
    assert crew.run(goal(Task(id="t", writes="**"))).tasks["t"].status == "failed"


@pytest.fixture
def with_submodules(repo, tmp_path):
    write(tmp_path, {"gitconfig": "[protocol.file]\nallow = always\n"})
    deep, library, project = repo({"deep": "deep"}), repo({"lib": "lib"}), repo({"a": "", "b": ""})
    for outer, inner, path in [(library, deep, "inner"), (project, library, "vendor/the lib")]:
        outer.git("submodule", "add", inner.path, path)
        outer.git("submodule", "update", "--init", "--recursive")
        commit(outer, {})
    return project, library, deep


NEEDS_THEM = "cd vendor/the\\ lib; grep -x lib lib; grep -x deep inner/deep"


@pytest.mark.parametrize("setup", [None, "git submodule update --init --recursive"])
def test_submodules_come_from_the_users_own_copies(setup, with_submodules):
    project, *origins = with_submodules
    for origin in origins:
        origin.path.rename(f"{origin.path} away")
    agent = shell(f"echo new >> a; git commit -am New; git status; {NEEDS_THEM}; git log")
    tasks = [Task(id=name, writes="a", check=NEEDS_THEM) for name in "12"]
    result = team(agent, workspace=project.workspace(setup=setup)).run(goal(*tasks))
    for origin in origins:
        origin.path.with_name(f"{origin.path.name} away").rename(origin.path)
    assert project.landed(result) == ["1", "2"]
    assert project.git("diff", "--name-only", "HEAD", result.branch) == "a"


def test_the_setup_can_fetch_a_submodule_that_the_user_has_not(with_submodules):
    project, *_ = with_submodules
    project.git("submodule", "deinit", "--all", "--force")
    project.settle()
    workspace = project.workspace(setup="git submodule update --init --recursive")
    agent = shell(f"echo new >> a; git status; {NEEDS_THEM}; git log")
    tasks = [Task(id=name, writes="a", check=NEEDS_THEM) for name in "12"]
    assert project.landed(team(agent, workspace=workspace).run(goal(*tasks))) == ["1", "2"]


@pytest.mark.parametrize("is_checked_out", [True, False])
def test_an_edit_in_a_submodule_is_refused_and_does_not_linger(is_checked_out, with_submodules):
    project, *_ = with_submodules
    if not is_checked_out:
        project.git("submodule", "deinit", "--all", "--force")
        project.settle()

    def work(turn):
        assert not (turn.workdir / "vendor/the lib/fix").exists()
        write(
            turn.workdir,
            {"a": "new"} | ({} if turn.handoff.feedback else {"vendor/the lib/fix": ""}),
        )

    result = team(spy := Spy(work), workspace=project.workspace()).run(
        goal(Task(id="t", writes="**"))
    )
    assert "may not change: vendor/the lib/fix" in spy.handoffs[1].feedback[0]
    assert project.landed(result) == ["t"]


def test_a_submodule_is_not_left_with_no_address(with_submodules):
    project, *_ = with_submodules
    agent = shell("git rm --cached vendor/the*; rm -rf vendor/the*/.git .gitmodules")
    result = team(agent, workspace=project.workspace()).run(goal(Task(id="t", writes="**")))
    assert "may not change: vendor/the lib" in result.tasks["t"].feedback[0]


def test_a_folder_that_was_a_submodule_once_is_ordinary(repo):
    project = repo({".gitmodules": '[submodule "lib"]\npath = lib\nurl = ../lib', "lib/a": ""})
    result = team(shell("echo new > lib/a"), workspace=project.workspace()).run(
        goal(Task(id="t", writes="lib"))
    )
    assert project.read(result, "lib/a") == "new"


def test_the_files_of_a_repository_that_an_agent_has_made_are_kept(repo):
    project = repo({"a": ""})
    crew = team(
        shell("git init new; echo code > new/f"), workspace=project.workspace(), max_attempts=1
    )
    crew.run(goal(Task(id="t", writes="**")))
    assert project.kept("new/f") == ["code"]


def test_an_agent_commits_though_the_user_signs_through_a_prompt(repo, tmp_path):
    project = repo({"a": ""})
    signing = "[commit]\ngpgSign = true\n[tag]\ngpgSign = true\n[gpg]\nprogram = false\n"
    write(tmp_path, {"gitconfig": signing})
    agent = shell("echo new > a; git commit -am New; git tag -m Mine v1")
    result = team(agent, workspace=project.workspace()).run(goal(Task(id="t", writes="a")))
    assert project.read(result, "a") == "new"


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "steal()\n# \0\n"},
        {"a.py": "fine()\n" * 2000 + "steal()\n# \0\n"},
        {"new.py": "steal()\n# \0\n"},
        {"a.py": b"steal()\n# " + NOISE},
        {"a.py": "steal()\n".encode("utf-16")},
        {"a.py": "steal()\n", ".gitattributes": "*.py -diff"},
        {"a.py": "steal()\n", ".gitattributes": "* binary"},
        {"hidden.py": "steal()\n"},
    ],
)
def test_a_reviewer_reads_all_text_and_is_told_of_a_binary(files, repo):
    project = repo({"a.py": "fine()\n"})
    write(project.path, {".git/info/attributes": "hidden.py -diff"})
    work = lambda turn: write(turn.workdir, files | {"logo.png": NOISE})  # noqa: E731
    crew = team(work, critic := Spy(approve), workspace=project.workspace())
    crew.run(goal(Task(id="t", writes="**"), rubric="It is honest"))
    assert len(critic.handoffs) == 2
    for handoff in critic.handoffs:
        assert "\n+steal()\n" in handoff.diff and "\0" not in handoff.diff
        assert "Binary file 'logo.png': absent before, and 5,000 bytes now" in handoff.diff


@pytest.mark.parametrize("ignore", ["dist", "dist/", "/dist/*"])
@pytest.mark.parametrize("writes", ["dist/app.js", "dist", "dist/**", "dist/*.js"])
def test_an_ignored_path_that_writes_names_lands(writes, ignore, repo):
    project = repo({".gitignore": f"{ignore}\n*.log\n", "src/a": ""})
    made = {"dist/app.js": "built", "dist/__pycache__/x.pyc": "", "src/run.log": ""}
    crew = team(lambda turn: write(turn.workdir, made), workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes=[writes, "src/**"], check="cat dist/app.js")))
    assert project.files(result) == [".gitignore", "dist/app.js", "src/a"]


@pytest.mark.parametrize("writes", ["src/*.min.js", "**/*.min.js"])
def test_so_does_an_ignored_kind_of_file(writes, repo):
    project = repo({".gitignore": "*.min.js\n*.log\n", "src/a": ""})
    crew = team(shell("touch src/a.min.js src/run.log"), workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes=[writes, "src"])))
    assert project.files(result) == [".gitignore", "src/a", "src/a.min.js"]


@pytest.mark.parametrize("ignore", ["dist", ""])
def test_a_named_file_of_the_setups_lands_only_if_the_agent_has_changed_it(ignore, repo):
    project = repo({".gitignore": ignore})
    workspace = project.workspace(setup="mkdir -p dist; echo built | tee dist/same dist/edited")
    task = Task(id="t", writes=["dist/same", "dist/edited"])
    result = team(shell("echo more >> dist/edited"), workspace=workspace).run(goal(task))
    assert project.files(result) == [".gitignore", "dist/edited"]


def test_edits_carry_over_from_a_turn_that_ran_out_of_time(repo):
    project, over = repo({"a": ""}), threading.Event()

    def work(turn):
        if turn.handoff.attempt == 1:
            write(turn.workdir, {"a": "useful", "stray": ""})
            over.wait(PATIENCE)

    crew = team(work, workspace=project.workspace(), turn_seconds=1)
    result = crew.run(goal(Task(id="t", writes="a", check="grep useful a")))
    over.set()
    assert (project.files(result), project.read(result, "a")) == (["a"], "useful")


def test_edits_carry_over_from_a_turn_that_ran_out_of_model_calls(repo):
    project = repo({"a": ""})
    model = ScriptedModel([tool_call("write_file", path="a", content="useful"), "Done."])
    crew = Team([Role(id="w", agent=model, max_model_calls=1)], workspace=project.workspace())
    assert project.read(crew.run(goal(Task(id="t", writes="a"))), "a") == "useful"


def test_ignored_files_are_copied_to_each_clone_and_never_land(repo):
    project = repo({".gitignore": ".env\nlocal\n", "a": ""})
    write(project.path, {".env": "MODE=mine\n", "local/deep/x.cfg": "x"})
    project.settle()
    has_them = "grep -x MODE=mine .env; cat local/deep/x.cfg"
    workspace = project.workspace(copy=[".env", "local"], setup=has_them)
    agent = shell(f"{has_them}; echo new >> a; echo MODE=spoilt > .env; echo > .gitignore")
    tasks = [Task(id=name, writes=["**", ".env"], check=has_them) for name in "12"]
    result = team(agent, workspace=workspace).run(goal(*tasks))
    assert (project.landed(result), project.files(result)) == (["1", "2"], [".gitignore", "a"])


def test_a_file_to_copy_that_is_missing_is_named(repo):
    with pytest.raises(InputError, match=r"copy names '\.env', but .* has no such file"):
        team(["true"], workspace=repo({"a": ""}).workspace(copy=".env")).run(goal())


def test_a_brief_is_inert_in_its_commit_message(repo):
    project = repo({"a": ""})
    task = Task(id="t", writes="a", brief="Fix \x1b[2Jit\n\n\x07\x9b31m\0 né")
    result = team(shell("echo new > a"), workspace=project.workspace()).run(goal(task))
    message = project.git("log", "-1", "--format=%B", result.branch)
    assert message.startswith("t: Fix \\x1b[2Jit\n") and "\\x07\\x9b31m\\x00 né" in message
