"""Record the exception that a model call raised, so that a rerun can raise one like it."""

import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from handrail.models import Json

_QUERY = re.compile(r'\?[\w-]+=[^\s"\\]*')  # that of a URL may hold a key


def as_response(error: Exception) -> Json:
    """Return the exception's classes, its message, and those of its attributes that are JSON."""
    attributes = {}
    for name, value in vars(error).items():
        with suppress(TypeError, ValueError):
            attributes[name] = json.loads(json.dumps(value))
    classes = [[each.__module__, each.__name__] for each in type(error).__mro__]
    fields = {"message": str(error) or type(error).__name__, "attributes": attributes}
    return {"error": json.loads(_QUERY.sub("", json.dumps(fields))) | {"classes": classes}}


def as_exception(response: Json) -> Exception:
    """Return an exception that the same `except` clauses catch. This imports nothing."""
    fields = response["error"]
    classes = [getattr(sys.modules.get(module), name, None) for module, name in fields["classes"]]
    name, message = fields["classes"][0][1], fields["message"]
    return exception_like(classes, name, message, (message,), fields["attributes"])


def exception_like(
    classes: Iterable[object], name: str, message: str, arguments: tuple[Any, ...], attributes: Json
) -> Exception:
    """Make an exception that prints as `message`, from the first of `classes` that allows it."""
    for base in classes:
        if isinstance(base, type) and issubclass(base, Exception):
            # Each class has arguments of its own, so it is made without its `__init__`.
            with suppress(TypeError, ValueError):
                cls: Any = type(name, (base,), {"__str__": lambda _: message})
                error: Exception = cls.__new__(cls, *arguments)
                error.args = arguments
                vars(error).update(attributes)
                return error
    return Exception(message)
