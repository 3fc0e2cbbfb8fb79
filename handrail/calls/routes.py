"""The routes that one turn has through the gateway, and the variables that lead a process there."""

import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import urlsplit

from handrail.budget import Reservation, enclosing_reservations, is_reserved

TOKEN_PREFIX = "handrail-"
_SHORTEST_KEY = 8  # a shorter one is a placeholder for a local server, and may be in any text


class Provider(NamedTuple):
    keys: tuple[str, ...]
    """The variables that may hold its key."""
    urls: Mapping[str, str]
    """The variables that clients read its address from, each with its default."""
    program: str | None = None
    """A coding agent that uses this provider even with no key, through its own login."""


def _same_url(url: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, url)


_ANTHROPIC = "https://api.anthropic.com"
_GEMINI = "https://generativelanguage.googleapis.com"
PROVIDERS = (
    Provider(
        ("OPENAI_API_KEY", "CODEX_API_KEY"),
        _same_url("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    ),
    Provider(
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        _same_url(_ANTHROPIC, "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        program="claude",
    ),
    Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        {"GOOGLE_GEMINI_BASE_URL": _GEMINI, "GEMINI_API_BASE": f"{_GEMINI}/v1beta"},
    ),
    Provider(
        ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        _same_url("", "AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
    ),
    Provider(("OPENROUTER_API_KEY",), {"OPENROUTER_API_BASE": "https://openrouter.ai/api/v1"}),
    Provider(("DEEPSEEK_API_KEY",), {"DEEPSEEK_API_BASE": "https://api.deepseek.com/beta"}),
    Provider(("GROQ_API_KEY",), {"GROQ_API_BASE": "https://api.groq.com/openai/v1"}),
    Provider(("MISTRAL_API_KEY",), {"MISTRAL_API_BASE": "https://api.mistral.ai/v1"}),
    Provider(("XAI_API_KEY",), {"XAI_API_BASE": "https://api.x.ai/v1"}),
)


@dataclass(frozen=True)
class Route:
    """A server that the user's settings name."""

    origin: str
    """Its scheme, host and port."""
    keys: Mapping[str, str]
    """The real keys, by the text that the process sends in their place."""
    takes_limit: bool
    reservations: tuple[Reservation, ...]
    """The agent's own reservations that the process was started in."""

    @property
    def is_prepaid(self) -> bool:
        return is_reserved(self.reservations)

    def with_keys(self, text: str) -> str:
        """Return the text with the real keys in place of their stand-ins."""
        for stand_in in sorted(self.keys, key=len, reverse=True):  # one may begin with another
            text = text.replace(stand_in, self.keys[stand_in])
        return text

    def without_keys(self, text: str) -> str:
        for stand_in, key in self.keys.items():
            if len(key) >= _SHORTEST_KEY:
                text = text.replace(key, stand_in)
        return text

    def url_of(self, path: str) -> str:
        # Vercel's AI SDK, which opencode uses, expects "/v1" in any address but Anthropic's own.
        lacks_version = self.origin == _ANTHROPIC and path.startswith("/messages")
        return self.origin + "/v1" * lacks_version + path


class Routes:
    """The servers that the processes of one turn can reach with its token."""

    def __init__(
        self, open_gateway: Callable[["Routes"], str], is_gateway: Callable[[str], bool]
    ) -> None:
        """`open_gateway` lets the token in, and returns the gateway's URL."""
        self._is_gateway = is_gateway
        self.token = TOKEN_PREFIX + secrets.token_hex(16)
        self.routes: list[Route] = []
        self._open_gateway, self._url, self._lock = open_gateway, "", threading.Lock()

    def address_of(self, url: str, keys: Mapping[str, str], takes_limit: bool = True) -> str:
        """Return the gateway's URL for this one. It keeps the path, which some clients look at."""
        parts = urlsplit(url.strip())
        origin = f"{parts.scheme}://{parts.netloc}"
        route = Route(origin, keys, takes_limit, enclosing_reservations.get())
        with self._lock:
            self._url = self._url or self._open_gateway(self)
            if route not in self.routes:
                self.routes.append(route)
        return f"{self._url}/{self.token}/{self.routes.index(route)}{parts.path}"

    def variables(self, environment: Mapping[str, str], program: str) -> dict[str, str]:
        """Return the changes to an environment, for each provider that it has settings for.

        The others are left alone: a program that loads a `.env` file of its own would keep our
        address, and so send its key to a server that nobody had named.
        """
        changes: dict[str, str] = {}
        for provider in PROVIDERS:
            keys = {
                name: environment[name].strip() for name in provider.keys if environment.get(name)
            }
            urls = {name: environment[name] for name in provider.urls if environment.get(name)}
            is_routed = any(self._is_gateway(url) for url in urls.values())
            if is_routed or not (keys or urls or PurePath(program).name == provider.program):
                continue
            stand_ins = {key: f"{self.token}{n or ''}" for n, key in enumerate({*keys.values()})}
            changes |= {name: stand_ins[key] for name, key in keys.items()}
            real = {stand_in: key for key, stand_in in stand_ins.items()}
            for name in provider.urls:
                if url := urls.get(name) or _url_like(provider, name, urls):
                    changes[name] = self.address_of(url, real)
        return changes | (_bypassing_proxy(environment) if self.routes else {})


def _bypassing_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep a proxy out of the way to the gateway, if one is set."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        return {}
    listed = environment.get("no_proxy") or environment.get("NO_PROXY")
    wider = listed if listed == "*" else f"{listed or 'localhost'},127.0.0.1"
    return dict.fromkeys(("no_proxy", "NO_PROXY"), wider)


def _url_like(provider: Provider, name: str, given: Mapping[str, str]) -> str:
    """Return the URL for an unset variable: the server that another one names, or the default."""
    if not given:
        return provider.urls[name]
    other, url = next(iter(given.items()))
    their_path, our_path = (urlsplit(provider.urls[each]).path for each in (other, name))
    return url if their_path == our_path else url.rstrip("/").removesuffix(their_path) + our_path
