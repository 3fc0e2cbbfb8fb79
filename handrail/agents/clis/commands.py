"""Refuse a well-known coding agent as a plain command, if it would not use the gateway."""

import json
import os
import re
from functools import reduce
from pathlib import Path

from handrail.agents.clis import claude
from handrail.agents.clis.routes import Escape, home_of, read_settings, table, take_option
from handrail.errors import InputError
from handrail.models import Limits, Role
from handrail.reducers.merging import deep_merge

_GEMINI_KEY = "gemini-api-key"
_SELECT_KEY = f'Set security.auth.selectedType to "{_GEMINI_KEY}" in ~/.gemini/settings.json'


def refuse_if_unmetered(role: Role, limits: Limits, folder: Path) -> None:
    """Raise `InputError` if the role's command is known to call its provider directly."""
    program, *args = map(os.fspath, role.agent)
    escape = None
    match Path(program).name:
        case "codex":
            escape = Escape("Codex ignores OPENAI_BASE_URL", "Use `cli: codex` in its place")
        case "claude":
            escape = _claude_escape(args, folder)
        case "gemini":
            escape = _gemini_escape(role, folder)
        case "opencode":
            escape = _opencode_escape(args)
    if escape:
        escape.refuse_under_cap(role, limits)


def _claude_escape(args: list[str], folder: Path) -> Escape | None:
    settings = claude.user_settings(args, folder)
    for name in ("settings.json", "settings.local.json"):
        settings = deep_merge(settings, read_settings(folder / ".claude" / name, json.loads))
    if table(settings, "env").get("ANTHROPIC_BASE_URL"):
        cause = "Claude Code's settings fix ANTHROPIC_BASE_URL"
        return Escape(cause, "Use `cli: claude` in its place")
    return claude.find_escape(settings, args)


def _gemini_escape(role: Role, folder: Path) -> Escape | None:
    places = (home_of("GEMINI_CLI_HOME", "~"), folder)
    files = (
        read_settings(place / ".gemini/settings.json", _json_with_comments) for place in places
    )
    method = table(table(reduce(deep_merge, files), "security"), "auth").get("selectedType")
    if method is None and os.environ.get("GEMINI_API_KEY"):
        raise InputError(
            f"role {role.id!r}: Gemini CLI does not start with the gateway's address unless its "
            f"settings say how to sign in. {_SELECT_KEY}"
        )
    if method == _GEMINI_KEY and os.environ.get("GEMINI_API_KEY"):
        return None
    cause = "Gemini CLI uses the gateway only with the key in GEMINI_API_KEY"
    return Escape(cause, f"{_SELECT_KEY}, and set that variable")


def _opencode_escape(args: list[str]) -> Escape | None:
    model, _ = take_option(args, "-m", "--model")
    if (model or "").startswith(("openai/", "anthropic/")):
        return None
    cause = "opencode uses the gateway only for OpenAI and Anthropic"
    return Escape(cause, "Add `--model openai/NAME` or `--model anthropic/NAME`")


def _json_with_comments(text: str) -> object:
    return json.loads(re.sub(r'(?s)("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', r"\1", text))
