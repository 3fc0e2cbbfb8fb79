"""Formatting text for a terminal. Control characters are escaped, so agents cannot control it."""

import re
from datetime import datetime

from rich.text import Text

from handrail.errors import printable
from handrail.models import Entry, Kind
from handrail.secrets import Secrets

COLOURS = {
    **dict.fromkeys(("accepted", "landed", "done", "taken_up"), "green"),
    **dict.fromkeys(("refused", "stale", "unchanged", "undone"), "yellow"),
    **dict.fromkeys(("notice", "blocked", "held", "escalated"), "yellow"),
    **dict.fromkeys(("ready", "asked", "waiting", "told", "amended"), "cyan"),
    **dict.fromkeys(("phase", "running"), "blue"),
    **dict.fromkeys(("interrupted", "failed", "stopped"), "red"),
}
_MAX_LINE_LENGTH = 300
_MAX_CAUSE_LINES = 5
_NAMES_AN_ERROR = re.compile(
    r"^(?:\[these tests |E  |FAIL|--- FAIL|ERROR|not ok|[✕✗●])|(?:Error|Exception)\b:?(?: |$)"
    r"|\b(?i:error|fatal|panic)(?:\[\w+\]| TS\d+)?:|panicked at|not found|No such file"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNFINISHED_CONTROL = re.compile(r"(?:\x1b(?:\[[0-9;]{0,64})?|\r)\Z")
_NOT_PLAIN = re.compile(r"[^\n\t -~]+")


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(4).splitlines()))


def one_line(text: str) -> str:
    """Shorten text to its first and last lines, which tell most about a command that failed."""
    parts = [line.strip() for line in text.splitlines() if line.strip()]
    joined = " ... ".join([parts[0], parts[-1]]) if len(parts) > 2 else " ".join(parts)
    shortened = joined[: _MAX_LINE_LENGTH - 3] + "..." if joined[_MAX_LINE_LENGTH:] else joined
    return printable(shortened)


def cause_lines(text: str) -> list[str]:
    """Return a failure's first line, and the last few that name an error, or else its last few."""
    lines = (line.strip() for line in _COLOUR.sub("", text).splitlines())
    first, *rest = list(dict.fromkeys(filter(None, lines))) or [""]
    errors = list(filter(_NAMES_AN_ERROR.search, rest)) if rest[_MAX_CAUSE_LINES:] else []
    return [one_line(line) for line in [first, *(errors or rest)[-_MAX_CAUSE_LINES:]] if line]


def excerpt(text: str, limit: int) -> str:
    """Shorten text to its start and its end, because a test runner prints its summary last."""
    if len(text) <= limit:
        return text
    start, end = text[: limit // 2], text[-limit // 2 :]
    return f"{start}\n[{len(text) - limit:,} characters left out]\n{end}"


def entry_line(entry: Entry, time: datetime | None = None, *, with_subject: bool = True) -> Text:
    """Format a ledger entry as one line. A stop's reason is not cut short if it is one line."""
    in_full = entry.kind == Kind.STOPPED and "\n" not in entry.reason
    return Text.assemble(
        (f"{time.astimezone():%Y-%m-%d %H:%M:%S} " if time else "", "dim"),
        (f"{entry.step:>4} ", "dim"),
        (f"{entry.kind:<11}", COLOURS.get(entry.kind, "")),
        (f"{entry.subject}: " if entry.subject and with_subject else "", "bold"),
        printable(entry.reason) if in_full else one_line(entry.reason),
    )


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "min"), (rest if minutes < 60 else 0, "s")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def split_safe(text: str, secrets: Secrets) -> tuple[str, str]:
    """Split streamed output into a part that is safe to show, and an end that must wait."""
    text = _COLOUR.sub("", text)  # first, because a colour code inside a key would disguise it
    cut = found.start() if (found := _UNFINISHED_CONTROL.search(text)) else len(text)
    safe, pending = secrets.hidden_so_far(text[:cut])
    return safe, pending + text[cut:]


def escape_controls(output: str) -> str:
    """Escape every control character except tabs and line ends, which become newlines."""
    return _NOT_PLAIN.sub(lambda found: printable(found[0]), re.sub(r"\r\n?", "\n", output))
