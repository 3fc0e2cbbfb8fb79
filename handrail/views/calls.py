"""What users read about model calls: `Call` and `Calls`. Notebooks draw each as a conversation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

from handrail.errors import plural, printable
from handrail.models import CallRecord, Usage
from handrail.models.spend import NO_USAGE
from handrail.views.conversation import call_line, reply_rows
from handrail.views.text import one_line


class Call(CallRecord):
    """One call of a model or of a durable function, from `step.calls`.

    Attributes:
        model: The model that was asked for.
        tokens: The tokens that were charged for the call, read and written.
        usd: The dollars that were charged for the call.
        seconds: How long the provider took.
        request: The request as JSON, in the provider's own format.
        response: The reply as JSON. A stream is added up to a whole reply.
        kind: "model" for a call of the agent, or "check" for one of a check or a guard. For
            "function", `request` has `function` and `arguments`, and `response` has `result` or
            `error`.
    """

    def __repr__(self) -> str:
        return f"<Call to {printable(call_line(self))}>"

    def __str__(self) -> str:
        said = (row for row in reply_rows(self) if row.kind != "thinking")
        reply = " ".join(f"{row.name} {row.text}".strip() for row in said)
        return f"{printable(call_line(self))}: {one_line(reply)}".removesuffix(": ")

    def _repr_html_(self) -> str:
        return Calls(lambda: [self])._repr_html_()


class Calls(Sequence[Call]):
    """Model calls, in the order in which they ended. They are read when they are first used."""

    def __init__(self, read: Callable[[], Iterable[CallRecord]] = list) -> None:
        self._read = read

    @cached_property
    def _calls(self) -> list[Call]:
        # A model that `runs_again` only wraps other calls, which have records of their own.
        shown = (each for each in self._read() if each.kind in ("model", "check", "function"))
        return [Call.model_construct(**dict(each)) for each in shown if not each.runs_again]

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self._calls)

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> "Calls": ...
    def __getitem__(self, index: int | slice) -> "Call | Calls":
        return Calls(lambda: self._calls[index]) if isinstance(index, slice) else self._calls[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calls | list) and self._calls == list(other)

    @property
    def summary(self) -> str:
        """How many calls there are, and what they cost."""
        spent = sum((Usage(tokens=call.tokens, usd=call.usd) for call in self), NO_USAGE)
        functions = sum(call.kind == "function" for call in self)
        parts = [plural(len(self) - functions, "model call")]
        parts += [plural(functions, "function call")] if functions else []
        return ", ".join(parts + ([str(spent)] if spent != NO_USAGE else []))

    def __repr__(self) -> str:
        return f"<{self.summary}>"

    def _repr_html_(self) -> str:
        from handrail.views.html import render  # only drawing needs Jinja

        return render("cell.html", what="calls", calls=self)
