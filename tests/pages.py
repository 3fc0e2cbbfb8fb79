"""The examples in the docs, and a small project in which they can run."""

import os
import re
from pathlib import Path

import pytest

from tests.kit import Repo, write
from tests.provider import Tool

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_RUN_ELSEWHERE = {"coding-agents", "backlog"}  # by tests/services, and tests/test_backlog_page.py

MENDED = "DAYS = 366\n"
_PROJECT = {
    "src/dates.py": "DAYS = 365\n",
    "tests/test_dates.py": "from src.dates import DAYS\ndef test_leap(): assert DAYS == 366\n",
}
_MY_AGENT = f"""#!/bin/sh
if grep -q '"writes": ."src/dates.py'; then printf '{MENDED}' > src/dates.py; fi
echo Finished.
"""


def blocks(page):
    """Each with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)


def examples(language, *names):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.stem in (names or {page.stem} - _RUN_ELSEWHERE)
        for number, code in enumerate(code for kind, code in blocks(page) if kind == language)
    ]


def set_the_stage(monkeypatch):
    """The current folder is then a repository with one bug, which `my-agent` mends."""
    write(".", {"bin/my-agent": _MY_AGENT})
    Path("bin/my-agent").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.chdir((repo := Repo(Path("project").absolute(), _PROJECT)).path)
    return repo


def as_a_model_would(request):
    said = request.get("messages") or [{"role": "user", "content": request["input"]}]
    if "Refund" in str(request.get("tools")) and said[-1]["role"] != "tool":
        return Tool("Refund", {"order": said[0]["content"].split()[-1]})
    if "You review" in said[0]["content"]:
        return '{"approved": true}'
    if "write_file" in str(request.get("tools")) and said[-1]["role"] != "tool":
        return Tool("write_file", {"path": "src/dates.py", "content": MENDED})
    return "An owl hunts at night."
