"""OpenTelemetry spans, if the program has set up a tracer provider. Otherwise nothing is loaded."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Attributes = dict[str, str | int | float | bool | None]


def is_on() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    provider = trace and hasattr(trace, "get_tracer_provider") and trace.get_tracer_provider()
    return bool(trace and provider and not isinstance(provider, trace.ProxyTracerProvider))


@contextmanager
def span(name: str, attributes: Attributes) -> Iterator[Callable[[Attributes], None]]:
    """Gives a way to add attributes. No span holds text that a user or an agent wrote."""
    if not is_on():
        yield lambda more: None
        return
    from opentelemetry import trace

    with trace.get_tracer("handrail").start_as_current_span(
        name, attributes=_given(attributes), record_exception=False, set_status_on_exception=False
    ) as opened:

        def note(more: Attributes) -> None:
            opened.set_attributes(_given(more))
            if more.get("error.type"):
                opened.set_status(trace.StatusCode.ERROR)

        try:
            yield note
        except BaseException as error:
            note({"error.type": type(error).__name__})
            raise


def current() -> object:
    """What `carry_on` needs, in another thread, to put its spans under the present one."""
    return sys.modules["opentelemetry.context"].get_current() if is_on() else None


def carry_on(context: object) -> None:
    """For the rest of this thread or task."""
    if context is not None:
        sys.modules["opentelemetry.context"].attach(context)


def carrier() -> dict[str, str]:
    """The present span as text, for another process."""
    fields: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(fields)
    return fields


def carried(fields: dict[str, str]) -> object:
    """As `current` would have been, where the `carrier` was made."""
    if not is_on():
        return None
    from opentelemetry import propagate

    return propagate.extract(fields)


def _given(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
