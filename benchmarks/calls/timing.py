"""Time the same calls to several addresses in turn. As a program, it is a command that does so."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextvars import Context
from random import Random
from statistics import median

import httpx2
from openai import OpenAI

from benchmarks.calls.agent import Message
from benchmarks.calls.texts import code, prose

CLIENTS = ("openai", "httpx2")
_WARM_UP, _CALLS = 5, 60
_PAUSE = 0.02  # so that work which a proxy leaves until after its reply falls on no other call


def median_ms(client: str, model: str, kb: int, others: dict[str, str]) -> dict[str, float]:
    """Time calls through handrail, and calls to the other URLs, which it does not meter."""
    urls = {"handrail": os.environ["OPENAI_BASE_URL"], **others}
    senders = {name: _sender(client, model, url) for name, url in urls.items()}
    messages = [message for n in range(kb // 2) for message in _exchange(n, 2000)]
    taken: dict[str, list[float]] = {name: [] for name in urls}
    for number in range(_WARM_UP + _CALLS):
        messages = [*(messages if kb else ()), *_exchange(f"new {number}", 200)]
        for name in Random(number).sample(list(urls), len(urls)):
            time.sleep(_PAUSE)
            send, began = senders[name], time.perf_counter()
            send(messages) if name == "handrail" else Context().run(send, messages)
            taken[name].append(1000 * (time.perf_counter() - began))
    return {name: median(each[_WARM_UP:]) for name, each in taken.items()}


def _exchange(seed: object, size: int) -> list[Message]:
    said, shown = prose(size // 4, seed), code(size * 3 // 4, seed)
    return [{"role": "assistant", "content": said}, {"role": "user", "content": shown}]


def _sender(client: str, model: str, url: str) -> Callable[[list[Message]], object]:
    key = os.environ["OPENAI_API_KEY"] if url == os.environ["OPENAI_BASE_URL"] else "sk-dummy"
    if client == "openai":
        create = OpenAI(base_url=url, api_key=key, max_retries=0).chat.completions.create
        return lambda messages: create(model=model, messages=messages)
    http = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60)

    def send(messages: list[Message]) -> object:
        reply = http.post("chat/completions", json={"model": model, "messages": messages})
        return reply.raise_for_status().json()

    return send


if __name__ == "__main__":
    print(json.dumps(median_ms(*json.loads(sys.argv[1]))))
