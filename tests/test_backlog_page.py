"""The examples of docs/backlog.md, with a script in place of `gh` and a folder as the remote."""

import json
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
"pr create") echo "$4" > ../head; cat "$8" > ../body; echo https://forge.test/pull/1 ;;
*) exit 1 ;;
esac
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


def test_an_issue_becomes_a_pull_request(inbox, monkeypatch):
    project, [text], [overnight, by_hand] = (
        set_the_stage(monkeypatch),
        *map(examples, ("toml", "sh")),
    )
    agent = "#!/bin/sh\necho 'DAYS = 366' > src/dates.py\n"
    write("..", {"bin/gh": GH, "bin/my-agent": agent, "issues.json": json.dumps([ISSUE])})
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
    [notice] = inbox.notices
    assert notice["type"] == "success" and "https://forge.test/pull/1" in notice["message"]
    assert not Path("ran").exists()

    Path("../body").unlink()
    shell(by_hand)
    assert Path("../body").read_text().partition("Spend")[0] == body.partition("Spend")[0]


def test_the_python_example(inbox):
    [code] = examples("python")
    exec(code, {})
    assert [notice["type"] for notice in inbox.notices] == ["success"]
