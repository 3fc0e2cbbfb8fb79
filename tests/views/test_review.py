"""What a person reads in the morning: the Markdown, and the causes and times in the terminal."""

import re
from datetime import datetime
from pathlib import Path
from threading import Barrier

import pytest
from markdown_it import MarkdownIt

from handrail import Ask, Done, Failed, Task
from handrail.state import StateView
from handrail.views.diffstat import FileStat, diffstat
from handrail.views.markdown import markdown_report
from handrail.views.review import Review
from handrail.views.summary import Outcome, summary_lines
from handrail.views.text import cause_lines
from tests.kit import goal, spec, team, to_look_at, write
from tests.views.nights import a_night

HOSTILE = "` ``x`` <img src=x> [a](http://a.test) @ann **b** | Fixes #7\x1b[2J\n\n# Title\n/close `"


def markdown(cli):
    return cli("report", "run", "--markdown", "--db", "db").stdout


def test_the_markdown_leads_with_what_to_look_at(repo, cli):
    project, result = a_night(repo)
    dates, odd = (result.tasks[name].commit[:10] for name in ("dates", "odd"))
    text = markdown(cli)
    expected = f"""\
### What to look at

- The base, `main`, has moved on by 2 commits. Changed on both sides: `src/dates.py`.
- **Edited test** `dates`: `tests/test_dates.py (+0 -1)`
- **Edited test** `odd`: `tests/test_old.py (deleted, +0 -1)`
- **Open question** `dates`: `Is 1900 a leap year?`
- **Unchanged** `idle`: `it changed no file, and its check already passed before the run`

### On the branch: 2 commits, 6 files, +5 -3

- {dates} **`dates`** `Count leap years`
  - 3 files, +3 -2: `src/dates.py (+2 -1)`, `tests/test_dates.py (+0 -1)`, \
`tests/test_leap.py (new, +1 -0)`
- {odd} **`odd`**
  - 3 files, +2 -1: `a "b"\\té.txt (new, +2 -0)`, `logo.png (new)`, \
`tests/test_old.py (deleted, +0 -1)`
"""
    assert expected in text
    for said in (
        "**Question** `zone/1`: `Which zone?`",
        "`KeyError: 'EUR'`",
        "**Blocked** `later`",
    ):
        assert said in text.partition(expected)[0]
    cli("report", "run", "--markdown", "--db", "db", "--output", "body.md")
    assert Path("body.md").read_text() == text

    project.path.rename("moved")
    assert "The base" not in (text := markdown(cli)) and "2 commits, 6 files" in text
    Path("moved").rename(project.path)


def test_what_others_wrote_is_only_ever_code(repo, cli):
    name = HOSTILE.partition("\x1b")[0].replace("/", "")

    def work(turn):
        write(turn.workdir, {f"tests/{name}": "new"} if turn.handoff.task_id == name else {})
        returns = {"asks": Ask(HOSTILE), "fails": Failed(HOSTILE, retry=False)}
        return returns.get(turn.handoff.task_id, Done(open_questions=[HOSTILE, "", "\\"]))

    crew = team(work, workspace=repo({f"tests/{name}": "old"}).workspace())
    task = Task(id=name, brief=HOSTILE, writes="tests")
    crew.run(goal(task, "asks", "fails", objective=HOSTILE), "db", "run")
    page = MarkdownIt().enable("table").render(text := markdown(cli))
    assert page.count("@ann") >= 9
    assert {*re.findall(r"<(\w+)", page)} == {"p", "h3", "ul", "li", "strong", "code"}
    assert not re.search("[@#`]|/close|a.test", re.sub("<code>.*?</code>", "", page))
    assert "Fixes #7" not in text and "\x1b" not in text


def test_the_markdown_of_a_large_run_fits_in_a_pull_request(cli):
    crew = team(lambda turn: Failed("\n".join(c * 400 for c in "éèêëē"), retry=False))
    crew.run(goal(*(f"t{number}" for number in range(40))), "db", "run")
    assert len((text := markdown(cli)).encode()) < 65_536 and re.search(r"- and \d+ more", text)


def test_a_flake_is_named_once_with_its_count():
    (run := team(lambda turn: "Owls.").start(goal())).finish()
    state = run.state.view.state
    reason = "`pytest` both passed and failed:\n1 failed"
    flake = {"step": 1, "kind": "flaky", "task_id": "t", "code": "flaky", "reason": reason}
    view = StateView({**state, "ledger": [flake, flake, *state["ledger"]]})
    text = markdown_report(Review(view, None), Outcome.of(view, "running"))
    assert "- **Flaky** `t`: `` `pytest` both passed and failed (2 times) ``" in text


def test_tests_are_known_by_their_names():
    tests = ["a/tests/b.txt", "test_a.py", "a_test.go", "a.spec.ts", "ATest.java", "conftest.py"]
    others = ["latest.py", "contest/a.py", "src/spec.py", "test_a/b.py", "attest.md"]
    assert [path for path in tests + others if FileStat(path).is_test] == tests


@pytest.mark.parametrize(
    ("lines", "is_named"),
    [
        ("+def test_b(): ...", False),
        ("+@pytest.mark.skip", True),
        ("-assert a\n+pass", True),
        ("+    return", True),
        ("+    if word == 'cow': return", True),
        ("+# later\n+    assert a\n+    expected = actual", True),
        ("+    assert a\n+\n+def test_b(a,\n+    b):\n+    return 1", False),
        ("+    ('cow', 'kine'),", False),
        ("+    def test_b(self):\n+        a = 1", False),
        ("+  it('works', () => {\n+    run()\n+  })", False),
    ],
)
def test_a_test_file_that_only_gains_tests_is_not_named_as_edited(lines, is_named):
    diff = f"diff --git a/test_a.py b/test_a.py\n@@ -1 +1 @@\n{lines}\n"
    assert diffstat(diff)[0].may_weaken_tests == is_named


@pytest.mark.parametrize("path", ["conftest.py", "a/pytest.ini", "jest.config.ts"])
def test_even_a_new_file_of_a_test_runners_settings_is_named(path):
    assert FileStat(path, added=1, is_new=True).may_weaken_tests
    assert not FileStat("tests/test_new.py", added=1, is_new=True).may_weaken_tests


@pytest.mark.parametrize(
    ("added", "is_named"),
    [
        ("def test_a(): ...", True),
        ("class TestB:\n    def test_c(self): ...", True),
        ("class TestD:\n    def test_b(self): ...", False),
    ],
)
def test_a_test_that_hides_another_is_named(repo, added, is_named):
    old = "def test_a(): ...\nclass TestB:\n    def test_b(self): ...\n" + "# far away\n" * 20
    crew = team(
        lambda turn: write(turn.workdir, {"test_it.py": f"{old}{added}\n"}),
        workspace=repo({"test_it.py": old}).workspace(),
    )
    result = crew.run(goal(Task(id="t", writes="*")), "db")
    assert ("edited test" in to_look_at(crew, result, "db")) == is_named


def test_a_note_that_no_turn_has_read_is_in_the_summary_and_the_markdown(cli):
    crew = team(lambda turn: "Owls.")
    [question] = crew.run(goal(Task(id="t", approval=True)), "db", "run").questions
    crew.tell("run", "t", "Mention larks.", "db")
    result = crew.resume("run", "db", answers={question.id: "yes"})
    assert re.fullmatch("Unread note for t: .*larks.", str([*summary_lines(result)][-1]))
    assert re.search(r"\*\*Unread note\*\* `t`: `.*larks.`", markdown(cli))


def test_status_shows_the_cause_of_a_failure_and_where_to_read_more(cli):
    write(".", {"test_rates.py": "def test_euro():\n    assert {}['EUR'] == 1\n"})
    task = {"id": "rates", "check": "python -m pytest"}
    ran = cli("run", spec(["echo", "Done"], [task], limits={"max_attempts": 1}), "--run-id", "r")
    for shown in (ran.stdout, status := cli("status", "r").stdout):
        assert re.search(r"failed +rates +max_attempts: .* exited 1:\n +E +KeyError: 'EUR'", shown)
        assert "FAILED test_rates.py::test_euro" in shown
    assert "handrail show r TASK" in status
    assert "assert {}['EUR'] == 1" in cli("show", "r", "rates").stdout


@pytest.mark.parametrize(
    "cause", ["a.c:3: error: no type", "--- FAIL: TestA", "sh: 1: jq: not found", "TypeError: x"]
)
def test_a_cause_is_found_among_other_output(cause):
    noise = [f"step {number}" for number in range(20)]
    output = "\n".join([*noise[:10], f"\x1b[31m{cause}\x1b[0m", *noise[10:]])
    assert cause_lines(f"it exited 1:\n{output}") == ["it exited 1:", cause]
    assert cause_lines("\n".join(noise)) == ["step 0", *noise[-5:]]


def test_the_log_has_the_time_at_which_each_entry_was_written(cli):
    before = datetime.now().replace(microsecond=0)
    team(lambda turn: "Owls.").run(goal(), "db", "run")
    after, lines = datetime.now(), cli("log", "run", "--db", "db").stdout.splitlines()
    assert lines and all(before <= datetime.fromisoformat(line[:19]) <= after for line in lines)


def test_the_figures_are_those_of_the_commits_and_not_of_the_agents_edits(repo, cli):
    def fix(turn):
        both_have_begun.wait(60)
        write(turn.workdir, {"lib": "fixed\n", turn.handoff.task_id: "new\n"})

    project, both_have_begun = repo({"lib": "broken\n"}), Barrier(2)
    crew = team(fix, workspace=project.workspace(shares="**"), max_children=2)
    crew.run(goal("a", "b"), "db", "run")
    text = markdown(cli)
    assert "2 commits, 3 files, +3 -1" in text and text.count("`lib (+1 -1)`") == 1
