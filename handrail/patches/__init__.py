"""Every change that handrail makes to another library, with one module for each library.

A module here only hooks its library, and its caller supplies the behaviour. Each has a test in
`tests/patches/` that fails when the library changes something that the patch relies on.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar

Hook = TypeVar("Hook")


def once(patch: Callable[[Hook], None]) -> Callable[[Hook], None]:
    """Make `patch` run only once for each hook, even if several turns call it at the same time."""
    cached, lock = cache(patch), threading.Lock()

    @wraps(patch)
    def apply(hook: Hook) -> None:
        with lock:
            cached(hook)

    return apply
