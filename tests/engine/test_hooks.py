import logging
import sys
from pathlib import Path

import pytest

from handrail import Ask, Failed, InputError, Limits, Role, Team, Workflow
from handrail.engine import apprise_client
from handrail.testing import Recorded
from handrail.threads import spawn
from tests.inbox import TOKEN, serving_notices
from tests.kit import PATIENCE, driving, goal, is_running, pids, spec, until, write
from tests.views.graphs import FIRST, chain, count


@pytest.fixture
def inbox(monkeypatch):
    with serving_notices(monkeypatch) as server:
        yield server


def team(work=lambda turn: "Owls.", **hooks):
    return Team([Role(id="worker", agent=work)], Limits(max_children=2), **hooks)


@pytest.mark.slow
def test_a_question_is_told_at_once_and_then_each_ending(inbox):
    def work(turn):
        if turn.handoff.task_id == "slow":
            until(lambda: inbox.notices)
            return Failed("No access", retry=False)
        return "Fine" if turn.handoff.answers else Ask("Which zone, @everyone <!channel>?")

    crew = team(work, notify=inbox.url)
    [question] = crew.run(goal("asks", "slow"), run_id="r").questions
    crew.resume("r", answers={question.id: "UTC"})
    crew.replay("r")
    assert [(each["title"], each["type"]) for each in inbox.notices] == [
        ("Run r has a question", "info"),
        ("Run r: waiting", "warning"),
        ("Run r: stopped", "failure"),
    ]
    asked, waiting, stopped = (each["message"] for each in inbox.notices)
    assert asked == f"Question {question.id}: Which zone, @\u200beveryone <\u200b!channel>?"
    assert asked in waiting and "Failed slow: gave_up: No access" in stopped


@pytest.mark.slow
def test_a_notice_that_fails_or_hangs_harms_neither_the_run_nor_another_url(inbox, caplog):
    def work(turn):
        if turn.handoff.task_id == "asks":
            return "Fine" if turn.handoff.answers else Ask("Which zone?")
        assert inbox.hanging.wait(PATIENCE)
        until(lambda: inbox.notices)
        run.answer({run.state.questions[0].id: "UTC"})
        return "Fine"

    def stop_waiting(result):
        until(lambda: "notify[1]" in caplog.text)
        inbox.is_over.set()

    caplog.set_level(logging.DEBUG)
    urls = [f"{inbox.url}/hangs?rto=600", f"{inbox.url}/fails", inbox.url]
    run = team(work, notify=urls, on_finish=stop_waiting).start(goal("asks", "slow"), run_id="r")
    assert run.finish().status == "done"
    assert inbox.notices[-1]["title"] == "Run r: done"
    assert "notify[0]: the notice" in caplog.text and TOKEN not in caplog.text


@pytest.mark.slow
def test_a_notice_that_never_ends_is_given_up(inbox, caplog, monkeypatch):
    def hurry(result):
        monkeypatch.setattr(apprise_client, "SECONDS", 0.1)

    crew = team(notify=f"{inbox.url}/hangs?rto=600", on_finish=hurry)
    assert crew.run(goal()).status == "done"
    assert "had no reply in time" in caplog.text


@pytest.mark.slow
def test_a_url_is_never_stored_or_shown_and_a_resume_still_has_it(inbox, cli):
    agent, limits = ["grep", "notify", "spec.json"], {"max_steps": 1}
    tasks = [{"id": "a"}, {"id": "b"}]
    ran = [cli("run", spec(agent, tasks, limits=limits, notify=inbox.url), "--run-id", "r")]
    spec(agent, tasks, objective="Changed", notify=inbox.url)
    ran += [cli("resume", "r", "--max-steps", "2"), cli("resume", "r"), cli("plan", "spec.json")]
    assert [each["title"] for each in inbox.notices] == ["Run r: stopped", "Run r: done"]
    assert "[NOTIFY_URL]" in ran[1].stdout
    stored = b"".join(
        file.read_bytes() for file in Path(".handrail").glob("runs.db*") if file.is_file()
    )
    assert TOKEN not in stored.decode(errors="replace") + str(ran)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("json://127.0.0.1/${NOT_SET}", r"notify\[0\]: the variable NOT_SET is not set"),
        pytest.param(f"pigeon://{TOKEN}", "Apprise cannot use this URL", marks=pytest.mark.slow),
    ],
)
def test_a_url_that_cannot_work_is_refused_before_any_turn(url, message, inbox):
    with pytest.raises(InputError, match=message) as refusal:
        team(lambda turn: Path("ran").touch(), notify=url).run(goal())
    assert TOKEN not in str(refusal.value) and not Path("ran").exists()


def test_without_apprise_the_error_names_the_extra(inbox, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(InputError, match=r'pip install "handrail\[notify\]"'):
        team(notify=inbox.url).run(goal())


@pytest.mark.conformance
def test_on_finish_runs_when_the_run_is_done_until_it_has_succeeded(caplog):
    calls = []

    def on_finish(result):
        calls.append(result.status)
        assert calls[1:], "No network"

    crew = team(on_finish=on_finish)
    crew.start(goal("a", "b"), "db", "r").step()
    assert crew.resume("r", "db", Limits(max_seconds=1e-6)).status == "stopped" and not calls
    for _ in range(3):
        assert crew.resume("r", "db", Limits(max_seconds=600)).status == "done"
    assert calls == ["done", "done"]
    assert "on_finish failed" in caplog.text and "No network" in caplog.text


def test_replays_forks_and_recorded_tests_do_not_run_on_finish():
    crew = team(on_finish=(finished := []).append)
    (run := crew.start(goal())).finish()
    crew.replay(run.run_id), crew.rerun(run.run_id), run.fork(0).finish()
    Recorded(Path("run.jsonl"), record=True).run(crew, goal())
    assert finished == [run.result]


def test_a_workflow_has_on_finish_too():
    Workflow(chain(count=count), on_finish='cp "$HANDRAIL_REPORT" report').run(FIRST, run_id="r")
    assert Path("report").read_text().startswith("Run `r`: **done**.")


def test_status_says_why_on_finish_failed_and_hides_its_secrets(cli, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    command = 'echo "fatal: $GH_TOKEN for $HANDRAIL_RUN_ID"; test -e mended; touch pushed'
    ran = cli("run", spec(["echo", "Done"], [{"id": "a"}], on_finish=command), "--run-id", "r")
    assert ran.returncode == 0 and not Path("pushed").exists()
    for shown in (ran.stderr, status := cli("status", "r").stdout):
        assert "on_finish exited 1" in shown and "fatal: [GH_TOKEN] for r" in shown
    assert "To run on_finish again: handrail resume r" in status
    write(".", {"mended": ""})
    cli("resume", "r")
    assert Path("pushed").exists() and "on_finish" not in cli("status", "r").stdout


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_on_finish_runs_again_after_it_was_cut_short(cli, how):
    command = "if test -e pids; then touch pushed; else echo $$ > pids; sleep 60; fi"
    path = spec(["echo", "Done"], [{"id": "a"}], on_finish=command)
    with driving("run", path, "--run-id", "r") as driver:
        [pid] = pids()
        getattr(driver, how)()
        driver.wait(PATIENCE)
    until(lambda: not is_running(pid))
    assert cli("resume", "r").returncode == 0 and Path("pushed").exists()


@pytest.mark.slow
def test_a_run_that_stays_up_tells_of_its_question_once(inbox):
    def work(turn):
        return "Fine" if turn.handoff.answers else Ask("Which zone?")

    def answer():
        until(lambda: inbox.notices)
        run.answer({"t/1": "UTC"})

    run = team(work, notify=inbox.url).start(goal(), "db", "r")
    answering = spawn(answer)
    assert run.finish(wait=True).status == "done"
    answering.result()
    assert [each["title"] for each in inbox.notices] == ["Run r has a question", "Run r: done"]
