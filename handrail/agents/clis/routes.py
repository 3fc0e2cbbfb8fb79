"""Where a coding CLI's model calls go and who pays for them, according to the user's settings.

Settings in a repository are never followed: an agent could write them, and so get the key.
"""

import os
import subprocess
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from handrail.errors import InputError
from handrail.models import CodingCli, Json, Limits, Role

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SECONDS_TO_ANSWER = 30


@dataclass(frozen=True)
class Route:
    """The way from the gateway to a CLI's provider."""

    payer: str
    """Who pays, in words for the plan."""
    upstream: str
    variable: str | None = None
    """The variable in which the CLI gets the turn's token, in place of `key`."""
    key: str | None = field(default=None, repr=False)
    """None if the CLI sends a credential of its own, such as its login."""
    is_login: bool = False
    takes_limit: bool = True
    """Whether the provider accepts an output limit."""


@dataclass(frozen=True)
class Escape:
    """Says that a CLI's model calls cannot go through the gateway."""

    cause: str
    advice: str
    payer: str = "the provider in its own settings"

    def refuse_under_cap(self, role: Role, limits: Limits) -> None:
        if limits.max_tokens or limits.caps_dollars_of(role.id):
            raise InputError(
                f"role {role.id!r} cannot be held to its cap, because {self.cause}. "
                f"{self.advice}, or run it with no cap on tokens or dollars"
            )


def choose(
    role: Role, cli: CodingCli, login: Route | None, key: Route | None, *, prefers_key: bool
) -> Route | None:
    """Choose between a CLI's login and a key. Raise `InputError` if `pays` names what is absent."""
    if cli.pays == "login" and not login:
        raise InputError(
            f"role {role.id!r} is to be paid by a login, but {cli.name} is not logged in, or its "
            'settings do not use the login. Log in, or choose "key"'
        )
    if cli.pays == "key" and not key:
        variable = "OPENAI_API_KEY" if cli.name == "codex" else "ANTHROPIC_API_KEY"
        raise InputError(
            f"role {role.id!r} is to be paid by a key, but none is set. "
            f'Set {variable}, or choose "login"'
        )
    if cli.pays:
        return login if cli.pays == "login" else key
    return key or login if prefers_key else login or key


def is_third_party(url: str, own_urls: Collection[str]) -> bool:
    """Return whether `url` is neither the maker's nor on this machine, so no place for a login."""
    return urlsplit(url).hostname not in (*_LOOPBACK, *(urlsplit(u).hostname for u in own_urls))


def ask(argv: Sequence[str], without: Collection[str]) -> str:
    """Return what a CLI prints about its login, or "" if it fails. Only it can read a keychain."""
    variables = {name: value for name, value in os.environ.items() if name not in without}
    try:
        ran = subprocess.run(
            argv,
            env=variables,
            input="",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if ran.returncode else ran.stdout + ran.stderr


def read_settings(path: Path, parse: Callable[[str], object]) -> Json:
    """Return the table in a settings file. If the file is not valid, the CLI will say so."""
    try:
        settings = parse(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def table(settings: Json, name: str) -> Json:
    return found if isinstance(found := settings.get(name), dict) else {}


def home_of(variable: str, default: str) -> Path:
    # `Path.expanduser` raises where there is no home.
    return Path(os.environ.get(variable) or os.path.expanduser(default))  # noqa: PTH111


def take_option(args: Sequence[str], *names: str) -> tuple[str | None, list[str]]:
    """Return the last value of a command-line option, and the other arguments."""
    value, others, words = None, [], iter(args)
    for word in words:
        name, equals, attached = word.partition("=")
        if name in names:
            value = attached if equals else next(words, None)
        elif word[:2] in names:  # as in `-pwork`
            value = word[2:]
        else:
            others.append(word)
    return value, others
