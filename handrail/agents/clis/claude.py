"""The adapter for Claude Code 2.1."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from handrail.agents.clis import routes
from handrail.agents.clis.adapter import CliAdapter, Connection, Launch, Report, Variables
from handrail.agents.clis.routes import Escape, Route, read_settings, table
from handrail.errors import InputError
from handrail.live_output import Show, tool_use
from handrail.models import Json
from handrail.reducers.merging import deep_merge

_API = "https://api.anthropic.com"
_BASE_URL, _LOGIN_TOKEN = "ANTHROPIC_BASE_URL", "CLAUDE_CODE_OAUTH_TOKEN"
_KEYS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY")
_OTHER_PROVIDERS = (
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_GATEWAY",
    "ANTHROPIC_UNIX_SOCKET",
)
_MANAGED_FOLDERS = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_MEMORY_FILES = ("CLAUDE.md", ".claude/CLAUDE.md")
_EFFORTS: dict[str | None, str] = {"none": "low", "minimal": "low"}  # Claude Code has none lower
_LONGEST_TIMEOUT_MS = 2**31 - 1


class Claude(CliAdapter):
    key_variables = (*_KEYS, _LOGIN_TOKEN)

    def route(self) -> Route | Escape:
        settings = user_settings(self._cli.args, self._folder)
        if escape := find_escape(settings, self._cli.args):
            return escape
        variables = {**os.environ, **table(settings, "env")}
        upstream = self._role.base_url or variables.get(_BASE_URL) or _API
        key = None
        if name := next(filter(variables.get, _KEYS), None):
            key = Route(f"the key in {name}", upstream, name, variables[name])
        elif settings.get("apiKeyHelper"):
            key = Route("the key from Claude Code's apiKeyHelper", upstream)
        is_in_settings = settings.get("apiKeyHelper") or table(settings, "env").get(name or "")
        prefers_key = bool(is_in_settings) or routes.is_third_party(upstream, [_API])
        login = self._login(upstream, variables.get(_LOGIN_TOKEN))
        chosen = routes.choose(self._role, self._cli, login, key, prefers_key=prefers_key)
        return chosen or Route("nobody: Claude Code has no login and no key", upstream)

    def _login(self, upstream: str, token: str | None) -> Route | None:
        if "--bare" in self._cli.args:  # it then reads no login
            return None
        if token:
            return Route(f"the subscription in {_LOGIN_TOKEN}", upstream, _LOGIN_TOKEN, token)
        status = routes.ask([self._program, "--setting-sources=", "auth", "status"], _KEYS)
        if not re.search(r'"loggedIn": *true', status):
            return None
        kind = "a subscription" if '"claude.ai"' in status else "an API account"
        return Route(f"Claude Code's login ({kind})", upstream, is_login=True)

    def command(self, launch: Launch) -> tuple[list[str], Variables]:
        argv = [self._program, "-p", "--output-format", "stream-json", "--verbose"]
        # The gateway may hold a request for hours, until a subscription's limit resets.
        variables: Variables = {"API_TIMEOUT_MS": str(_LONGEST_TIMEOUT_MS)}
        if limit := self._role.max_output_tokens:  # it keeps its thinking budget below this
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(limit)
        # Only the last `--settings` counts, so the user's are merged with ours.
        given, args = routes.take_option(self._cli.args, "--settings")
        settings = _given_settings(given, self._folder)
        if launch.connection:
            settings = deep_merge(settings, ours := self._gateway_settings(launch.connection))
            variables |= {name: value or None for name, value in ours["env"].items()}
        if launch.may_edit:
            argv += ["--permission-mode", "acceptEdits"]
            settings = _allowing(launch.check, settings) if launch.check else settings
        else:
            # The repository's own settings could hold hooks that the work under review put there.
            argv += ["--permission-mode", "dontAsk", "--tools", "Read,Glob,Grep"]
            argv += ["--setting-sources", "user", "--strict-mcp-config"]
            argv += ["--add-dir", str(_folder_that_imports_memory(launch))]
            variables["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
        if self._role.lane == "reviewer":
            argv += ["--no-session-persistence"]
        (path := launch.scratch / "settings.json").write_text(json.dumps(settings))
        effort = self._role.reasoning_effort
        options = {
            "--settings": str(path),
            "--resume": launch.session,
            "--model": self._cli.model,
            "--effort": _EFFORTS.get(effort, effort),
            "--json-schema": launch.schema and json.dumps(launch.schema),
        }
        argv += [str(part) for pair in options.items() if pair[1] for part in pair]
        return argv + args, variables

    def _gateway_settings(self, connection: Connection) -> Json:
        """Return settings that win over the user's and the repository's, unlike plain variables."""
        route = connection.route
        variables = dict.fromkeys([*self.key_variables, *_OTHER_PROVIDERS], "")
        variables[_BASE_URL] = connection.address
        if route.variable:
            variables[route.variable] = connection.token
        is_helper_unused = route.variable or route.is_login
        return {"env": variables} | ({"apiKeyHelper": ""} if is_helper_unused else {})

    def read(self, event: Json, launch: Launch, report: Report, show: Show) -> None:
        match event:
            case {"type": "system", "subtype": "init", "session_id": str(session)}:
                report.session = session
            case {"type": "assistant", "message": {"content": list(blocks)} as message}:
                # Claude Code words its own errors as messages of this model.
                report.has_model_replied |= message.get("model") != "<synthetic>"
                _show(blocks, show)
            case {"type": "result"}:
                text = str(event.get("result") or event.get("errors") or event.get("subtype"))
                # A provider's error comes with the subtype "success".
                has_failed = bool(event.get("is_error")) or event.get("subtype") != "success"
                report.has_ended, report.error = True, text if has_failed else None
                report.lacks_credentials = has_failed and "/login" in text
                report.reply = event.get("structured_output" if launch.schema else "result")


def user_settings(args: Sequence[str], folder: Path) -> Json:
    """Return the settings in the user's home, with those of `--settings` in `args`."""
    own = routes.home_of("CLAUDE_CONFIG_DIR", "~/.claude") / "settings.json"
    given, _ = routes.take_option(args, "--settings")
    return deep_merge(read_settings(own, json.loads), _given_settings(given, folder))


def find_escape(settings: Json, args: Sequence[str]) -> Escape | None:
    """Return why Claude Code would not use the gateway even if `--settings` told it to."""
    managed: Json = {}
    for folder in _MANAGED_FOLDERS:
        later = sorted(folder.glob("managed-settings.d/*.json"))  # the last by name wins
        for path in [folder / "managed-settings.json", *later]:
            managed |= table(read_settings(path, json.loads), "env")
    if managed.get(_BASE_URL):
        cause = f"Claude Code's managed settings fix {_BASE_URL}"
        return Escape(cause, "Ask your administrator to remove it")
    variables = {**os.environ, **table(settings, "env"), **managed}
    for name in _OTHER_PROVIDERS:
        if str(variables.get(name, "")).lower() not in ("", "0", "false", "no", "off"):
            return Escape(f"{name} sends Claude Code's calls past the gateway", "Unset it")
    for flag in ("--cloud", "--environment"):
        if flag in (word.partition("=")[0] for word in args):
            return Escape(f"{flag} runs Claude Code on another machine", "Remove it")
    return None


def _given_settings(given: str | None, folder: Path) -> Json:
    """Read the value of `--settings`, which is JSON or the path of a file."""
    if given is None:
        return {}
    try:
        is_json = given.lstrip().startswith("{")
        return dict(
            json.loads(given if is_json else (folder / Path(given).expanduser()).read_bytes())
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Claude Code's --settings cannot be read: {error}. Give a JSON object, or its path"
        ) from None


def _allowing(check: str, settings: Json) -> Json:
    """Return the settings with permission to run the task's check."""
    # No rule can name every command: `*` is a wildcard, and a subshell never matches. A hook can.
    command = json.dumps({"command": check}, ensure_ascii=False, separators=(",", ":"))
    pattern = shlex.quote(f'"tool_input":{command.removesuffix("}")}')
    decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
    answer = shlex.quote(json.dumps({"hookSpecificOutput": decision}))
    hook = {"type": "command", "command": f"if grep -qF {pattern}; then echo {answer}; fi"}
    hooks = [*table(settings, "hooks").get("PreToolUse", []), {"matcher": "Bash", "hooks": [hook]}]
    # A rule also allows the harmless additions that models make, such as `| tail`.
    rules = [] if re.search(r"[()*\\]", check) else [f"Bash({check})"]
    rules += table(settings, "permissions").get("allow", [])
    return deep_merge(settings, {"hooks": {"PreToolUse": hooks}, "permissions": {"allow": rules}})


def _folder_that_imports_memory(launch: Launch) -> Path:
    """Make a folder that gives Claude Code the repository's CLAUDE.md, but none of its settings."""
    (folder := launch.scratch / "memory").mkdir()
    paths = (str(launch.workdir / name).replace(" ", r"\ ") for name in _MEMORY_FILES)
    (folder / "CLAUDE.md").write_text("".join(f"@{path}\n" for path in paths))
    return folder


def _show(blocks: list[object], show: Show) -> None:
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                show(f"{text}\n")
            case {"type": "tool_use", "name": name, "input": arguments}:
                show(tool_use(name, arguments))
