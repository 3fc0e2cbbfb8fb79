"""A task's check: a shell command, or a Python function.

A run stores only a function's name. Nothing here imports a module or calls the function, so reading
a stored run executes nothing.
"""

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, ValidationError, field_validator

from handrail.errors import InputError
from handrail.models.base import Name, Text, UserRecord, explain

CheckFunction = Callable[..., object]


class PythonCheck(UserRecord):
    """A check that is a Python function. It returns None to pass the work, or else feedback."""

    python: Name
    """The function, as `package.module:function`."""
    _function: CheckFunction | None = PrivateAttr(default=None)

    @field_validator("python")
    @classmethod
    def _require_both_parts(cls, name: str) -> str:
        if not re.fullmatch(r"[^:]+:[^:]+", name):
            raise ValueError(f"{name!r} must have the form package.module:function")
        return name

    @classmethod
    def of(cls, function: CheckFunction, name: str | None = None) -> Self:
        """Wrap a function. Raise `InputError` if it does not take a check's arguments."""
        check = cls(python=name or _name_of(function))
        try:
            positional, named = arguments_for(function, None, Path())
            inspect.signature(function).bind(*positional, **named)
        except (TypeError, ValueError):
            raise InputError(
                f"the check {check} must be a function of `(output)` or `(output, workdir)`"
            ) from None
        check._function = function
        return check

    @property
    def function(self) -> CheckFunction | None:
        """The function, or None if this check was read from a stored run."""
        return self._function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonCheck) and self.python == other.python

    def __hash__(self) -> int:
        return hash(self.python)

    def __str__(self) -> str:
        return self.python


def takes_workdir(function: CheckFunction) -> bool:
    return "workdir" in inspect.signature(function).parameters


def arguments_for(
    function: CheckFunction, output: Any, workdir: Path
) -> tuple[list[Any], dict[str, Path]]:
    """Return the positional and the named arguments to call a check with."""
    names = list(inspect.signature(function).parameters)
    positional = [] if names[:1] == ["workdir"] else [output]
    return positional, {"workdir": workdir} if "workdir" in names else {}


def already_imported(name: str) -> CheckFunction | None:
    """Return the function with this name, if its module has been imported."""
    module_name, _, path = name.partition(":")
    module = sys.modules.get("__main__" if module_name == _name_of_main() else module_name)
    first, *rest = path.split(".")
    # A module's own `__getattr__` may import other modules, so it is not asked.
    top = getattr(module, "__dict__", {}).get(first)
    found = reduce(lambda owner, part: getattr(owner, part, None), rest, top)
    return found if callable(found) else None


def _name_of(function: CheckFunction) -> str:
    """Name a function. The name has `<...>` in it if it would not lead to this very function."""
    inner = function.func if isinstance(function, partial) else function
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = getattr(named, "__module__", None)
    name = f"{_name_of_main() if module == '__main__' else module}:{named.__qualname__}"
    if "<" in name or already_imported(name) == function:
        return name
    return f"{name.replace(':', ':<')}>"


def _name_of_main() -> str:
    """Return the name under which another program, such as a worker, would import this script."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return Path(getattr(main, "__file__", None) or "__main__").stem


def _as_check(given: Any) -> Any:
    if isinstance(given, dict):
        try:
            return PythonCheck.model_validate(given)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
    return PythonCheck.of(given) if callable(given) else given


Check = Annotated[Text | PythonCheck | None, BeforeValidator(_as_check)]
