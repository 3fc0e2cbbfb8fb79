"""Canaries: these fail when a library changes something that `patches.http` relies on."""

import asyncio
import json
import subprocess
import sys
from contextvars import ContextVar
from urllib.request import ProxyHandler, build_opener

import httpx
import httpx2
import pytest
import requests

from handrail.patches.http import Head, hook_http
from tests.patches.kit import hooked
from tests.provider import Provider

HOOK = ContextVar("hook", default=None)
CHAT = "/v1/chat/completions"
ASKED, CHANGED = b'{"model": "asked"}', b'{"model": "changed by the hook"}'


class Changing:
    """Sends another body to another URL, and marks the reply."""

    def __init__(self):
        self.seen, self.unhooked = [], []

    def on_request(self, request):
        self.seen.append(request)
        return self._reply(request)

    def on_unhooked_request(self, url, content):
        self.unhooked.append((url, content))

    async def _reply(self, request):
        async for piece in request.send(request.url + "?changed", CHANGED):
            yield Head(201, piece.headers) if isinstance(piece, Head) else piece


@pytest.fixture
def hook():
    hook_http(HOOK.get)
    with hooked(HOOK, Changing()) as hook:
        yield hook


def with_httpx(library):
    def post(url, proxy=None):
        reply = library.post(url, content=ASKED, proxy=proxy, verify=False)
        return reply.status_code, reply.json()

    return post


def with_async_httpx(library):
    async def post(url, proxy):
        async with library.AsyncClient(proxy=proxy, verify=False) as client:
            reply = await client.post(url, content=ASKED)
        return reply.status_code, reply.json()

    return lambda url, proxy=None: asyncio.run(post(url, proxy))


def with_requests(url, proxy=None):
    reply = requests.post(url, ASKED, proxies={"http": proxy})
    return reply.status_code, reply.json()


def with_urllib(url, proxy=None):
    with build_opener(ProxyHandler({"http": proxy} if proxy else {})).open(url, ASKED) as reply:
        return reply.status, json.load(reply)


CLIENTS = pytest.mark.parametrize(
    "post",
    [
        *(way(library) for library in (httpx, httpx2) for way in (with_httpx, with_async_httpx)),
        with_requests,
        with_urllib,
    ],
    ids=["httpx", "async httpx", "httpx2", "async httpx2", "requests", "urllib"],
)


@CLIENTS
def test_the_hook_sees_a_post_once_and_can_change_it_and_its_reply(post, hook, provider):
    status, reply = post(provider.url + CHAT)
    assert [(each.url, each.content) for each in hook.seen] == [(provider.url + CHAT, ASKED)]
    assert (status, reply["model"]) == (201, "changed by the hook")
    assert provider.paths == [f"{CHAT}?changed"]


@CLIENTS
def test_the_clients_own_proxy_is_used(post, hook, provider, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Provider() as proxy:
        post(provider.url + CHAT, proxy.url)
    assert (proxy.paths, provider.paths) == ([f"{provider.url}{CHAT}?changed"], [])


@CLIENTS
def test_with_no_hook_a_client_is_unchanged(post, hook, provider):
    with hooked(HOOK, None):
        status, reply = post(provider.url + CHAT)
    assert (status, reply["model"], hook.seen) == (200, "asked", [])


def test_a_transport_that_sends_with_another_client_is_hooked_once(hook, provider):
    def handle(request):
        return httpx.Response(200, content=requests.post(str(request.url), request.content).content)

    httpx.Client(transport=httpx.MockTransport(handle)).post(provider.url + CHAT, content=ASKED)
    assert (len(hook.seen), len(provider.requests)) == (1, 1)


def test_googles_async_client_leaves_aiohttp_only_while_there_is_a_hook(hook, provider):
    from google import genai

    client = genai.Client(api_key="dummy", vertexai=False, http_options={"base_url": provider.url})
    hook.on_request = hook.seen.append

    async def ask():
        await client.aio.models.generate_content(model="gemini", contents="Hi")
        with hooked(HOOK, None):
            assert client._api_client._use_aiohttp()
            await client.aio.models.generate_content(model="gemini", contents="Hi")
        await client.aio.aclose()

    asyncio.run(ask())
    assert (len(hook.seen), hook.unhooked, len(provider.requests)) == (1, [], 2)


@pytest.mark.parametrize("body", [{"data": ASKED}, {"json": json.loads(ASKED)}])
def test_the_hook_is_told_of_a_post_with_aiohttp(body, hook, provider):
    import aiohttp

    async def post():
        async with aiohttp.ClientSession() as session:
            return (await session.post(provider.url + CHAT, **body)).status

    assert asyncio.run(post()) == 200
    assert hook.unhooked == [(provider.url + CHAT, ASKED)]


@pytest.mark.slow
def test_a_library_is_patched_when_it_is_imported_and_is_not_imported_for_that():
    script = """
import sys
from handrail.patches.http import hook_http
hook_http(lambda: None)
assert "aiohttp" not in sys.modules
import aiohttp
assert aiohttp.ClientSession._request.__code__.co_filename.endswith("patches/http.py")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_reply_to_urllib_that_is_left_open_is_collected_quietly():
    program = """
import gc
from handrail.patches.http import Head, _http_response
gc.disable()
cycle = [_http_response(Head.of(500, []), (piece for piece in [b"{}"]))]
cycle.append(cycle)
del cycle
gc.collect()
"""
    # Before Python 3.13, only its development mode shows an error in closing a file.
    ran = subprocess.run([sys.executable, "-X", "dev", "-c", program], capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")
