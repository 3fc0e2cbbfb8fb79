"""The adapter for Codex 0.177."""

import json
import os
import re
from pathlib import Path
from typing import Any

from handrail.agents.clis.adapter import UNREACHABLE, CliAdapter, EventFile, Launch, Report
from handrail.calls import pricing
from handrail.calls.providers import ProviderError, from_status
from handrail.live_output import tool_use
from handrail.models import CodingCli, Json, Role, Usage


def tariff(role: Role, cli: CodingCli) -> pricing.Tariff | None:
    """Return the prices to apply, if any are known. Codex reports tokens but no cost."""
    return pricing.flat(role.price) if role.price else pricing.listed(cli.model, "openai")


def has_own_sandbox(cli: CodingCli) -> bool:
    return not re.search(r"danger-full-access|--dangerously-bypass-approvals|--yolo", str(cli.args))


class Codex(CliAdapter):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._tariff = tariff(launch.role, launch.cli) or pricing.FREE
        self._thread: str | None = None
        self._rollout: EventFile | None = None

    def arguments(self) -> list[str]:
        launch = self._launch
        argv = ["exec", "--json", "--skip-git-repo-check", "-C", str(launch.workdir)]
        argv += ["-s", "workspace-write" if launch.may_edit else "read-only"]
        argv += ["-m", launch.cli.model] if launch.cli.model else []
        if launch.schema:
            (path := launch.scratch / "schema.json").write_text(json.dumps(_strict(launch.schema)))
            argv += ["--output-schema", str(path)]
        # A daemon would do the work outside the process group that a stop ends.
        settings = {"features.daemon_auto_start": False, **self._provider_settings()}
        settings |= self._cap_settings()
        if launch.writable is not None:  # by default Codex allows all of /tmp, where clones are
            roots = [str(p) for p in launch.writable if p.is_dir() and not p.is_relative_to("/dev")]
            settings["sandbox_workspace_write.writable_roots"] = roots
            settings["sandbox_workspace_write.exclude_slash_tmp"] = True
        if launch.role.reasoning_effort:
            settings["model_reasoning_effort"] = launch.role.reasoning_effort
        for key, value in settings.items():
            argv += ["-c", f"{key}={json.dumps(value)}"]
        return argv

    def read(self) -> Report:
        report = self._report
        for event in self._events.read_new():
            match event:
                case {"type": "thread.started", "thread_id": str(thread)}:
                    self._thread = thread
                case {"type": "item.completed", "item": {"type": "agent_message", "text": text}}:
                    report.reply = text
                    self._launch.show(f"{text}\n")
                case {"type": "item.started", "item": {"command": command}}:
                    self._launch.show(tool_use("shell", command))
                case {"type": "item.completed", "item": {"aggregated_output": str(printed)}}:
                    self._launch.show(printed)
                case {"type": "item.completed", "item": {"type": "file_change", "changes": edits}}:
                    self._launch.show(tool_use("edit", edits))
                case {"type": "turn.completed", "usage": dict(counts)}:
                    report.error = None
                    self._count(counts)
                case {"type": "turn.failed", "error": {"message": str(text)}}:
                    report.error, report.provider_error = text, _provider_error(text)
                    report.is_over_cap = "budget" in text.lower() and not report.provider_error
        self._read_rollout()
        return report

    def _read_rollout(self) -> None:
        """Read Codex's session log, the only source of usage for a turn that did not complete."""
        if self._rollout is None and self._thread:
            home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
            if found := next(home.glob(f"sessions/*/*/*/rollout-*{self._thread}.jsonl"), None):
                self._rollout, self._report.usage = EventFile(found), self._report.usage or Usage()
        for event in self._rollout.read_new() if self._rollout else ():
            match event.get("payload"):
                case {"type": "token_count", "info": {"total_token_usage": dict(counts)}}:
                    self._count(counts)

    def _count(self, counts: Json) -> None:
        """Take a running total of tokens. The input count includes the cached tokens."""
        read, written = counts.get("input_tokens", 0), counts.get("output_tokens", 0)
        cached = counts.get("cached_input_tokens", 0)
        usd = self._tariff(input_tokens=read, output_tokens=written, cache_read_tokens=cached)
        if read + written >= (self._report.usage or Usage()).tokens:
            self._report.usage = Usage(tokens=read + written, usd=usd)

    def _provider_settings(self) -> Json:
        if (url := self._launch.role.base_url) is None:
            return {}
        settings = {
            "name": "handrail",
            "base_url": url,
            "env_key": "OPENAI_API_KEY",
            "wire_api": "responses",
            "request_max_retries": 0,
            "stream_max_retries": 0,
        }
        named = {f"model_providers.handrail.{key}": value for key, value in settings.items()}
        return {"model_provider": "handrail", **named}

    def _cap_settings(self) -> Json:
        """Set Codex's token cap. For a dollar cap, weight output tokens by their price."""
        launch = self._launch
        read = self._tariff(input_tokens=1000, output_tokens=0) / 1000
        written = self._tariff(input_tokens=0, output_tokens=1000) / 1000
        caps = [(launch.tokens, 1.0)] if launch.tokens else []
        if launch.usd and read:
            caps.append((int(launch.usd / read), written / read))
        if not caps:
            return {}
        limit, weight = min(caps)
        settings = {
            "enabled": True,
            "limit_tokens": limit,
            "sampling_token_weight": weight,
            "reminder_at_remaining_tokens": [],
        }
        return {f"features.rollout_budget.{key}": value for key, value in settings.items()}


def _provider_error(message: str) -> ProviderError | None:
    """Recognize a provider's error in a message, since Codex reports it only as text."""
    if status := re.search(r"status:? (\d{3})", message):
        return from_status(int(status[1]), message)
    for phrase, code in (("quota exceeded", 402), ("usage limit", 402), ("high demand", 503)):
        if phrase in message.lower():
            return from_status(code)
    if "environment variable" in message:
        return from_status(401)
    if re.search("stream disconnected|error sending request|connection failed", message.lower()):
        return UNREACHABLE
    return None


def _strict(schema: Any) -> Any:
    """Make every property required and allow no others, as OpenAI demands of a schema."""
    if isinstance(schema, list):
        return [_strict(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(properties := schema.get("properties"), dict):
        closed = {name: _strict(each) for name, each in properties.items()}
        rest = _strict({key: value for key, value in schema.items() if key != "properties"})
        return {**rest, "properties": closed, "required": [*closed], "additionalProperties": False}
    return {key: _strict(value) for key, value in schema.items() if key != "default"}
