"""The small edits that undo common slips: a wrong operator, an off-by-one, a swapped name."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS: list[tuple[type[ast.AST], ...]] = [
    (ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.In, ast.NotIn),
    (ast.Is, ast.IsNot),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div, ast.FloorDiv),
    (ast.And, ast.Or),
]
_NAMES = {"min": "max", "max": "min", "any": "all", "all": "any"}


@dataclass(frozen=True)
class Edit:
    function: str
    line: int
    start: int
    end: int
    """Byte offsets into the source."""
    text: str

    def applied(self, source: bytes) -> bytes:
        """Only the expression is rewritten, so comments and layout stay."""
        return source[: self.start] + self.text.encode() + source[self.end :]


def edits(source: bytes) -> list[Edit]:
    """Every candidate inside a function, in the order of the source."""
    starts = [0]
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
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
            for place, old in enumerate(operators):
                for other in _others(old):
                    yield _with(node, ops=[*operators[:place], other, *operators[place + 1 :]])
        case ast.BinOp(op=operator) | ast.BoolOp(op=operator):
            yield from (_with(node, op=other) for other in _others(operator))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Name(id=name, ctx=ast.Load()) if name in _NAMES:
            yield ast.Name(_NAMES[name])


def _others(operator: ast.AST) -> list[ast.AST]:
    kin = next((group for group in _OPERATORS if type(operator) in group), ())
    return [kind() for kind in kin if kind is not type(operator)]


def _with(node: ast.expr, **fields: object) -> ast.expr:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
