"""The errors that handrail raises, and helpers for messages. A reached cap gives a `Result`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import takewhile

_MAX_CHARACTERS = 300
_MAX_NAMES = 40


class InputError(ValueError):
    """The goal, team, spec or arguments cannot work as given. The message says what to change.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt.")])
        >>> team.run(Goal(id="g", tasks=[Task(id="t", role="writter")]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        handrail.errors.InputError: ...unknown role 'writter'; did you mean 'writer'?...
    """


class RunBusy(InputError):
    """Another process or thread is driving the run. Wait for it to end, or stop it.

    Example:
        >>> from handrail import Goal, Role, RunBusy, Task, Team
        >>> def write(turn):
        ...     try:
        ...         run.step()  # this turn is itself a part of `run.finish()`
        ...     except RunBusy:
        ...         return "busy"
        >>> run = Team([Role(id="writer", agent=write)]).start(Goal(id="g", tasks=[Task(id="t")]))
        >>> run.finish().tasks["t"].output
        'busy'
    """


class Unavailable(InputError):
    """The executor cannot be reached or used. The run is stored, and can be resumed."""


class RunStopped(Exception):
    """The run was stopped before its first turn, so it has no result yet. It can be resumed.

    Example:
        >>> from handrail import RunStopped
        >>> def finish_unless_stopped(run):
        ...     try:
        ...         return run.finish()
        ...     except RunStopped:
        ...         print(f"Resume {run.run_id} later.")
    """


class StorageError(Exception):
    """The database is full, locked or damaged. The operation that failed changed nothing in it.

    Example:
        >>> from handrail import StorageError
        >>> def resume_if_readable(team, run_id):
        ...     try:
        ...         return team.resume(run_id, "runs.db")
        ...     except StorageError as error:
        ...         print(f"Free some disk space, or restore runs.db: {error}")
    """


class Divergence(Exception):
    """A replay made another decision than the recorded run, or had another request for an agent.

    Args:
        step: The number of the first step that differs.
        field: The dotted name of the value that differs.
        recorded: That value in the recording.
        replayed: That value in the replay.
        about: Text to add to the end of the message.
        failure: If your code failed where the recorded run went on, what it raised.

    Example:
        >>> from handrail import Divergence, Goal, Role, Task, Team
        >>> def team(text):
        ...     return Team([Role(id="writer", agent=lambda turn: "Owls.", instructions=text)])
        >>> _ = team("Be brief.").run(Goal(id="birds", tasks=[Task(id="owls")]), "runs.db", "r1")
        >>> try:
        ...     team("Be thorough.").replay("r1", "runs.db")
        ... except Divergence as error:
        ...     print(error.step, error.field)
        1 roles.writer.instructions
    """

    def __init__(
        self,
        step: int,
        field: str,
        recorded: object,
        replayed: object,
        about: str = "",
        failure: str = "",
    ) -> None:
        super().__init__(step, field, recorded, replayed, about, failure)
        self.step = step
        self.field = field
        self.recorded = recorded
        self.replayed = replayed
        self.about = about
        self.failure = failure

    def __str__(self) -> str:
        if self.failure:
            where = f"step {self.step}, {self.field}: the recorded run went on, but this one failed"
            return f"{where}: {self.failure}{self.about}"
        old, new = _excerpts(repr(self.recorded), repr(self.replayed))
        return f"step {self.step}, {self.field}: recorded {old}, replayed {new}{self.about}"


def _excerpts(*both: str) -> Iterator[str]:
    """Yield each text, shortened if need be to the part around the first difference."""
    shared = sum(takewhile(bool, map(str.__eq__, *both)))
    start = max(shared - _MAX_CHARACTERS // 4, 0) if max(map(len, both)) > _MAX_CHARACTERS else 0
    for text in both:
        end = start + _MAX_CHARACTERS
        yield "..." * bool(start) + text[start:end] + "..." * bool(text[end:])


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Return a message which says that `name` is unknown, and suggests a known name."""
    names = list(known)
    by_folded = {each.casefold(): each for each in names}
    folded = str(name).casefold()
    longer = [each for each in by_folded if folded in each.split("_")]
    if nearest := get_close_matches(folded, by_folded, n=1) or longer:
        return f"unknown {what} {name!r}; did you mean {by_folded[nearest[0]]!r}?"
    if not names:
        return f"unknown {what} {name!r}; there are none"
    more = ", ..." if len(names) > _MAX_NAMES else ""
    return f"unknown {what} {name!r}; choose from {', '.join(names[:_MAX_NAMES])}{more}"


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    """Turn an `ImportError` into an `InputError` that says which extra to install."""
    try:
        yield
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f'this needs an extra: pip install "handrail[{extra}]" ({cause})'
        ) from None


def printable(text: str) -> str:
    """Escape control characters, so that a message cannot send commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")


def plural(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
