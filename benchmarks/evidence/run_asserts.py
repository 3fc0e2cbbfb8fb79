"""A script that reads `[code, tests]` as JSON, and prints the first failure or `null` as JSON."""

import ast
import json
import os
import resource
import sys
from contextlib import suppress
from typing import Any

_MAX_BYTES, _MAX_CHARACTERS = 2**30, 300


def run(code: str, tests: str) -> str | None:
    names: dict[str, Any] = {"__name__": "fix"}
    line = "The code"
    try:
        exec(code, names)
        for statement in ast.parse(tests).body:
            line = ast.unparse(statement)
            match statement:
                case ast.Assert(ast.Compare(left, [ast.Eq()], [right])):
                    got, wanted = (eval(ast.unparse(side), names) for side in (left, right))
                    if got != wanted:
                        return f"{ast.unparse(left)} returned {got!r}, but must return {wanted!r}"
                case _:
                    exec(line, names)
    except BaseException as error:
        return f"{line} raised {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    with suppress(ValueError):  # macOS may refuse this limit
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    # What the code prints must not mix with the answer.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        failure = run(*json.load(sys.stdin))
        json.dump(failure and failure[:_MAX_CHARACTERS], answer)
