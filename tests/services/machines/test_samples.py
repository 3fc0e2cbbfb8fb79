"""What a release stored in Postgres resumes and replays in every later one."""

import subprocess

import pytest

from handrail.store.connection import FORMAT
from tests.calls.kit import post, stored_calls
from tests.formats.runs import newsroom, see_through
from tests.formats.test_samples import FORMATS
from tests.servers import PROGRAMS


@pytest.mark.parametrize("samples", FORMATS, ids=lambda path: f"format {path.name}")
def test_a_killed_run_resumes_and_repeats_no_recorded_turn(samples, postgres):
    postgres.sql(f"CREATE DATABASE sample_{samples.name}")
    db, turns = postgres.url(f"sample_{samples.name}"), []
    subprocess.run([PROGRAMS / "psql", "-qf", samples / "mid-run.sql", db], check=True)
    result = see_through(newsroom(turns.append), "article", db)
    assert (result.output, result.spend.uncertain.tokens) == ("Owls, in full", 100)
    assert "research" not in [turn.handoff.task_id for turn in turns]
    assert postgres.sql("SELECT max(version) FROM handrail_format", db) == [(FORMAT,)]


def test_a_database_of_format_1_takes_calls_when_it_is_resumed(postgres, provider):
    postgres.sql("CREATE DATABASE sample_with_calls")
    db = postgres.url("sample_with_calls")
    subprocess.run([PROGRAMS / "psql", "-qf", FORMATS[0] / "mid-run.sql", db], check=True)
    assert stored_calls(db, "article") == []
    assert postgres.sql("SELECT max(version) FROM handrail_format", db) == [(1,)]
    assert see_through(newsroom(lambda turn: post(provider)), "article", db).status == "done"
    assert len(stored_calls(db, "article")) == len(provider.requests) > 5
