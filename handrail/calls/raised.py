"""Record the exception that a model call raised, so that a rerun can raise one like it."""

import json
import re
import sys
from contextlib import suppress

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
    for module, name in fields["classes"]:
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and issubclass(base, Exception):
            # Each class has arguments of its own, so it is made without its `__init__`.
            with suppress(TypeError):
                kind = type(fields["classes"][0][1], (base,), {"__str__": Exception.__str__})
                error: Exception = base.__new__(kind)
                error.args = (fields["message"],)
                vars(error).update(fields["attributes"])
                return error
    return Exception(fields["message"])
