"""Agents' and users' words as inert text: no markup, and nothing that a terminal would obey."""

from rich.text import Text

from handrail.errors import printable
from handrail.state import Entry, Kind

COLOURS = {
    "accepted": "green",
    "landed": "green",
    "done": "green",
    "refused": "yellow",
    "stale": "yellow",
    "undone": "yellow",
    "notice": "yellow",
    "blocked": "yellow",
    "asked": "cyan",
    "waiting": "cyan",
    "failed": "red",
    "stopped": "red",
}
_CHARACTERS_A_LINE = 300


def lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(4).splitlines()))


def one_line(text: str) -> str:
    """The first line and the last, where a failed command says what it was and how it ended."""
    said = [line.strip() for line in text.splitlines() if line.strip()]
    joined = " ... ".join([said[0], said[-1]]) if len(said) > 2 else " ".join(said)
    shortened = joined[: _CHARACTERS_A_LINE - 3] + "..." if joined[_CHARACTERS_A_LINE:] else joined
    return printable(shortened)


def entry_line(entry: Entry) -> Text:
    subject = " ".join(filter(None, [entry.task_id, entry.role and f"({entry.role})"]))
    reason = (
        entry.reason
        if entry.kind == Kind.STOPPED and "\n" not in entry.reason
        else one_line(entry.reason)
    )
    return Text.assemble(
        (f"{entry.step:>4} ", "dim"),
        (f"{entry.kind:<11}", COLOURS.get(entry.kind, "")),
        (f"{subject}: " if subject else "", "bold"),
        printable(reason),
    )
