"""Small things that the tests of model calls build with."""

import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen

from handrail import Limits, Role, Team
from handrail.address import address_of
from handrail.store import StoreRef
from tests.provider import Reply

KEY = "sk-dummy-0123456789-of-the-tests"
ASK = [sys.executable, "-S", str(Path(__file__).with_name("ask.py"))]

# A provider never counts more tokens than a prompt has bytes, so the mock must not either.
PROMPT = "word " * 200
ANSWER = Reply("Owls hunt.", read=200, written=100, pieces=2)
A_CALL = ANSWER.read + ANSWER.written

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def python(code):
    """A command that runs this code, with all the names of `ask.py`."""
    first = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from ask import *"
    return [sys.executable, "-S", "-B", "-c", f"{first}\n{code}"]


def gemini(model="gemini-2.5-pro"):
    return f"/v1beta/models/{model}:generateContent"


def request_for(path, prompt=PROMPT, **fields):
    """The smallest request in the protocol that the path belongs to."""
    messages = [{"role": "user", "content": prompt}]
    usual = {
        CHAT: {"model": "gpt-4o", "messages": messages},
        RESPONSES: {"model": "gpt-5", "input": prompt},
        MESSAGES: {"model": "claude-sonnet-4-5", "messages": messages, "max_tokens": 64_000},
    }
    return usual.get(path, {"contents": [{"parts": [{"text": prompt}]}]}) | fields


def opened(url, body, **headers):
    return urlopen(Request(url, json.dumps(body).encode(), headers))


def post(provider, path=CHAT, prompt=PROMPT, **fields):
    with opened(provider.url + path, request_for(path, prompt, **fields)) as reply:
        return json.load(reply)


def events(reply):
    """The JSON events of a stream, each as soon as it arrives."""
    return (json.loads(line[5:]) for line in reply if line.startswith(b"data: {"))


def text_in(completion):
    return completion["choices"][0]["message"]["content"]


def priced(agent, price, **limits):
    return Team([Role(id="worker", agent=agent, price=price)], Limits(**limits))


def stored_calls(db, run_id):
    with StoreRef(address_of(db)).open(read_only=True) as store:
        return store.calls(run_id).all()
