"""The real coding agents, set up as in `tests/services`."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.calls.provider import CLAUDE, GEMINI, GPT
from handrail import CodingCli, Role
from tests.kit import write
from tests.provider import Tool

CODING_AGENTS = ("Codex", "Claude Code", "Gemini CLI", "opencode")


def role_for(name: str) -> Role:
    if name == "Codex":
        agent = CodingCli(name="codex", model=GPT)
        return Role(id="coder", agent=agent, base_url=os.environ["OPENAI_BASE_URL"])
    agent = {
        "Claude Code": CodingCli(name="claude", model=CLAUDE, args=["--allowedTools", "Bash"]),
        "Gemini CLI": f"gemini --yolo --skip-trust --model {GEMINI} --prompt {{prompt}}".split(),
        "opencode": f"opencode run --auto --title task --model openai/{GPT} {{prompt}}".split(),
    }[name]
    return Role(id="coder", agent=agent)


def shell_call(name: str, command: str) -> Tool:
    return {
        "Codex": Tool("exec_command", {"cmd": command}),
        "Claude Code": Tool("Bash", {"command": command}),
        "Gemini CLI": Tool("run_shell_command", {"command": command}),
        "opencode": Tool("bash", {"command": command, "description": "Work"}),
    }[name]


@contextmanager
def own_install() -> Iterator[None]:
    """Use our own install, with an empty environment, a throw-away home and no telemetry."""
    from tests.services.conftest import CODEX_CONFIG, GEMINI_SETTINGS, INSTALLED, QUIET

    modules = INSTALLED / "node_modules"
    programs = {
        "claude": next(modules.glob("@anthropic-ai/claude-code-*/claude")),
        "codex": modules / ".bin/codex",
        "gemini": modules / ".bin/gemini",
        "opencode": min(modules.glob("opencode-*-*/bin/opencode")),
        "node": shutil.which("node"),
    }
    # Codex makes no helper programs in a home that is under the temporary folder.
    with TemporaryDirectory(dir=INSTALLED, ignore_cleanup_errors=True) as home:
        (own := Path(home, "bin")).mkdir()
        for name, target in programs.items():
            (own / name).symlink_to(target)
        gemini = json.dumps(GEMINI_SETTINGS)
        write(home, {"config.toml": CODEX_CONFIG, ".gemini/settings.json": gemini})
        settings = dict.fromkeys(("HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"), home)
        settings |= dict.fromkeys(QUIET, "1") | {"PATH": f"{own}:/usr/bin:/bin"}
        with mock.patch.dict(os.environ, settings, clear=True):
            yield
