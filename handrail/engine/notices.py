"""Send notices to the `notify` URLs. The URLs are secrets, so a message names one by its place."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from handrail import secrets
from handrail.engine import apprise_client
from handrail.errors import InputError, requiring_extra
from handrail.process import Launcher, new_mark
from handrail.threads import POLL_SECONDS, CancelScope, Stopped, spawn

_log = logging.getLogger("handrail")
_VARIABLE = re.compile(r"\A\$(\w+)\Z|\$\{(\w+)\}")
_TOKEN = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{16,}+(?!\.)")
_MENTION = re.compile(r"@(?=\S)|<(?=[!#]|\w+:)")
_MAX_CHARACTERS = 1_800  # Discord takes 2,000


@dataclass(frozen=True)
class Notice:
    title: str
    body: str
    notify_type: Literal["info", "success", "warning", "failure"]


class Targets:
    """The `notify` setting: Apprise URLs, in which `$NAME` or `${NAME}` is from the environment."""

    def __init__(self, given: str | Sequence[str]) -> None:
        listed = [given] if isinstance(given, str) else given
        if not isinstance(listed, Sequence) or not all(isinstance(each, str) for each in listed):
            raise InputError("notify must be an Apprise URL, or a list of them")
        self._given, self._checked = list(listed), set[str]()
        self.urls()  # so that they are hidden from the start

    def urls(self) -> list[str]:
        """Return the URLs with their variables filled in, and treat each as a secret."""
        urls = [_VARIABLE.sub(_value_of, each).strip() for each in self._given]
        for url in urls:
            if (address := url.partition("://")[2]) and not _VARIABLE.search(url):
                passwords = secrets.URL_PASSWORD.findall(url)
                secrets.remember("NOTIFY_URL", url, [url, *passwords, *_TOKEN.findall(address)])
        return urls

    def require_usable(self) -> None:
        """Raise `InputError` if Apprise is missing or cannot read a URL. Nothing is sent."""
        with requiring_extra("notify"):
            if self._given and not find_spec("apprise"):
                raise ImportError("notify is set, and Apprise is not installed")
        for place, url in enumerate(self.urls()):
            names = [one or other for one, other in _VARIABLE.findall(self._given[place])]
            if unset := [name for name in names if not os.environ.get(name)]:
                raise InputError(f"notify[{place}]: the variable {unset[0]} is not set; export it")
            if (
                url not in self._checked
                and _call(url, None, CancelScope()) == apprise_client.BAD_URL
            ):
                raise InputError(
                    f"notify[{place}]: Apprise cannot use this URL, which is not shown as it may "
                    "be secret. `apprise --details` lists each service's form"
                )
            self._checked.add(url)


def _value_of(variable: re.Match[str]) -> str:
    return os.environ.get(variable[1] or variable[2]) or variable[0]


def _call(url: str, notice: Notice | None, cancel_scope: CancelScope) -> int | None:
    argv = [sys.executable, "-P", apprise_client.__file__]
    request = json.dumps([url, notice and asdict(notice)])
    scope = cancel_scope.within(apprise_client.SECONDS)
    return Launcher(new_mark()).run(argv, Path("/"), scope, stdin=request, keep=1_000).exit_code


class Outbox:
    """Sends notices in the background and in order. A slow URL delays no other."""

    def __init__(self, urls: list[str]) -> None:
        self._cancel_scope = CancelScope()
        self._queues = [SimpleQueue[Notice | None]() for _ in urls]
        self._senders: list[Future[None]] = [
            spawn(partial(self._send_all, place, url)) for place, url in enumerate(urls)
        ]

    def put(self, notice: Notice) -> None:
        for queue in self._queues:
            queue.put(notice)

    def close(self, is_interrupted: Callable[[], bool]) -> None:
        """Wait until all is sent or given up, or until `is_interrupted()`."""
        for queue in self._queues:
            queue.put(None)
        try:
            while wait(self._senders, POLL_SECONDS).not_done and not is_interrupted():
                pass
        finally:
            self._cancel_scope.cancel()
            wait(self._senders)

    def _send_all(self, place: int, url: str) -> None:
        queue, is_open = self._queues[place], True
        while is_open:
            batch = [queue.get()]
            while not queue.empty():
                batch.append(queue.get())
            is_open = None not in batch
            if notices := list(filter(None, batch)):
                self._send(place, url, _merged(notices))

    def _send(self, place: int, url: str, notice: Notice) -> None:
        try:
            code = _call(url, notice, self._cancel_scope)
        except (OSError, Stopped):
            code = apprise_client.NOT_SENT
        if code != apprise_client.SENT:
            how = "had no reply in time" if code is None else "could not be sent"
            _log.warning("notify[%s]: the notice %r %s", place, notice.title, how)


def _merged(notices: list[Notice]) -> Notice:
    """Return one notice for all that waited, with no secret, and no mention that a chat obeys."""
    lines = dict.fromkeys(line for each in reversed(notices) for line in each.body.split("\n"))
    body = secrets.Secrets().redact("\n".join(lines))
    body = _MENTION.sub("\\g<0>\N{ZERO WIDTH SPACE}", body)
    return replace(notices[-1], body=body[:_MAX_CHARACTERS] + "..." * bool(body[_MAX_CHARACTERS:]))
