"""What a release stored opens whole, resumes and replays in every later one."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest

from handrail import Divergence
from handrail.store import connection, recordings
from tests.formats import runs
from tests.formats.runs import ARTICLE, diary, newsroom, repair, see_through, surveyors
from tests.kit import git

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=FORMATS, ids=lambda path: f"format {path.name}")
def samples(request, isolated):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return request.param


def has(found, stored):
    """All that was stored. A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in found and has(found[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(has, found, stored))
    return found == stored


def test_the_present_formats_have_samples():
    assert {str(connection.FORMAT), str(recordings.FORMAT)} <= {each.name for each in FORMATS}


def test_a_finished_run_gives_its_result_with_no_agent_called(samples):
    turns, stored = [], json.loads(Path("finished.json").read_text())
    team = newsroom(turns.append)
    assert has(team.resume("article", "finished.db").model_dump(mode="json"), stored)
    for entry in stored["ledger"]:
        del entry["reason"]  # a replay words it as this release does
    for result in [
        team.replay("article", "finished.db", goal=ARTICLE),
        team.replay("finished.jsonl", goal=ARTICLE),
    ]:
        assert has(result.model_dump(mode="json"), stored)
    assert team.open("fork", "finished.db").replay().reason == "max_tokens"
    assert turns == []


def test_a_finished_run_can_be_looked_into_and_forked(samples):
    run = newsroom().open("article", "finished.db")
    assert run.at(2).shared == {"facts": ["Read for research"]}
    assert see_through(newsroom(), run.fork(5).run_id, "finished.db").output == "Owls, in full"


def test_a_killed_run_resumes_and_repeats_no_recorded_turn(samples):
    turns = []
    team = newsroom(turns.append)
    assert team.replay("article", "mid-run.db").tasks["research"].status == "accepted"
    assert [each.id for each in team.questions("article", "mid-run.db")] == ["title/1", "legal/1"]
    result = see_through(team, "article", "mid-run.db")
    assert (result.output, result.spend.uncertain.tokens) == ("Owls, in full", 100)
    assert turns[0].role.id == "polisher"
    assert "research" not in [turn.handoff.task_id for turn in turns]


def test_the_status_of_a_killed_run_has_what_the_resume_will_charge(samples, cli):
    spend = json.loads(cli("status", "article", "--db", "mid-run.db", "--json").stdout)["spend"]
    assert spend["uncertain"]["tokens"] == 100


def test_an_unfinished_recording_replays_and_goes_on(samples):
    turns = []
    team = newsroom(turns.append)
    assert team.replay("mid-run.jsonl", goal=ARTICLE).tasks["research"].status == "accepted"
    assert team.load("mid-run.jsonl").finish().reason == "max_tokens"
    assert turns[0].role.id == "polisher"


def test_a_killed_repair_goes_on_from_its_stored_spec_and_its_branch(samples, cli):
    git(".", "clone", "--branch=main", "repair.bundle", "repo")
    git("repo", "branch", "handrail/repair", "origin/handrail/repair")
    resumed = json.loads(cli("resume", "repair", "--db", "repair.db", "--json").stdout)
    assert (resumed["status"], resumed["spend"]["usd"]) == ("done", 1)
    assert git("repo", "log", "--format=%s", "main..handrail/repair").split() == [*"cba"]
    replayed = repair().team.replay("repair", "repair.db").model_dump(mode="json")
    for entry in resumed["ledger"]:
        del entry["reason"], entry["code"], entry["data"]
    assert has(replayed, resumed)


def test_only_writing_to_a_database_raises_its_format(samples):
    def version():
        with closing(sqlite3.connect("mid-run.db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    newsroom().replay("article", "mid-run.db")
    assert version() == int(samples.name)
    see_through(newsroom(), "article", "mid-run.db")
    assert version() == connection.FORMAT
    assert newsroom().replay("article", "mid-run.db").status == "done"


def test_stored_entries_have_the_codes_that_a_run_gives_today(samples):
    stored = newsroom().resume("article", "finished.db").ledger
    replayed = newsroom().replay("article", "finished.db").ledger
    pairs = {(old.code, new.code) for old, new in zip(stored, replayed, strict=True)}
    assert len(pairs) > 20
    assert {new for old, new in pairs if old != new} <= {"failed", "rejected", "gate", "notice"}
    assert {old for old, new in pairs if old != new} <= {"custom"}


@pytest.mark.parametrize(
    ("run", "db", "status"),
    [
        ("article", "finished.db", "done"),
        ("article", "mid-run.db", "interrupted"),
        ("repair", "repair.db", "interrupted"),
    ],
)
def test_the_commands_read_them(samples, cli, run, db, status):
    assert json.loads(cli("status", run, "--db", db, "--json").stdout)["status"] == status
    assert "accepted" in cli("log", run, "--db", db).stdout
    assert "accepted" in Path(cli("report", run, "--db", db).stdout.strip()).read_text()


@pytest.fixture(params=FORMATS[1:], ids=lambda path: f"format {path.name}")
def with_calls(request, isolated, provider, monkeypatch):
    """Format 1 had no calls. No test here may call the model or the durable function again."""
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    runs.looked_up.clear()
    yield
    assert provider.requests == runs.looked_up == []


@pytest.mark.parametrize("source", [("survey.jsonl",), ("survey", "calls.db")])
def test_stored_calls_make_a_rerun(with_calls, source):
    assert surveyors().rerun(*source).tasks["owls"].output == "Reply to 3"
    with pytest.raises(Divergence, match="When"):
        surveyors(question="When?").rerun(*source)


def test_a_killed_turn_gets_its_stored_calls_back(with_calls):
    result = surveyors().resume("killed", "calls.db")
    assert (result.tasks["larks"].output, result.spend.tokens) == ("Reply to 3", 4400)


def test_a_stored_workflow_reruns_and_goes_on_with_its_own_types(with_calls):
    assert diary().rerun("diary.jsonl").status == "waiting"
    output = diary().resume("diary", "calls.db", answers={"approve/1": True}).output
    assert [message.text for message in output["messages"]] == ["Begin", "Reply to 1"]
    assert (output["sighting"], output["is_approved"]) == (
        runs.Sighting("owl", date(2001, 2, 3)),
        True,
    )


@pytest.mark.parametrize(("run", "part"), [("survey", "owls"), ("diary", "notes/note")])
def test_the_commands_read_their_calls(with_calls, cli, run, part):
    assert "Reply to 1" in cli("show", run, part, "--calls", "--db", "calls.db").stdout
    assert "Reply to 1" in Path(cli("report", run, "--db", "calls.db").stdout.strip()).read_text()
