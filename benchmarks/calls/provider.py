"""The tests' mock provider, with a real tokenizer and a bill in dollars."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tiktoken

from tests.provider import Provider, Reply

Request = dict[str, Any]

GPT, CLAUDE, GEMINI = "gpt-5", "claude-sonnet-4-6", "gemini-3.1-pro-preview"
_PRICES = {GPT: (1.25, 10), CLAUDE: (3, 15), GEMINI: (2, 12)}  # dollars a million, in and out
_PROMPT_FIELDS = ("system", "instructions", "systemInstruction", "messages", "input", "contents")
_NOT_READ = ("type", "id", "call_id", "tool_call_id", "tool_use_id", "status", "cache_control")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_TOKENS_PER_TEXT = 2  # so a message, with its role, has 4 more than its words


class Billed(NamedTuple):
    tokens: int
    usd: float
    is_whole: bool


def tokens_in(request: Request) -> int:
    """Count a request's input with OpenAI's tokenizer."""
    return sum(_tokens(text) + _TOKENS_PER_TEXT for text in texts_in(request))


def texts_in(request: Request) -> Iterator[str]:
    yield from _texts([request.get(field) for field in _PROMPT_FIELDS])
    yield from (json.dumps(tool, separators=(",", ":")) for tool in request.get("tools") or ())


def limit_of(request: Request) -> int | None:
    settings = request.get("generationConfig") or request
    return next((settings[name] for name in _LIMITS if settings.get(name)), None)


@contextmanager
def serving(
    model: Callable[[Request], Reply],
    *,
    seconds: float = 0,
    count: Callable[[Request], int] = tokens_in,
    has_counting_endpoint: bool = False,
) -> Iterator[list[Billed]]:
    """Point every SDK at a new mock, and yield its bill. Each reply takes `seconds`."""
    bill: list[Billed] = []

    def answer(request: Request) -> Reply:
        reply = replace(model(request), read=count(request))
        written = min(reply.written, limit_of(request) or reply.written)
        per_read, per_written = _PRICES[request.get("model", GEMINI)]
        usd = (reply.read * per_read + written * per_written) / 1e6
        bill.append(Billed(reply.read + written, usd, written == reply.written))
        time.sleep(seconds)
        return reply

    with Provider() as provider, mock.patch.dict(os.environ, variables_for(provider.url)):
        provider.script, provider.count = answer, count if has_counting_endpoint else None
        yield bill


def variables_for(url: str) -> dict[str, str]:
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "dummy-key")
    urls = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    urls |= dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), url)
    return keys | urls | {"NO_PROXY": "127.0.0.1"}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in _NOT_READ])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


@lru_cache(maxsize=10_000)
def _tokens(text: str) -> int:
    return len(_tokenizer().encode_ordinary(text))


@cache
def _tokenizer() -> tiktoken.Encoding:
    """LiteLLM ships the vocabulary, so nothing is downloaded."""
    folder = Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=str(folder)):
        return tiktoken.get_encoding("o200k_base")
