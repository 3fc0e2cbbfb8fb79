"""Record OpenTelemetry spans. Nothing is imported unless the program set up a tracer provider."""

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
    """Open a span, and yield a function that adds attributes. Never add user or agent text."""
    if not is_on():
        yield lambda more: None
        return
    from opentelemetry import trace

    with trace.get_tracer("handrail").start_as_current_span(
        name,
        attributes=_without_none(attributes),
        record_exception=False,
        set_status_on_exception=False,
    ) as opened:

        def set_attributes(more: Attributes) -> None:
            opened.set_attributes(_without_none(more))
            if more.get("error.type"):
                opened.set_status(trace.StatusCode.ERROR)

        try:
            yield set_attributes
        except BaseException as error:
            set_attributes({"error.type": type(error).__name__})
            raise


def add_client_span(name: str, attributes: Attributes, began: float, parent: Any) -> None:
    """Add the span of a request that began at `time.time()` equal to `began`, and has ended."""
    from opentelemetry import trace

    tracer, kind, given = (
        trace.get_tracer("handrail"),
        trace.SpanKind.CLIENT,
        _without_none(attributes),
    )
    opened = tracer.start_span(name, parent, kind, given, start_time=int(began * 1e9))
    if "error.type" in given:
        opened.set_status(trace.StatusCode.ERROR)
    opened.end()


def current() -> object:
    """Return the trace context, to pass to `attach` in another thread."""
    return sys.modules["opentelemetry.context"].get_current() if is_on() else None


def attach(context: object) -> None:
    """Make `context` the parent of all later spans in this thread or task."""
    if context is not None:
        sys.modules["opentelemetry.context"].attach(context)


def carrier() -> dict[str, str]:
    """Return the trace context as text, to pass to `carried` in another process."""
    fields: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(fields)
    return fields


def carried(fields: dict[str, str]) -> object:
    """Return the trace context that `carrier` turned into text."""
    if not is_on():
        return None
    from opentelemetry import propagate

    return propagate.extract(fields)


def _without_none(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
