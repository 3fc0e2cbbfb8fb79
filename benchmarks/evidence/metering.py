"""A real model through `Workflow`, the gateway and `rerun`, beside an independent count."""

import json
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from openai import APIError

from benchmarks.evidence.arms import Unfinished
from benchmarks.evidence.bugs import Bug
from benchmarks.evidence.model import Model, brief_of
from handrail import Goal, Limits, Role, Task, Team, Workflow


class _Proxy(HTTPServer):
    """Passes each request on to the model, and counts the requests and the reported tokens."""

    def __init__(self, model: Model) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.key = model, secrets.token_hex()
        self.requests = self.tokens = 0
        self.error: APIError | None = None


class _Handler(BaseHTTPRequestHandler):
    server: _Proxy

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        proxy = self.server
        proxy.requests += 1
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {proxy.key}":
            self.send_error(401)
            return
        try:
            body = proxy.model.client.chat.completions.with_raw_response.create(**request).content
        except APIError as error:
            proxy.error = error
            self.send_error(400)  # which handrail does not retry
            return
        proxy.tokens += (json.loads(body).get("usage") or {}).get("total_tokens", 0)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def _counted(model: Model) -> Iterator[_Proxy]:
    """Point the usual OpenAI variables at a new proxy for the model."""
    with _Proxy(model) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_port}/v1"
        addresses = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
        try:
            with patch.dict(os.environ, addresses, OPENAI_API_KEY=proxy.key):
                yield proxy
        finally:
            proxy.shutdown()


def metering(model: Model, bug: Bug) -> dict[str, dict[str, Any]]:
    """Run each way in and rerun it. Return what handrail counted, and what the proxy did."""
    rows = {}
    for title, make in (("A `Workflow`", _workflow), ("A command, by the gateway", _command)):
        with _counted(model) as proxy:
            runner, given = make(model, bug)
            result = runner.run(given)
            if result.status != "done":
                cause = proxy.error or result.ledger[-1].reason
                raise Unfinished(f"The model {model.name!r} at {model.url} gave no reply: {cause}")
            requests, tokens = proxy.requests, proxy.tokens
            again = runner.rerun(result.run_id)
            rows[title] = {
                "requests": requests,
                "server tokens": tokens,
                "handrail tokens": result.spend.tokens,
                "rerun requests": proxy.requests - requests,
                "rerun is equal": (again.output, again.tasks) == (result.output, result.tasks),
            }
    return rows


def _workflow(model: Model, bug: Bug) -> tuple[Any, Any]:
    chat = ChatOpenAI(**model.settings(bug, 1), use_responses_api=False)

    def fix(state: MessagesState) -> dict[str, Any]:
        return {"messages": [chat.invoke(state["messages"])]}

    def explain(state: MessagesState) -> dict[str, Any]:
        question = "Say in one short sentence what you changed."
        return {"messages": [question, chat.invoke([*state["messages"], question])]}

    graph = StateGraph(MessagesState).add_sequence([fix, explain]).add_edge(START, "fix")
    return Workflow(graph), {"messages": [brief_of(bug)]}


def _command(model: Model, bug: Bug) -> tuple[Any, Any]:
    script = Path(__file__).with_name("command_agent.py")
    command = [sys.executable, "-I", str(script), json.dumps(model.settings(bug, 1))]
    team = Team([Role(id="fixer", agent=command)], Limits(max_attempts=1))
    return team, Goal(id="gateway", tasks=[Task(id=bug.name, brief=brief_of(bug))])
