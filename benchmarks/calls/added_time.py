"""The time that handrail adds to a call, beside a direct call and LiteLLM's proxy with a budget."""

import json
import os
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2

from benchmarks.apart import apart
from benchmarks.calls.agent import program
from benchmarks.calls.provider import GPT, variables_for
from benchmarks.work import AMPLE_TOKENS, new_db
from handrail import Goal, Limits, Role, Task, Team
from tests.provider import Provider
from tests.servers import free_port

_LITELLM = Path(__file__).parents[2] / ".services/litellm/bin"
_PATHS, _CLIENTS, _KBS = ("in process", "gateway"), ("openai", "httpx2"), (0, 100)
# Under the near cap, handrail sets each output limit, and compares words with earlier calls.
_CAPS = {"far": AMPLE_TOKENS, "near": 500_000}
_KEY = "sk-dummy"


def added_time() -> dict[str, Any]:
    with _mock_apart() as direct, _litellm(direct) as proxy:
        cases = product(_CLIENTS, _KBS, _PATHS, _CAPS)
        rows = [apart(_timed, direct, proxy, *case) for case in cases]
    asked = "from importlib.metadata import version; print(version('litellm'))"
    version = subprocess.check_output([_LITELLM / "python", "-c", asked], text=True).strip()
    return {"rows": rows, "litellm": version}


def _timed(direct: str, proxy: str, client: str, kb: int, path: str, cap: str) -> dict[str, Any]:
    from benchmarks.calls.timing import median_ms

    os.environ.update(variables_for(direct))
    arguments = client, GPT, kb, {"direct": f"{direct}/v1", "litellm": f"{proxy}/v1"}
    agent = {
        "in process": lambda turn: json.dumps(median_ms(*arguments)),
        "gateway": program("benchmarks.calls.timing", json.dumps(arguments)),
    }[path]
    team = Team([Role(id="timer", agent=agent)], Limits(max_tokens=_CAPS[cap], max_attempts=1))
    with new_db() as db:
        result = team.run(Goal(id="time", tasks=[Task(id="t")]), db)
    assert result.status == "done" and result.spend.tokens, result
    ms = json.loads(result.tasks["t"].output)
    added = {name: ms[name] - ms["direct"] for name in ("handrail", "litellm")}
    return {"client": client, "kb": kb, "path": path, "cap": cap, "direct": ms["direct"], **added}


@contextmanager
def _mock_apart() -> Iterator[str]:
    ours, theirs = get_context("spawn").Pipe()
    process = get_context("spawn").Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    with ours:
        yield ours.recv()
    process.join()


def _serve(parent: Connection) -> None:
    with Provider() as provider, suppress(EOFError):
        provider.requests = deque(maxlen=1)  # a growing heap would slow the mock down
        parent.send(provider.url)
        parent.recv()


@contextmanager
def _litellm(upstream: str) -> Iterator[str]:
    """Run the proxy with an ample budget. A second model, with a tiny one, shows that it holds."""

    def deployment(name: str, usd: float) -> dict[str, Any]:
        server = {"model": f"openai/{GPT}", "api_base": f"{upstream}/v1", "api_key": "dummy-key"}
        budget = {"max_budget": usd, "budget_duration": "1d"}
        return {"model_name": name, "litellm_params": server | budget}

    config = {
        "model_list": [deployment(GPT, 1000), deployment("tiny-budget", 0.005)],
        "general_settings": {"master_key": _KEY},
        "litellm_settings": {"telemetry": False},
    }
    url = f"http://127.0.0.1:{(port := free_port())}"
    with TemporaryDirectory() as home, Path(home, "log").open("w") as log:
        Path(home, "config.yaml").write_text(json.dumps(config))
        flags = f"--config config.yaml --host 127.0.0.1 --port {port} --telemetry False".split()
        env = {"HOME": home, "PATH": os.defpath, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        env |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}  # as its docs advise
        argv = [_LITELLM / "litellm", *flags]
        with subprocess.Popen(argv, cwd=home, env=env, stdout=log, stderr=log) as proxy:
            try:
                while not _is_up(url):
                    assert proxy.poll() is None, Path(log.name).read_text()
                    time.sleep(0.5)
                _require_a_budget(url)
                yield url
            finally:
                proxy.terminate()


def _is_up(url: str) -> bool:
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health/liveliness", trust_env=False).is_success
    return False


def _require_a_budget(url: str) -> None:
    body = {"model": "tiny-budget", "messages": [{"role": "user", "content": "Hello"}]}
    replies = []
    with httpx2.Client(
        headers={"Authorization": f"Bearer {_KEY}"}, timeout=60, trust_env=False
    ) as http:
        for _ in range(5):  # the budget is a little over two calls
            replies.append(http.post(f"{url}/v1/chat/completions", json=body))
            time.sleep(0.5)
    first, last = replies[0], replies[-1]
    assert first.is_success and last.is_error and "crossed budget" in last.text, (
        first.text,
        last.text,
    )
