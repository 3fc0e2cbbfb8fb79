"""What is no model call passes untouched, and what cannot be metered is never shown as 0."""

import io
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import httpx
import httpx2
import pytest
import requests

from tests.calls.ask import ask
from tests.calls.kit import A_CALL, ANSWER, CHAT, opened, python, request_for, stored_calls, text_in
from tests.kit import goal, said, team


def with_urllib(url, content, headers=None):
    try:
        reply = urlopen(Request(url, content, headers or {}))
    except HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read()


def with_requests(url, content, headers=None):
    reply = requests.post(url, data=content, headers=headers)
    return reply.status_code, reply.content


def with_httpx(library):
    def send(url, content, headers=None):
        reply = library.post(url, content=content, headers=headers, verify=False)
        return reply.status_code, reply.content

    return send


CLIENTS = pytest.mark.parametrize(
    "send",
    [with_urllib, with_requests, with_httpx(httpx), with_httpx(httpx2)],
    ids=["urllib", "requests", "httpx", "httpx2"],
)
CALL = json.dumps(request_for(CHAT)).encode()


def in_a_turn(call, **limits):
    returned = []
    result = team(lambda turn: returned.append(call()), max_attempts=1, **limits).run(goal())
    assert result.status == "done", result.tasks["t"].feedback
    return returned[0], result


@CLIENTS
def test_outside_a_turn_nothing_changes(send, served):
    in_a_turn(lambda: None, max_tokens=10)
    streamed = request_for(CHAT, stream=True)
    assert send(served.url + CHAT, json.dumps(streamed).encode())[0] == 200
    assert served.requests == [streamed]


@CLIENTS
def test_other_requests_and_uploads_pass_untouched(send, served):
    def upload():
        bodies = [b'{"messages":  ["Hi"]}', b"\xff\x00", iter([b"in ", b"parts"]), io.BytesIO(b"a")]
        return [send(f"{served.url}/v1/files?a=b", body)[0] for body in bodies]

    statuses, result = in_a_turn(upload, max_tokens=10)
    assert (statuses, result.spend.tokens, result.spend.unmeasured) == ([404] * 4, 0, [])
    assert served.others == [
        ("/v1/files?a=b", body)
        for body in (b'{"messages":  ["Hi"]}', b"\xff\x00", b"in parts", b"a")
    ]


@CLIENTS
def test_a_packed_reply_is_read(send, served):
    served.compresses = True
    (_, body), result = in_a_turn(
        lambda: send(served.url + CHAT, CALL, {"Accept-Encoding": "gzip"}), max_tokens=5000
    )
    assert (text_in(json.loads(body)), result.spend.tokens) == (ANSWER.content, A_CALL)


@CLIENTS
def test_a_model_call_that_is_sent_as_an_upload_is_unmeasured(send, served):
    _, result = in_a_turn(lambda: send(served.url + CHAT, iter([CALL])))
    assert (served.billed, result.spend.unmeasured) == (A_CALL, ["worker"])


@pytest.mark.parametrize(
    ("path", "body", "is_unmeasured"),
    [
        ("/api/generate", {"model": "llama", "prompt": "Hi"}, True),
        ("/v1/images/generations", {"prompt": "An owl"}, True),
        ("/model/claude/converse", {"messages": []}, True),
        ("/v1/messages/count_tokens", {"model": "claude", "messages": []}, False),
        ("/v1/moderations", {"model": "omni", "input": "Hi"}, False),
    ],
)
def test_a_model_call_in_an_unknown_protocol_is_unmeasured(path, body, is_unmeasured, served):
    def call():
        for _ in range(2):
            with suppress(HTTPError):
                opened(served.url + path, body)

    _, result = in_a_turn(call)
    assert result.spend.unmeasured == ["worker"] * is_unmeasured
    assert ("unmeasured" in str(result.spend)) == is_unmeasured
    assert [path in reason for reason in said(result, "charged")] == [True] * is_unmeasured


def test_a_model_call_with_aiohttp_is_unmeasured(served):
    import aiohttp

    async def work(turn):
        async with aiohttp.ClientSession() as session:
            return (await session.post(served.url + CHAT, json=request_for(CHAT))).status

    result = team(work).run(goal())
    assert (result.tasks["t"].output, result.spend.unmeasured) == (200, ["worker"])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_process_pool_is_unmeasured_and_leaves_the_database_alone(method, served):
    def work(turn):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return pool.submit(ask, "Hi").result()

    result = team(work).run(goal(), "runs.db", "run")
    assert (result.tasks["t"].output, result.spend.unmeasured) == (ANSWER.content, ["worker"])
    assert (result.spend.tokens, stored_calls("runs.db", "run")) == (0, [])


def test_a_commands_call_in_an_unknown_protocol_is_unmeasured(served):
    script = """urlopen(os.environ["OPENAI_BASE_URL"] + "/images/generations", b"{}")"""
    assert team(python(script), max_attempts=1).run(goal()).spend.unmeasured == ["worker"]


def test_a_coding_agent_with_an_address_of_its_own_is_unmeasured(served):
    script = f"os.environ['OPENAI_BASE_URL'] = '{served.url}/v1'; print(ask(sys.argv[1]))"
    result = team([*python(script), "{prompt}"]).run(goal())
    assert (served.billed, result.spend.tokens, result.spend.unmeasured) == (A_CALL, 0, ["worker"])


def test_a_metered_reply_of_urllib_is_what_it_always_was(served):
    def call():
        with opened(served.url + CHAT, request_for(CHAT)) as reply:
            about = reply.status, reply.reason, reply.url, reply.getheader("Content-Type")
            return type(reply), about, text_in(json.loads(reply.read(5) + reply.read()))

    assert in_a_turn(call)[0] == call()


def test_a_metered_reply_of_requests_is_what_it_always_was(served):
    def call():
        with requests.post(served.url + CHAT, CALL, stream=True) as reply:
            about = reply.status_code, reply.reason, reply.url, reply.encoding
            return about, text_in(json.loads(b"".join(reply.iter_content(None))))

    assert in_a_turn(call)[0] == call()
