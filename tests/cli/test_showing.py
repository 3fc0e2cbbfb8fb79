"""`handrail show`, and how every view shows spend that has no role or was not measured."""

import io
import json
import sys
from pathlib import Path

from rich.console import Console

from handrail import Orchestration, Role, Task, Team, Verdict
from handrail.cli import reading
from handrail.testing import ScriptedModel
from handrail.views import report
from handrail.views.progress import _ProgressView
from tests.kit import Spy, approve, goal, numbered, team, write

HOSTILE = "\x1b[2J[bold]\u202e"
ASKS = """
import json, os, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Is it sound?"}]})
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(url, body.encode(), key)).read()
"""


def in_order(text, *parts):
    for part in parts:
        assert part in text
        text = text.partition(part)[2]


def test_it_shows_each_attempt_with_its_calls_diff_and_check(cli, repo):
    def work(turn):
        write(turn.workdir, {"a": f"draft {turn.handoff.attempt}{HOSTILE}\n"})
        model = ScriptedModel([f"Hoot{HOSTILE}"], model_name=HOSTILE)
        return model.invoke(f"Which bird?{HOSTILE}").text

    task = Task(id="a", brief=f"Mend it{HOSTILE}", writes="a", check="cat a; grep -q 'draft 2' a")
    crew = team(work, lambda turn: Verdict(True, [HOSTILE]), workspace=repo({"a": ""}).workspace())
    commit = crew.run(goal(task), "db", "r").tasks["a"].commit
    short, whole = (cli("show", "r", "a", "--db", "db", *flag).stdout for flag in ([], ["--calls"]))
    in_order(
        short,
        *("Task a: accepted", "Attempt 1: work by worker", "brief: Mend it", "1 model call"),
        *("Hoot\\x1b[2J[bold]\\u202e", "Returned done", "+draft 1", "Check failed", "Sent back"),
        *("Attempt 2: work", "feedback:", "+draft 2", "Check passed", "review by critic"),
        *("approved: true", f"Landed as {commit[:10]}", "add --calls"),
    )
    in_order(whole, "user: Which bird?", "assistant: Hoot", "Attempt 2", "user: Which bird?")
    assert "Which bird?" not in short and (short + whole).replace("\n", "").isprintable()


def test_it_shows_what_a_command_printed_without_a_key_even_if_it_ran_out_of_time(cli, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", key := "t0ken-of-the-tests-0123456789")
    script = (
        "test -e tried && echo Hoot && exit; touch tried; echo Using $DEPLOY_TOKEN >&2; sleep 60"
    )
    team(["sh", "-c", script], turn_seconds=1).run(goal(), "db", "r")
    shown = cli("show", "r", "t", "--db", "db").stdout
    in_order(shown, "Printed", "Using [DEPLOY_TOKEN]", "Attempt 2", "output: Hoot")
    assert shown.count("Hoot") == 1 and key not in shown


def test_its_json_has_what_each_agent_was_given(cli):
    model = ScriptedModel(lambda call: "Hoot")
    agent = Spy(lambda turn: model.invoke("Go").text)
    roles = [
        Role(id="lead", agent=(lead := Spy(lambda turn: "All")), lane="orchestrator"),
        Role(id="worker", agent=agent, hints="drafted"),
        Role(id="critic", agent=(critic := Spy(approve)), lane="reviewer"),
    ]
    Team(roles, orchestration=Orchestration()).run(goal(), "db", "r")

    def jobs(*arguments):
        return json.loads(cli("show", "r", *arguments, "--db", "db", "--json").stdout)["jobs"]

    given = [each.handoffs[0].model_dump(mode="json") for each in (agent, critic, lead)]
    assert [job["handoff"] for job in jobs("t") + jobs("(goal)")] == given
    [brief], [whole] = jobs("t")[0]["calls"], jobs("t", "--calls")[0]["calls"]
    assert (brief["model"], "request" in brief) == ("scripted", False)
    assert whole["request"]["messages"] == [{"role": "user", "content": "Go"}]


def test_it_shows_a_turn_that_is_under_way_and_names_a_task_that_was_mistyped(cli):
    def work(turn):
        ScriptedModel(["So far"]).invoke("Go")
        turn.meter.unmeasured("it called another model")
        shown.extend(
            cli(*each, "--db", "db").stdout for each in (["show", "r", "intro"], ["status", "r"])
        )

    shown = []
    team(work).run(goal("intro"), "db", "r")
    in_order(shown[0], "Spend: at least 3 tokens", "not finished", "Do intro", "So far")
    in_order(shown[1], "dollars unmeasured, tokens at least 3", "Calls of worker could not")
    ran = cli("show", "r", "intor", "--db", "db")
    assert (ran.returncode, "did you mean 'intro'?" in ran.stderr) == (2, True)


def test_what_was_not_measured_never_looks_like_nothing(cli):
    run = team(["true", "{prompt}"]).start(goal(), "db", "r")
    progress = _ProgressView(console := Console(file=io.StringIO(), force_interactive=True))
    result = run.finish(progress.watch)
    console.print(progress)
    in_order(
        console.file.getvalue(), "(unmeasured): no model call", "unmeasured, unmeasured tokens"
    )
    assert "unmeasured calls of worker" in str(result)
    page = Path(cli("report", "r", "--db", "db").stdout.strip()).read_text()
    drawn = [each._repr_html_() for each in (run, run.state, run.steps[0], result)]
    printed = [cli(*each, "--db", "db").stdout for each in (["status", "r"], ["show", "r", "t"])]
    for text in (page.partition('id="ledger"')[0], *drawn, *printed, repr(run.state)):
        assert "unmeasured" in text and "$0.00" not in text


def test_the_calls_of_checks_and_guards_are_shown(cli, repo, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    write(".", {"asks.py": ASKS})
    asks = f"{sys.executable} {Path('asks.py').absolute()}"
    workspace = repo({"a": ""}).workspace(guard=f"{asks} # as the guard")
    crew = team(lambda turn: write(turn.workdir, {"a": "new"}), workspace=workspace)
    run = crew.start(goal(Task(id="a", writes="a", check=asks)), "db", "r")
    step, spend = run.step(), run.finish().spend
    assert spend.tokens == provider.billed
    assert {call.kind for call in step.calls} == {"check"} and "Is it sound?" in step._repr_html_()
    in_order(
        cli("show", "r", "a", "--db", "db").stdout, "(for a check)", "Landing", "(for a check)"
    )
    assert f"tokens {spend.tokens:,}" in cli("status", "r", "--db", "db").stdout
    page = Path(cli("report", "r", "--db", "db").stdout.strip()).read_text()
    in_order(page, 'id="roles"', "(checks)", str(spend.by_role["(checks)"]))


def test_the_report_keeps_its_conversations_within_their_total(monkeypatch):
    monkeypatch.setattr(report, "_ALL_CONVERSATIONS", 30_000)
    team(ScriptedModel(lambda call: "Hoot " * 700)).run(numbered(12), "db", "r")
    reading.report("r", Path("db"), Path("page.html"))
    page = Path("page.html").read_text()
    assert (page.count("1 model call"), page.count("<b>call 1</b>")) == (12, 3)
    in_order(page, "no room for more conversations", "handrail show r --db db --calls t11")
