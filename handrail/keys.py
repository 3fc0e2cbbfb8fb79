"""The keys that this process knows of, so that none is written down when an agent prints one."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

_CERTAIN = re.compile(r"(API_?|ACCESS_|SECRET_|PRIVATE_)KEY$|(TOKEN|SECRET|PASSWORD|PASSWD)$", re.I)
_LIKELY = re.compile(r"(KEY|CREDENTIALS?|_PAT|_AUTH)$", re.I)
URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_SHORTEST, _LONG = 8, 20
_ANY_PASSWORD = re.compile(r"(:/+[^/\s:@]*:)\S+(?=@)|(password=)[^&\s]+", re.I)

_urls: dict[str, tuple[str, Sequence[str]]] = {}


def remember(name: str, url: str, passwords: Sequence[str]) -> None:
    """The whole URL is hidden too, which covers a password that is too ordinary to hide."""
    if passwords:
        _urls[url] = name, passwords


def without_login(url: str) -> str:
    """Over HTTP, a token may stand where the user's name does."""
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)


def without_passwords(text: str) -> str:
    """For a message that may repeat what was typed, however wrongly."""
    return _ANY_PASSWORD.sub(r"\1\2***", text)


class Keys:
    """Those in the environment, those that the `models` were given, and the databases'."""

    def __init__(self, models: Iterable[object] = ()) -> None:
        self._names: dict[str, str] = {}
        for model in models:
            for name, value in getattr(getattr(model, "bound", model), "__dict__", {}).items():
                if hasattr(value, "get_secret_value"):
                    self._add(name, str(value.get_secret_value()))
        for name, value in os.environ.items():
            if _CERTAIN.search(name) or (_LIKELY.search(name) and len(value) >= _LONG):
                self._add(name, value.strip())
            elif password := URL_PASSWORD.search(value):
                self._add(name, password[1])
        for url, (name, passwords) in list(_urls.items()):
            for secret in (url, *passwords):
                self._add(name, secret)
        self._names = dict(sorted(self._names.items(), key=lambda item: -len(item[0])))

    def found_in(self, value: Any) -> str | None:
        """The name of a key that is somewhere in this JSON value."""
        if isinstance(value, str):
            return next((name for key, name in self._names.items() if key in value), None)
        if not self._names or not isinstance(value, dict | list):
            return None
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, map(self.found_in, parts)), None)

    def hidden_in(self, value: Any) -> Any:
        """The JSON value, with `[NAME]` in the place of each key."""
        if isinstance(value, dict):
            return {self.hidden_in(name): self.hidden_in(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.hidden_in(item) for item in value]
        for key, name in self._names.items() if isinstance(value, str) else ():
            value = value.replace(key, f"[{name}]")
        return value

    def hidden_so_far(self, text: str) -> tuple[str, str]:
        """For text that is still coming: what is safe to show, and an end that may begin a key."""
        text = self.hidden_in(text)
        starts = (key[:end] for key in self._names for end in range(1, len(key)))
        sure = len(text) - max(map(len, filter(text.endswith, starts)), default=0)
        return text[:sure], text[sure:]

    def _add(self, name: str, key: str) -> None:
        # Hiding a password such as "postgres", or a key's path, would garble honest work.
        is_ordinary = (key.isalpha() and len(key) < _LONG) or key.startswith(("/", "~/"))
        if len(key) >= _SHORTEST and not is_ordinary:
            self._names[key] = name
