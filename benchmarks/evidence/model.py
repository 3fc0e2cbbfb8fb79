"""What a model is asked, and how its reply is read."""

import ast
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from zlib import crc32

from openai import OpenAI

from benchmarks.evidence.bugs import Bug

ASK = """\
This Python function has a bug.

```python
{code}```

These tests must pass:

```python
{check}```

Reply with the corrected function in one code block. Write no docstring, tests or explanation."""
ASK_AGAIN = """\
That is not right yet. {feedback}

Reply with the corrected function in one code block, and nothing else."""

_BLOCK = re.compile(r"^ *```[^\n]*\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign


@dataclass(frozen=True)
class Model:
    """A model behind an OpenAI-compatible address, and how to sample from it."""

    name: str
    url: str
    key: str = field(repr=False)
    temperature: float = 0.7
    max_tokens: int = 256
    seed: int = 0

    @cached_property
    def client(self) -> OpenAI:
        return OpenAI(base_url=self.url, api_key=self.key)

    def settings(self, bug: Bug, attempt: int) -> dict[str, Any]:
        """Return all of a request but its messages. Each attempt at a bug has its own seed."""
        return {
            "model": self.name,
            "temperature": self.temperature,
            "max_completion_tokens": self.max_tokens,
            "seed": crc32(f"{self.seed} {bug.name} {attempt}".encode()) % 2**31,
        }


def brief_of(bug: Bug) -> str:
    return ASK.format(code=bug.code, check=bug.check)


def code_in(reply: str, name: str) -> str:
    """Return the reply's last version of the function, without the examples that call it."""
    blocks = [block for block in _BLOCK.findall(reply) if f"def {name}(" in block]
    # A model may quote the bug before its fix, or be cut off while it repeats itself.
    for block in reversed(blocks or [reply]):
        try:
            statements = ast.parse(block).body
        except (SyntaxError, ValueError):
            continue
        return "\n".join(ast.unparse(each) for each in statements if isinstance(each, _DEFINITIONS))
    return blocks[-1] if blocks else reply
