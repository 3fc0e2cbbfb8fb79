"""Find API keys and passwords, so that none is stored or shown when an agent prints one.

Here a "key" is any secret value. It is recognised by its name or by its form, in the environment,
in a settings file or in a chat model's fields.
"""

import io
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from mmap import mmap
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_ANY_PASSWORD = re.compile(r"(:/+[^/\s:@]*:)\S+(?=@)|(password=)[^&\s]+", re.I)

# These are matched against a name's words, as in `DB_PASS` or `AUTH_TOKEN` for `authToken`.
_PASSWORD = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|(?<!BY)(?<!COM)PASS|_PWD|_PW)S?\d*(_|$)")
_CERTAINLY_SECRET = re.compile(r"(SECRET|TOKEN|(API|ACCESS|PRIVATE|SECRET)_?KEY)S?(_BASE|_?\d+)?$")
_LIKELY_SECRET = re.compile(
    r"(SECRET|TOKEN|KEY|CREDENTIAL|(\b|_)(CRED|PAT|AUTH|JWT|BEARER|COOKIE|SALT))S?\d*(_|$)"
)
_ADDRESS = re.compile(r"WEBHOOK|(\b|_)(HOOK|DSN)(_|$)")
_NOT_SECRET = re.compile(
    r"_(FILE|PATH|DIR|SOCK|URL|URI|ENDPOINT|HOST|DOMAIN|(?<!SECRET_)ID|ARN|NAME|USER|USERNAME|EMAIL|TYPE"
    r"|HEADER|PREFIX|ALGORITHM|METHOD|BACKEND|PROVIDER|MODEL|COMMAND|CMD|TTL|EXPIRY|EXPIRES_AT)$"
    r"|(\b|_)(PUBLIC|PUBLISHABLE)_"
)
_BY_FORM = re.compile(
    rf"{URL_PASSWORD.pattern}"
    r"|://[^/\s:@]*:((?!\d+/)[^\s@]+)@"
    r"|https?://([\w-]{20,})@"
    r"|(?:Bearer|Basic)(?: |%20)([\w.~+/=-]{16,})"
    r"|(?i:(?:password|pwd|token|secret|key|sig)=)([^&;\s'\"]*\d[^&;\s'\"]*)"
    r"|\b((?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abps]-|hf_|AIza)[\w-]{20,})"
    r"|(?s:(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----.*?-----END [A-Z ]*-----))"
)
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?(?:[ \t]*[:=]|(?<=password) )[ \t]*"""
    r"""(?:"([^"\n]*)"|'([^'\n]*)'|([^\s"'()\[\]{}]+)(?!\S))"""
)
_SHORTEST, _LONGEST_WORD, _LONG = 8, 12, 20
_MAX_FILE_BYTES = 1_000_000

Named = tuple[str, str]

_remembered: dict[str, str] = {}
"""The name of each key that was found outside the environment, by the key's value."""


def remember(name: str, url: str, passwords: Sequence[str]) -> None:
    """Treat the passwords as keys, and the whole URL too, in case one is too common to hide."""
    if passwords:
        _remembered.update(dict.fromkeys([url, *passwords], name))


def remember_files(files: Iterable[Path]) -> None:
    """Find and remember the keys in settings files, such as `.env`."""
    for file in files:
        with suppress(OSError):
            if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                text = file.read_text(encoding="utf-8-sig", errors="replace")
                _remembered.update({key: name for name, key in _find_in_file(file.name, text)})


def without_login(url: str) -> str:
    """Remove the whole login from an HTTP URL, since even the user name may be a token."""
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)


def without_passwords(text: str) -> str:
    """Hide the passwords in a message that may quote a URL, even a malformed one."""
    return _ANY_PASSWORD.sub(r"\1\2***", text)


class Secrets:
    """The keys in the environment, those remembered, and `keys`. It remembers those of `models`."""

    def __init__(self, models: Iterable[object] = (), keys: Iterable[str] = ()) -> None:
        for model in models:
            for name, value in getattr(getattr(model, "bound", model), "__dict__", {}).items():
                if hasattr(value, "get_secret_value"):
                    _remembered[str(value.get_secret_value())] = name
        found = [("key", key) for key in keys]
        found += [(name, key) for key, name in _remembered.copy().items()]
        for name, value in os.environ.items():
            found += _find(name, value)
        names = {form: name for name, key in found if _is_distinctive(key) for form in _forms(key)}
        self._names = dict(sorted(names.items(), key=lambda item: -len(item[0])))

    def found_in(self, value: Any) -> str | None:
        """Return the name of a key that is somewhere in this JSON value, or None."""
        if isinstance(value, str):
            return next((name for key, name in self._names.items() if key in value), None)
        if not self._names or not isinstance(value, dict | list):
            return None
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, map(self.found_in, parts)), None)

    def all_in(self, text: str) -> dict[str, str]:
        """Return the keys that are in the text, each with its name."""
        return {key: name for key, name in self._names.items() if key in text}

    def redact(self, value: Any) -> Any:
        """Return the JSON value, with `[NAME]` in place of each key."""
        if isinstance(value, dict):
            return {self.redact(name): self.redact(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.redact(item) for item in value]
        for key, name in self._names.items() if isinstance(value, str) else ():
            value = value.replace(key, f"[{name}]")
        return value

    def hidden_so_far(self, text: str) -> tuple[str, str]:
        """Split unfinished text into a safe part to show, and a tail that may begin a key."""
        text = self.redact(text)
        starts = (key[:end] for key in self._names for end in range(1, len(key)))
        safe = len(text) - max(map(len, filter(text.endswith, starts)), default=0)
        return text[:safe], text[safe:]

    def around(self, output: mmap, cut: int) -> tuple[int, int]:
        """Return the nearest offsets before and after `cut` that are not inside a key."""
        before = after = cut
        for key in map(os.fsencode, self._names):
            at = output.find(key, max(cut - len(key) + 1, 0), cut + len(key) - 1)
            if at >= 0:
                before, after = min(before, at), max(after, at + len(key))
        return before, after


@lru_cache(maxsize=1024)
def _find(name: str, value: str) -> list[Named]:
    value = value.strip()
    if value.startswith("{"):  # such as a service account, most of which is not secret
        with suppress(ValueError, RecursionError):
            settings = json.loads(value)
            inner = [key for _, key in _find_in_json(settings)]
            # If no inner name marks a key, judge every inner value by the outer name.
            whole = [key for _, key in _find_in_json([*settings.values()], name)]
            return [(name, key) for key in inner or whole]
    by_form = [match[match.lastindex or 0] for match in _BY_FORM.finditer(value)]
    named = [each for each in {value, *re.split(r",\s*", value)} if _has_secret_name(name, each)]
    keys = [*by_form, *map(unquote, by_form), *named]
    return [(name, key) for key in keys if _is_distinctive(key)]


def _find_in_json(value: Any, name: str = "") -> Iterator[Named]:
    if isinstance(value, str):
        yield from _find(name, value)
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from _find_in_json(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _find_in_json(item, name)


def _find_in_file(name: str, text: str) -> Iterator[Named]:
    """Yield the keys in a file. If a key is yielded twice, the later name is the better one."""
    from dotenv.parser import parse_stream  # not at the top: most runs have no such file

    is_bare = len(text.split()) == 1 and "=" not in text.strip().rstrip("=")  # as `master.key` is
    yield from ((name, key) for _, key in _find(name if is_bare else "", text))
    for setting in _SETTING.finditer(text):
        yield from _find(setting[1], setting[setting.lastindex or 0])
    for binding in parse_stream(io.StringIO(text)) if "env" in name else ():
        yield from _find(binding.key or "", binding.value or "")


def _has_secret_name(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).upper()
    if _ADDRESS.search(words) and re.match(r"https?://[^/]+/.*\d", value):
        return True
    if _NOT_SECRET.search(words) or _is_path(value) or re.match(r"\$\{|https?://", value):
        return False
    if _PASSWORD.search(words):
        return True
    # `MAX_TOKEN` is a number, and `CACHE_KEY` a label.
    if re.fullmatch(r"[\d.,_]+", value) and len(value) < _LONG:
        return False
    is_long = len(value) >= _LONG
    return bool(_CERTAINLY_SECRET.search(words) or (is_long and _LIKELY_SECRET.search(words)))


def _is_path(value: str) -> bool:
    # A key may start with a slash too, so an absolute path must begin with a real folder.
    if re.fullmatch(r"[\w./-]+\.(json|pem|key|p12|pfx|crt|txt|ya?ml|toml)", value):
        return True
    top = re.match(r"~/|\.\.?/|/[^/\n]+/", value)
    return bool(top and (top[0][0] != "/" or os.path.isdir(top[0])))  # noqa: PTH112


def _is_distinctive(key: str) -> bool:
    """Return whether the key can be hidden. Hiding a word like "postgres" would garble text."""
    is_word = key.isalpha() and len(key) <= _LONGEST_WORD and (key[1:].islower() or key.isupper())
    return len(key) >= _SHORTEST and not is_word


@lru_cache(maxsize=1024)
def _forms(key: str) -> set[str]:
    """Return the forms in which the key may be printed: plain, encoded, or line by line."""
    lines = [line.strip() for line in re.split(r"\n|\\n", key)]
    whole_groups = (raw := os.fsencode(key))[: len(raw) // 3 * 3]
    encoded = [json.dumps(key)[1:-1], quote(raw, safe=""), b64encode(whole_groups).decode()]
    own = [line for line in lines if len(line) >= _LONGEST_WORD and not line.startswith("-----")]
    return {key, *encoded, *own}
