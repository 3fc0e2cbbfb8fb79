"""What a release stored opens whole, resumes and replays in every later one."""

import json
import shutil
from pathlib import Path

import pytest

from handrail.store import connection, recording_file
from tests.formats.runs import ARTICLE, newsroom, repair, see_through
from tests.kit import git

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=FORMATS, ids=lambda path: f"format {path.name}")
def samples(request, isolated):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def has(found, stored):
    """All that was stored. A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in found and has(found[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(has, found, stored))
    return found == stored


def test_the_present_formats_have_samples():
    assert {str(connection.FORMAT), str(recording_file.FORMAT)} <= {each.name for each in FORMATS}


def test_a_finished_run_gives_its_result_with_no_agent_called(samples):
    turns, stored = [], json.loads(Path("finished.json").read_text())
    team = newsroom(turns.append)
    for result in [
        team.resume("article", "finished.db"),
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
    assert repair().team.replay("repair", "repair.db").model_dump(mode="json") == resumed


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
