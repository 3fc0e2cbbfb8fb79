"""The adapter for Claude Code 2.1."""

import json
import os
import re

from handrail.agents.clis.adapter import UNREACHABLE, CliAdapter, Launch, Report
from handrail.calls import pricing
from handrail.calls.providers import from_status
from handrail.live_output import tool_use
from handrail.models import Json, Usage

_CALL_COUNTS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
_MODEL_COUNTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
_EFFORTS: dict[str | None, str] = {"none": "low", "minimal": "low"}  # Claude Code has none lower


class Claude(CliAdapter):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._calls: dict[str, Usage] = {}
        self._streaming: Json | None = None

    def arguments(self) -> list[str]:
        launch = self._launch
        argv = ["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        argv += ["--no-session-persistence"]
        if launch.may_edit:
            argv += ["--permission-mode", "acceptEdits"]
            if launch.check and not re.search(r"[(),*\n]", launch.check):  # special in a rule
                argv += ["--allowedTools", f"Bash({launch.check})"]
        else:
            # The repository's own settings could hold hooks that the work under review put there.
            argv += ["--permission-mode", "dontAsk", "--tools", "Read,Glob,Grep"]
            argv += ["--setting-sources", "user", "--strict-mcp-config"]
        settings = {
            "--model": launch.cli.model,
            "--effort": _EFFORTS.get(launch.role.reasoning_effort, launch.role.reasoning_effort),
            "--json-schema": launch.schema and json.dumps(launch.schema),
            # Claude Code uses list prices. If the role has its own, only our watch can stop it.
            "--max-budget-usd": launch.usd and not launch.role.price and f"{launch.usd:.6f}",
            "--max-turns": launch.role.max_model_calls,
        }
        return argv + [str(part) for pair in settings.items() if pair[1] for part in pair]

    def environment(self) -> dict[str, str]:
        role = self._launch.role
        variables = {
            "ANTHROPIC_BASE_URL": role.base_url,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": role.max_output_tokens,
            # A few retries keep the session through a short outage. After them, we back off.
            "CLAUDE_CODE_MAX_RETRIES": os.environ.get("CLAUDE_CODE_MAX_RETRIES", "2"),
        }
        return {name: str(value) for name, value in variables.items() if value}

    def read(self) -> Report:
        for event in self._events.read_new():
            match event:
                case {"type": "assistant", "message": {"id": str(), "usage": dict()} as message}:
                    self._count(message, message["usage"])
                    self._show(message.get("content") or [])
                case {"event": {"type": "message_start", "message": {"id": str()} as message}}:
                    self._streaming = message
                # Only this event has a call's output tokens, as the others come before its end.
                case {"event": {"type": "message_delta", "usage": dict(used)}} if self._streaming:
                    self._count(self._streaming, self._streaming.get("usage", {}) | used)
                case {"type": "result"}:
                    self._read_result(event)
        return self._report

    def _show(self, blocks: list[object]) -> None:
        for block in blocks:
            match block:
                case {"type": "text", "text": str(text)}:
                    self._launch.show(f"{text}\n")
                case {"type": "tool_use", "name": name, "input": arguments}:
                    self._launch.show(tool_use(name, arguments))

    def _count(self, message: Json, used: Json) -> None:
        usage = self._usage(message.get("model"), [used.get(name) or 0 for name in _CALL_COUNTS])
        if usage.tokens > self._calls.get(message["id"], Usage()).tokens:
            self._calls[message["id"]] = usage
            self._report.usage = sum(self._calls.values(), Usage())

    def _read_result(self, result: Json) -> None:
        report = self._report
        # The result's `usage` can miss the last call, but `modelUsage` does not.
        by_model = [
            self._usage(model, [counts.get(name) or 0 for name in _MODEL_COUNTS])
            for model, counts in result.get("modelUsage", {}).items()
        ]
        total = sum(by_model, Usage())
        if not self._launch.role.price:
            total = Usage(tokens=total.tokens, usd=result.get("total_cost_usd") or 0)
        report.usage = max(total, report.usage or total, key=lambda usage: usage.tokens)
        subtype = result.get("subtype")
        text = str(result.get("result") or subtype)
        report.is_over_cap = subtype == "error_max_budget_usd"
        report.is_out_of_calls = subtype == "error_max_turns"
        # A provider's error comes with the subtype "success".
        report.error = text if result.get("is_error") or subtype != "success" else None
        report.reply = result.get("structured_output" if self._launch.schema else "result")
        if report.error and (status := result.get("api_error_status")):
            report.provider_error = from_status(status, text)
        elif report.error and re.search(r"API Error: .*(connect|timed out)", text, re.IGNORECASE):
            report.provider_error = UNREACHABLE
        elif report.error and "/login" in text:
            report.provider_error = from_status(401)

    def _usage(self, model: str | None, counts: list[int]) -> Usage:
        price = self._launch.role.price
        tariff = pricing.flat(price) if price else pricing.listed(model, "anthropic")
        _, cache_reads, cache_writes, output = counts
        usd = (tariff or pricing.FREE)(
            input_tokens=sum(counts[:3]),
            output_tokens=output,
            cache_read_tokens=cache_reads,
            cache_write_tokens=cache_writes,
        )
        return Usage(tokens=sum(counts), usd=usd)
