"""Make the samples of the present format, once. Those that exist are never written again."""

import multiprocessing
import os
import shutil
import sqlite3
import subprocess
from contextlib import chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail.store.connection import FORMAT
from tests.formats.runs import ARTICLE, SURVEY, diary, newsroom, repair, see_through, surveyors
from tests.kit import Repo
from tests.provider import Provider
from tests.servers import PROGRAMS, Postgres


def make_all(samples):
    team = newsroom()
    team.run(ARTICLE, "finished.db", "article")
    result = see_through(team, "article", "finished.db")
    team.open("article", "finished.db").save(samples / "finished.jsonl")
    team.open("article", "finished.db").fork(3, run_id="fork").finish()
    (samples / "finished.json").write_text(result.model_dump_json(indent=1) + "\n")

    _in_another_process(_die_in_the_article, "mid-run.db")
    team.open("article", "mid-run.db").save(samples / "mid-run.jsonl")

    repo = Repo(Path("repo").absolute(), dict.fromkeys("abc", "broken\n"))
    _in_another_process(_die_in_the_repair)
    repo.git("bundle", "create", samples / "repair.bundle", "--all")

    with Provider() as provider:
        provider.script = lambda request: f"Reply to {len(request['messages'])}"
        os.environ["OPENAI_BASE_URL"] = f"{provider.url}/v1"
        _in_another_process(_die_in_the_survey)
        (run := surveyors().start(SURVEY, "calls.db", "survey")).finish()
        run.save(samples / "survey.jsonl")
        diary().run({"messages": ["Begin"]}, "calls.db", "diary")
        diary().open("diary", "calls.db").save(samples / "diary.jsonl")

    for name in ("finished.db", "mid-run.db", "repair.db", "calls.db"):
        with closing(sqlite3.connect(name, isolation_level=None)) as db:
            db.execute("UPDATE handrail_drivers SET host = 'host', temp = '/gone', db = 'moved'")
            db.execute("UPDATE handrail_runs SET repo = 'repo' WHERE repo IS NOT NULL")
            db.execute("VACUUM")
        shutil.copy(name, samples)

    with Postgres("postgres") as server:
        _in_another_process(_die_in_the_article, server.url())
        server.sql("UPDATE handrail_drivers SET host = 'host', temp = '/gone'")
        how = ["--no-owner", "--inserts", "--restrict-key=sample"]
        dump = subprocess.check_output([PROGRAMS / "pg_dump", *how, server.url()])
    (samples / "mid-run.sql").write_bytes(dump)


def _die_in_the_article(db):
    def die(turn):
        if turn.role.id == "polisher":
            os._exit(0)

    newsroom(die).run(ARTICLE, db, "article")


def _die_in_the_repair():
    os.environ["DIE"] = "."
    spec = repair()
    stored = spec.stored | {"path": "repair.json"}
    spec.team.start(spec.goal, "repair.db", "repair", spec=stored).finish()


def _die_in_the_survey():
    surveyors(lambda turn: turn.handoff.task_id == "larks" and os._exit(0)).run(
        SURVEY, "calls.db", "killed"
    )


def _in_another_process(work, *arguments):
    (process := multiprocessing.get_context("fork").Process(target=work, args=arguments)).start()
    process.join()


if __name__ == "__main__":
    (samples := Path(__file__).absolute().with_name(str(FORMAT))).mkdir()
    with TemporaryDirectory() as folder, chdir(folder):
        make_all(samples)
