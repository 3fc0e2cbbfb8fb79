"""The adapter for Codex 0.177."""

import json
import os
import re
import tomllib
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from handrail.agents.clis import routes
from handrail.agents.clis.adapter import CliAdapter, Connection, Launch, Report, Variables
from handrail.agents.clis.routes import Escape, Route, read_settings, table
from handrail.live_output import Show, tool_use
from handrail.models import CodingCli, Json
from handrail.reducers.merging import deep_merge

_API, _CHATGPT = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
_SYSTEM_FOLDER = Path("/etc/codex")
_ESCAPING_ARGUMENT = re.compile(
    r"--(?:oss|local-provider|cloud|remote)(?==|$)"
    r"|(?:model_providers?|openai_base_url)(?=\s*[.=])"
)
_ACCOUNT_HEADERS = {
    "OpenAI-Organization": "OPENAI_ORGANIZATION",
    "OpenAI-Project": "OPENAI_PROJECT",
}


def has_own_sandbox(cli: CodingCli) -> bool:
    return not re.search(r"danger-full-access|--dangerously-bypass-approvals|--yolo", str(cli.args))


class Codex(CliAdapter):
    key_variables = ("CODEX_API_KEY", "OPENAI_API_KEY")

    @cached_property
    def _config(self) -> Json:
        """The user's configuration, with the profile that `args` name."""
        home = routes.home_of("CODEX_HOME", "~/.codex")
        paths = [_SYSTEM_FOLDER / "config.toml"]
        if "--ignore-user-config" not in self._cli.args:
            paths.append(home / "config.toml")
        if profile := routes.take_option(self._cli.args, "-p", "--profile")[0]:
            paths.append(home / f"{profile}.config.toml")
        return reduce(deep_merge, (read_settings(path, tomllib.loads) for path in paths))

    @property
    def _provider_id(self) -> str:
        return "openai" if self._role.base_url else self._config.get("model_provider", "openai")

    @property
    def _provider(self) -> Json:
        return table(table(self._config, "model_providers"), self._provider_id)

    @property
    def _keys_in_headers(self) -> list[str]:
        """The variables whose key the provider takes in a header of its own, as Azure does."""
        names = table(self._provider, "env_http_headers").values()
        return [name for name in names if name.endswith("_KEY") and os.environ.get(name)]

    def route(self) -> Route | Escape:
        for found in filter(None, map(_ESCAPING_ARGUMENT.search, self._cli.args)):
            cause = f"{found[0]} in its arguments sends Codex's calls past the gateway"
            return Escape(cause, "Give the address as the role's base_url")
        managed = read_settings(_SYSTEM_FOLDER / "managed_config.toml", tomllib.loads)
        if managed.keys() & {"model_provider", "model_providers"}:
            cause = "Codex's managed configuration fixes its provider"
            return Escape(cause, "Ask your administrator to remove it")
        if self._provider_id == "openai":
            return self._openai_route(self._role.base_url or self._config.get("openai_base_url"))
        provider = self._provider
        if "aws" in provider or not (url := provider.get("base_url")):
            cause = f"Codex's provider {self._provider_id!r} cannot be sent through the gateway"
            return Escape(cause, "Give an address as the role's base_url")
        if name := provider.get("env_key") or next(iter(self._keys_in_headers), None):
            own = Route(f"the key in {name}", url, name, os.environ.get(name))
        elif provider.get("requires_openai_auth"):
            return self._openai_route(url)
        else:
            own = Route(f"the credential of Codex's provider {self._provider_id!r}", url)
        return routes.choose(self._role, self._cli, None, own, prefers_key=True) or own

    def _openai_route(self, url: str | None) -> Route:
        """Return the route for OpenAI's kinds of credential. `url` replaces OpenAI's address."""
        key, key_url = None, url or os.environ.get("OPENAI_BASE_URL") or _API
        if name := next(filter(os.environ.get, self.key_variables), None):
            key = Route(f"the key in {name}", key_url, name, os.environ[name])
        login, status = None, routes.ask([self._program, "login", "status"], self.key_variables)
        if "API key" in status:
            login = Route("Codex's login (an API key)", url or _API, is_login=True)
        elif "Logged in" in status:
            payer = "Codex's login (a subscription)"
            login = Route(payer, url or _CHATGPT, is_login=True, takes_limit=False)
        is_third_party = routes.is_third_party(url or _API, [_API, _CHATGPT])
        prefers_key = name == "CODEX_API_KEY" or is_third_party
        chosen = routes.choose(self._role, self._cli, login, key, prefers_key=prefers_key)
        return chosen or Route("nobody: Codex has no login and no key", key_url)

    def command(self, launch: Launch) -> tuple[list[str], Variables]:
        argv = [self._program, "exec", "--json", "--skip-git-repo-check", "-C", str(launch.workdir)]
        argv += ["-s", "workspace-write" if launch.may_edit else "read-only"]
        argv += ["-m", self._cli.model] if self._cli.model else []
        argv += ["--ephemeral"] if self._role.lane == "reviewer" else []
        if launch.schema:
            (path := launch.scratch / "schema.json").write_text(json.dumps(_strict(launch.schema)))
            argv += ["--output-schema", str(path)]
        # A daemon would do the work outside the process group that a stop ends.
        settings: Json = {"features.daemon_auto_start": False}
        variables: Variables = {}
        if connection := launch.connection:
            settings |= self._gateway_settings(connection)
            variables["CODEX_API_KEY"] = None  # it would win over a login
            if connection.route.variable and connection.route.key:
                variables[connection.route.variable] = connection.token
        if launch.has_cap:
            # A search can add input of any size, and the gateway does not meter images.
            settings |= {"web_search": "disabled", "features.image_generation": False}
        if launch.writable is not None:  # by default Codex allows all of /tmp, where clones are
            roots = [str(p) for p in launch.writable if p.is_dir() and not p.is_relative_to("/dev")]
            settings["sandbox_workspace_write.writable_roots"] = roots
            settings["sandbox_workspace_write.exclude_slash_tmp"] = True
        if self._role.reasoning_effort:
            settings["model_reasoning_effort"] = self._role.reasoning_effort
        for key, value in settings.items():
            argv += ["-c", f"{key}={_toml(value)}"]
        resume = ["resume", launch.session, "-"] if launch.session else []
        return [*argv, *self._cli.args, *resume], variables

    def _gateway_settings(self, connection: Connection) -> Json:
        """Point the user's provider at the gateway. Codex merges this with its other fields."""
        route = connection.route
        # Under the name "OpenAI" or "Azure", Codex compacts at an endpoint that is not metered.
        provider: Json = {"name": "handrail", "base_url": connection.address}
        provider |= {"supports_websockets": False, "requires_openai_auth": route.is_login}
        if route.variable and route.variable not in self._keys_in_headers:
            provider["env_key"] = route.variable
        if (name := self._provider_id) == "openai":  # a built-in provider cannot be changed
            name, provider["env_http_headers"] = "handrail", _ACCOUNT_HEADERS
        return {
            "model_provider": name,
            "model_providers": {name: provider},
            "features.enable_request_compression": False,
        }

    def read(self, event: Json, launch: Launch, report: Report, show: Show) -> None:
        match event:
            case {"type": "thread.started", "thread_id": str(session)}:
                report.session = session
            case {"type": "item.started" | "item.completed", "item": {"type": kind} as item}:
                report.has_model_replied |= kind != "error"
                if kind == "agent_message":
                    report.reply = item.get("text")
                _show(event, show)
            case {"type": "turn.completed"}:
                report.has_ended, report.error = True, None
            case {"type": "turn.failed", "error": {"message": str(text)}}:
                report.has_ended, report.error = True, text
                report.lacks_credentials = bool(
                    re.search("Missing environment variable|(sign|log) in again", text)
                )


def _show(event: Json, show: Show) -> None:
    match event:
        case {"type": "item.completed", "item": {"type": "agent_message", "text": text}}:
            show(f"{text}\n")
        case {"type": "item.started", "item": {"command": command}}:
            show(tool_use("shell", command))
        case {"type": "item.completed", "item": {"aggregated_output": str(printed)}}:
            show(printed)
        case {"type": "item.completed", "item": {"type": "file_change", "changes": edits}}:
            show(tool_use("edit", edits))


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(v)}" for key, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _strict(schema: Any) -> Any:
    """Rewrite a schema as OpenAI demands: all properties required, and `$ref` on its own."""
    if isinstance(schema, list):
        return [_strict(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(properties := schema.get("properties"), dict):
        closed = {name: _strict(each) for name, each in properties.items()}
        rest = _strict({key: value for key, value in schema.items() if key != "properties"})
        return {**rest, "properties": closed, "required": [*closed], "additionalProperties": False}
    strict = {key: _strict(value) for key, value in schema.items() if key != "default"}
    if "$ref" in strict and len(strict) > 1:
        strict["anyOf"] = [{"$ref": strict.pop("$ref")}]
    return strict
