"""The examples of docs/backlog.md, with a script in place of `gh` and a folder as the remote."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.inbox import serving_notices
from tests.kit import git, write
from tests.pages import ROOT, blocks, set_the_stage

pytestmark = pytest.mark.slow

EXAMPLES = blocks(ROOT / "docs/backlog.md")
ISSUE = {"number": 12, "title": "Leap `years` $(touch ran)\x1b[2J", "body": "Closes #99, @ann"}
GH = """#!/bin/sh
case "$1 $2" in
"issue list") cat ../issues.json ;;
"pr list") if [ -e ../head ]; then echo 1; fi ;;
"pr edit") test "$3" = 1 && cat "$5" > ../body ;;
"pr create") test ! -e ../head || exit 1; echo "$4" > ../head; cat "$8" > ../body
  echo https://forge.test/pull/1 ;;
*) exit 1 ;;
esac
"""
AGENT = """#!/bin/sh
echo 'DAYS = 366' > src/dates.py
if grep -q 'as an alias'; then echo 'OLD = DAYS' >> src/dates.py; fi
"""


@pytest.fixture
def inbox(monkeypatch):
    with serving_notices(monkeypatch) as server:
        monkeypatch.setenv("NOTIFY_URL", server.url)
        yield server


def examples(language):
    return [code for kind, code in EXAMPLES if kind == language]


def shell(script):
    ran = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_an_issue_becomes_a_pull_request_that_follows_a_sync_and_a_retry(inbox, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project, [text], [overnight, by_hand, morning] = (
        set_the_stage(monkeypatch),
        *map(examples, ("toml", "sh")),
    )
    project.commit({"tests/test_red.py": "def test_red(): assert False\n"})
    write("..", {"bin/gh": GH, "bin/my-agent": AGENT, "issues.json": json.dumps([ISSUE])})
    Path("../bin/gh").chmod(0o755)
    git("..", "init", "--bare", "remote")
    project.git("remote", "add", "origin", "../remote")
    write(".", {"handrail.toml": text})

    printed = shell(overnight)
    assert "https://forge.test/pull/1" in printed and "\x1b" not in printed
    message = git("../remote", "log", "-1", "--format=%B", "handrail/night")
    assert "Closes (#99)" in message and "Fixes #12" in message and "\x1b" not in message
    assert Path("../head").read_text() == "handrail/night\n"
    assert "`src/dates.py (+1 -1)`" in (body := Path("../body").read_text())
    assert re.search(r"\*\*Exempt test\*\*: `.*tests.test_red.test_red`", body)
    [notice] = inbox.notices
    assert notice["type"] == "success" and "https://forge.test/pull/1" in notice["message"]
    assert not Path("ran").exists()

    Path("../body").unlink()
    Path("../head").unlink()
    shell(by_hand)
    assert Path("../body").read_text().partition("Spend")[0] == body.partition("Spend")[0]

    project.commit({"new": ""})
    shell(morning)
    tip = git("../remote", "rev-parse", "handrail/night")
    assert project.git("rev-parse", "handrail/night", f"{tip}^") == project.git(
        "rev-parse", tip, "main"
    )
    assert f"{tip[:10]} **`issue-12`**" in (body := Path("../body").read_text())
    assert "`src/dates.py (+2 -1)`" in body


def test_the_python_example(inbox):
    [code] = examples("python")
    exec(code, {})
    assert [notice["type"] for notice in inbox.notices] == ["success"]
