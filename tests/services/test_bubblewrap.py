"""Real bubblewrap: as the workspace's wrapper, and to give a run a disk that really fills up."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from handrail import Task
from tests.kit import goal, spec, team

DOCS = Path(__file__).parents[2] / "docs/repositories.md"


def test_the_wrapper_in_the_docs_keeps_an_agent_to_its_clone(repo):
    shown = re.search(r"^wrapper = \[.*?^\]", DOCS.read_text(), re.DOTALL | re.MULTILINE)[0]
    project = repo({"a": "old"})
    stray = f"echo strayed > '{project.path}/a' || git -C '{project.path}' branch strayed || true"
    agent = ["sh", "-c", f"{stray}; echo new > a; git commit -am Fix"]
    crew = team(agent, workspace=project.workspace(**tomllib.loads(shown)))
    result = crew.run(goal(Task(id="t", writes="a", check=f"{stray}; grep new a")))
    assert (result.status, project.read(result, "a")) == ("done", "new")


@pytest.mark.parametrize(("db", "temp"), [("small/db", "."), ("db", "small")])
def test_a_full_disk_stops_the_run_at_no_attempt_and_it_resumes(db, temp, repo, tmp_path):
    fill = f'mkdir "{tmp_path}/once" && cat /dev/zero > "{tmp_path}/small/fill"'
    agent = ["sh", "-c", f"{fill}; echo new > a"]
    workspace = {"repo": str(repo({"a": ""}).path), "sandbox": False}
    spec(agent, "a", limits={"max_attempts": 1}, workspace=workspace)
    handrail = f"TMPDIR={tmp_path}/{temp} {sys.executable} -m handrail"
    script = f"""
        {handrail} run spec.json --run-id r --db {db} --json
        rm small/fill
        {handrail} resume r --db {db} --json
    """
    small = ["--size", "8000000", "--tmpfs", tmp_path / "small"]
    ran = subprocess.run(
        ["bwrap", "--dev-bind", "/", "/", *small, "sh", "-c", script], capture_output=True
    )
    stopped, resumed = map(json.loads, ran.stdout.splitlines())
    assert (stopped["reason"], resumed["status"], resumed["spend"]["steps"]) == (
        "storage",
        "done",
        1,
    )
    assert b"Traceback" not in ran.stderr
