"""A small agent with one tool. As a program, it is a command or a check that needs no SDK."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from benchmarks.calls.texts import TEXTS, code

Message = dict[str, Any]

PARAMETERS = {"size": {"type": "integer"}, "reason": {"type": "string"}}
TOOL = {
    "type": "function",
    "function": {"name": "look", "parameters": {"type": "object", "properties": PARAMETERS}},
}
# As pytest, unittest, go test, Jest and the shell's `time` print them.
_TIMINGS = (
    "3 passed in {:.2f}s",
    "Ran 3 tests in {:.3f}s",
    "ok  \towls/parser\t{:.3f}s",
    "Time:        {:.3f} s",
    "real\t0m{:.3f}s",
)


def look(size: int, reason: str) -> str:
    """Read some code."""
    return code(size, reason)


def converse(
    ask: Callable[[list[Message]], Message], brief: str, tool: Callable[..., str] = look
) -> str:
    """Answer the model's tool calls until it makes none, and return what it then says."""
    messages = [{"role": "user", "content": brief}]
    while calls := (reply := ask(messages)).get("tool_calls"):
        messages.append(reply)
        for call in calls:
            output = tool(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return reply["content"]


def command(model: str, output: str) -> list[str]:
    """Return the arguments that run this agent. `output` is "timed", or one of `TEXTS`."""
    return program("benchmarks.calls.agent", model, output)


def program(module: str, *arguments: str) -> list[str]:
    root = Path(__file__).parents[2]
    return ["env", f"PYTHONPATH={root}", sys.executable, "-m", module, *arguments]


def _main(model: str, output: str) -> None:
    def ask(messages: list[Message]) -> Message:
        body = json.dumps({"model": model, "messages": messages, "tools": [TOOL]}).encode()
        headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
        url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
        with urlopen(Request(url, body, headers | {"Content-Type": "application/json"})) as reply:
            return json.load(reply)["choices"][0]["message"]

    def tool(size: int, reason: str) -> str:
        if output in TEXTS:
            return TEXTS[output](size, reason)
        timing = _TIMINGS[size % len(_TIMINGS)].format(time.time() % 10)
        return f"{time.strftime('%Y-%m-%d %H:%M:%S')} INFO started\n{look(size, reason)}\n{timing}"

    given = sys.stdin.read()  # a command reads its turn as JSON, and a check reads the work
    brief = json.loads(given)["handoff"]["brief"] if given.startswith("{") else given
    print(converse(ask, brief, tool))


if __name__ == "__main__":
    _main(*sys.argv[1:])
