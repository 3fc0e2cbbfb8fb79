"""The commands in docs/deployment.md run as they stand, but for the servers' addresses."""

import re
import subprocess

import pytest

from tests.kit import write
from tests.pages import MENDED, examples, set_the_stage

SPEC = """
goal_id = "repair"
workspace.repo = "."
roles = [{ agent_id = "fixer", command = "my-agent" }]
tasks = [{ id = "dates", writes = "src/dates.py", check = "python -m pytest" }]
"""


@pytest.mark.parametrize("script", examples("sh", "deployment"))
def test_a_worker_and_a_driver(script, postgres, temporal, monkeypatch):
    project = set_the_stage(monkeypatch)
    write(".", {"repair.toml": SPEC})
    for name, url in {"DB": postgres.new_db(), "EXECUTOR": temporal.new_executor()}.items():
        script = re.sub(rf"(?m)^{name}=.*", f"{name}='{url}'", script)
    argv = ["bash", "-ec", f"trap 'kill $!; wait' EXIT\n{script}"]
    status, run_id = subprocess.check_output(argv, text=True).split()[-2:]
    assert status == "done"
    assert project.git("show", f"handrail/{run_id}:src/dates.py") == MENDED.strip()
