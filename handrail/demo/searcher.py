"""A command agent that uses no model: it tries small edits until the task's check passes.

Use it on any Python project: `command = ["python", "-m", "handrail.demo.searcher"]`.
"""

import ast
import copy
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

_OPERATORS: list[tuple[type[ast.AST], ...]] = [
    (ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.In, ast.NotIn),
    (ast.Is, ast.IsNot),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div, ast.FloorDiv),
    (ast.And, ast.Or),
]
_OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}


def search(handoff: dict[str, Any]) -> dict[str, Any]:
    if not (check := handoff["check"]):
        return {"kind": "failed", "reason": "the task has no check to search against"}
    cpu_before = _children_cpu()
    passed, report = _run(check, cpu_seconds=600)
    if passed:
        return {"kind": "done", "output": "The check already passes."}
    # An edit can make a loop endless. Limit CPU time, which a busy machine does not use up.
    cpu_limit = int(2 + 5 * (_children_cpu() - cpu_before))
    tries = 0
    for path in sorted({file for glob in handoff["writes"] for file in _python_files(glob)}):
        source = path.read_bytes()
        # First try the functions that the check's output mentions.
        for edit in sorted(_edits(source), key=lambda edit: not _mentions(report, edit.function)):
            tries += 1
            path.write_bytes(edit.apply(source))
            if _run(check, cpu_limit)[0]:
                found = f"{path}:{edit.line} is now `{edit.text}`, found on try {tries}."
                return {"kind": "done", "output": found}
        path.write_bytes(source)
    return {"kind": "failed", "reason": f"none of {tries} small edits makes the check pass"}


def _python_files(glob: str) -> Iterator[Path]:
    """Yield the Python files that a glob covers. A folder covers everything below it."""
    for found in Path().glob(glob):
        if found.is_dir():
            yield from found.rglob("*.py")
        elif found.suffix == ".py":
            yield found


def _mentions(report: str, function: str) -> bool:
    return re.search(rf"(?<![a-zA-Z]){re.escape(function)}(?![a-zA-Z])", report) is not None


def _children_cpu() -> float:
    used = os.times()
    return used.children_user + used.children_system


def _run(check: str, cpu_seconds: int) -> tuple[bool, str]:
    # Python checks cached bytecode by the source's size and mtime, so it would miss quick edits.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    limited = f"ulimit -t {cpu_seconds}\n{check}"
    with TemporaryFile() as output:
        ran = subprocess.run(["/bin/sh", "-c", limited], stdout=output, stderr=output, env=env)
        output.seek(0)
        return ran.returncode == 0, output.read(1_000_000).decode(errors="replace")


class Edit(NamedTuple):
    """Replaces the expression between two byte offsets, so that comments and layout stay."""

    function: str
    line: int
    start: int
    end: int
    text: str

    def apply(self, source: bytes) -> bytes:
        return source[: self.start] + self.text.encode() + source[self.end :]


def _edits(source: bytes) -> list[Edit]:
    """Return every edit to try inside a function, in source order."""
    starts = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    found: dict[tuple[int, int, str], Edit] = {}
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        for node in ast.walk(function):
            if isinstance(node, ast.expr) and node.end_lineno and node.end_col_offset:
                start = starts[node.lineno - 1] + node.col_offset
                end = starts[node.end_lineno - 1] + node.end_col_offset
                for text in map(ast.unparse, _variants(node)):
                    edit = Edit(function.name, node.lineno, start, end, text)
                    found.setdefault((start, end, text), edit)
    return sorted(found.values(), key=lambda edit: edit.start)


def _variants(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.Compare(ops=operators):
            for index, old in enumerate(operators):
                for other in _similar_operators(old):
                    yield _replace(node, ops=[*operators[:index], other, *operators[index + 1 :]])
        case ast.BinOp(op=operator) | ast.BoolOp(op=operator):
            yield from (_replace(node, op=other) for other in _similar_operators(operator))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Name(id=name, ctx=ast.Load()) if name in _OPPOSITES:
            yield ast.Name(_OPPOSITES[name])


def _similar_operators(operator: ast.AST) -> list[ast.AST]:
    similar = next((group for group in _OPERATORS if type(operator) in group), ())
    return [kind() for kind in similar if kind is not type(operator)]


def _replace(node: ast.expr, **fields: object) -> ast.expr:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


if __name__ == "__main__":
    print(json.dumps(search(json.load(sys.stdin)["handoff"])))
