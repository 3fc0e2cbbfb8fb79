"""Agents' and users' words as inert text: no markup, and nothing that a terminal would obey."""

import re

from rich.text import Text

from handrail.errors import printable
from handrail.models import Entry, Kind
from handrail.secrets import Secrets

COLOURS = {
    "accepted": "green",
    "landed": "green",
    "done": "green",
    "refused": "yellow",
    "stale": "yellow",
    "unchanged": "yellow",
    "undone": "yellow",
    "notice": "yellow",
    "blocked": "yellow",
    "held": "yellow",
    "ready": "cyan",
    "phase": "blue",
    "taken_up": "green",
    "asked": "cyan",
    "running": "blue",
    "interrupted": "red",
    "waiting": "cyan",
    "failed": "red",
    "stopped": "red",
}
_CHARACTERS_A_LINE = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNFINISHED = re.compile(r"(?:\x1b(?:\[[0-9;]{0,64})?|\r)\Z")
_NOT_PLAIN = re.compile(r"[^\n\t -~]+")


def lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(4).splitlines()))


def one_line(text: str) -> str:
    """The first line and the last, where a failed command says what it was and how it ended."""
    said = [line.strip() for line in text.splitlines() if line.strip()]
    joined = " ... ".join([said[0], said[-1]]) if len(said) > 2 else " ".join(said)
    shortened = joined[: _CHARACTERS_A_LINE - 3] + "..." if joined[_CHARACTERS_A_LINE:] else joined
    return printable(shortened)


def entry_line(entry: Entry) -> Text:
    reason = (
        entry.reason
        if entry.kind == Kind.STOPPED and "\n" not in entry.reason
        else one_line(entry.reason)
    )
    return Text.assemble(
        (f"{entry.step:>4} ", "dim"),
        (f"{entry.kind:<11}", COLOURS.get(entry.kind, "")),
        (f"{entry.subject}: " if entry.subject else "", "bold"),
        printable(reason),
    )


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "min"), (rest if minutes < 60 else 0, "s")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def safe_so_far(text: str, keys: Secrets) -> tuple[str, str]:
    """Of output that is still coming: what can be shown, and an end that must wait for more."""
    text = _COLOUR.sub("", text)  # first, or one inside a key would keep that from being found
    cut = found.start() if (found := _UNFINISHED.search(text)) else len(text)
    sure, unsure = keys.hidden_so_far(text[:cut])
    return sure, unsure + text[cut:]


def inert(output: str) -> str:
    return _NOT_PLAIN.sub(lambda found: printable(found[0]), re.sub(r"\r\n?", "\n", output))
