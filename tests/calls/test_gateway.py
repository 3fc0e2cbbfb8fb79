"""The model calls of other processes go through the gateway."""

import json
import shlex
import socket
import subprocess
import threading
from contextvars import Context
from dataclasses import replace
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from handrail import Limits, Task
from handrail.errors import InputError
from handrail.threads import clock
from tests.calls.kit import (
    A_CALL,
    ANSWER,
    ASK,
    CHAT,
    KEY,
    PROMPT,
    events,
    opened,
    python,
    request_for,
    stored_calls,
    text_in,
)
from tests.kit import PATIENCE, entries, goal, numbered, team
from tests.provider import Error, Provider, Reply

ASKING = shlex.join([*ASK, PROMPT])


def given_to_a_process():
    """The address and the key that a process gets if it is started here."""
    printed = subprocess.check_output("echo $OPENAI_BASE_URL $OPENAI_API_KEY", shell=True)
    return printed.decode().split()


def status_of(url):
    try:  # in a context of its own, as another process is in no turn
        with Context().run(opened, url, request_for(CHAT)) as reply:
            return reply.status
    except HTTPError as error:
        with error:
            return error.status


def starting(argv):
    return lambda turn: subprocess.check_output(argv, text=True).strip()


def nesting(argv):
    return lambda turn: team(argv).run(goal()).tasks["t"].output


@pytest.mark.conformance
def test_eight_lanes_of_a_command_keep_the_cap_and_pay_once(served):
    served.script = [replace(ANSWER, read=A_CALL - 16, written=16)]  # no limit can cut it off
    crew = team([*ASK, PROMPT], max_children=8, max_tokens=2000, max_attempts=1)
    stopped = crew.run(numbered(8))
    assert (stopped.reason, stopped.spend.unmeasured) == ("max_tokens", [])
    assert 1600 <= served.billed == stopped.spend.tokens <= 2000
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=100_000))
    assert (result.status, served.billed, result.spend.tokens) == ("done", *[8 * A_CALL] * 2)


@pytest.mark.parametrize("agent", [starting, nesting])
def test_a_process_that_a_turn_starts_keeps_the_cap_and_pays_once(agent, served):
    crew = team(agent([*ASK, PROMPT, "10"]), max_tokens=2000, max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, stopped.spend.tokens, served.billed) == ("max_tokens", 1800, 1800)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=100_000))
    assert (result.status, served.billed, result.spend.tokens) == ("done", *[10 * A_CALL] * 2)


@pytest.mark.parametrize("agent", [lambda argv: argv, starting, nesting])
def test_only_the_provider_gets_the_real_key(agent, served):
    result = team(agent(["sh", "-c", f"env > seen; {ASKING}"])).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == (ANSWER.content, A_CALL)
    assert "OPENAI_API_KEY=handrail-" in Path("seen").read_text()
    assert KEY not in Path("seen").read_text()
    assert served.headers[0]["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("status", [400, 200])
def test_an_error_that_quotes_the_key_reaches_the_process_without_it(status, served):
    served.script = [Error(status, f"{KEY} sent this", "invalid_request", {"X-Key": KEY})]
    seen = []

    def work(turn):
        url, token = given_to_a_process()
        try:
            reply = opened(f"{url}/chat/completions", request_for(CHAT), Authorization=token)
        except HTTPError as error:
            reply = error
        with reply:
            seen.extend([token, reply.headers["X-Key"], json.load(reply)["error"]["message"]])

    team(work, max_attempts=1).run(goal())
    token, header, message = seen
    assert (header, message) == (token, f"{token} sent this")


def test_a_short_key_is_not_taken_out_of_a_reply(served, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunt")
    assert team([*ASK, PROMPT]).run(goal()).tasks["t"].output == "Owls hunt."


def test_a_missing_wrong_or_expired_token_is_refused(served):
    given = []

    def work(turn):
        given.extend(given_to_a_process())
        url, token = f"{given[0]}/chat/completions", given[1]
        missing, wrong = url.replace(f"/{token}/0", ""), url.replace(token, "handrail-" + "0" * 32)
        return [status_of(each) for each in (missing, wrong, url.replace("/0/", "/7/"), url)]

    assert team(work).run(goal()).tasks["t"].output == [401, 401, 401, 200]
    assert (status_of(f"{given[0]}/chat/completions"), len(served.requests)) == (401, 1)


def test_a_stream_arrives_piece_by_piece_with_no_chunk_of_usage(served):
    served.script = [replace(ANSWER, gate=(gate := threading.Event()))]

    def work(turn):
        url, pieces = given_to_a_process()[0], []
        with opened(f"{url}/chat/completions", request_for(CHAT, stream=True)) as reply:
            for event in events(reply):
                if text := event["choices"][0]["delta"].get("content"):
                    pieces.append([text, served.gates_passed])
                    gate.set()
        return pieces

    result = team(work, max_tokens=5000).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == ([["Owls ", 0], ["hunt.", 1]], A_CALL)


def test_other_requests_are_forwarded_and_a_packed_reply_is_read(served):
    served.compresses = True

    def work(turn):
        url = given_to_a_process()[0]
        for data in (None, iter([b"\xff an ", b"upload"])):
            with pytest.raises(HTTPError, match="404"):
                urlopen(f"{url}/files?purpose=test", data)
        with opened(f"{url}/chat/completions", request_for(CHAT)) as reply:
            return text_in(json.load(reply))

    result = team(work).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == (ANSWER.content, A_CALL)
    assert served.others == [("/v1/files?purpose=test", b"\xff an upload")]


@pytest.mark.parametrize(("reported", "charged"), [(A_CALL, A_CALL), (5, A_CALL), (1000, 1000)])
def test_a_command_that_also_reports_its_usage_is_charged_once(reported, charged, served):
    returned = json.dumps({"kind": "done", "usage": {"tokens": reported}})
    result = team(["sh", "-c", f"{ASKING}; echo '{returned}'"]).run(goal())
    assert (result.status, result.spend.tokens) == ("done", charged)


def test_a_proxy_is_used_on_the_way_to_the_provider_and_not_to_the_gateway(served, monkeypatch):
    team([*ASK, PROMPT]).run(goal())  # so that the gateway was in use before the proxy was set
    with Provider() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        result = team([*ASK, PROMPT]).run(goal())
    assert (result.status, result.spend.tokens) == ("done", proxy.billed)
    assert proxy.paths == [served.url + CHAT]


def test_a_reply_that_our_limit_cut_off_never_reaches_a_command(served):
    served.script = [Reply("Owls hunt.", read=200, written=9000, pieces=2)]
    script = """
body = json.dumps({"model": "gpt-4o", "messages": [], "stream": True}).encode()
with open("seen", "wb", buffering=0) as seen:
    for line in urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body):
        seen.write(line)
"""
    result = team(python(script), max_tokens=8000, max_attempts=1).run(goal())
    assert (result.reason, result.tasks["t"].status) == ("max_tokens", "open")
    assert "length" not in Path("seen").read_text() and "DONE" not in Path("seen").read_text()


def test_a_bad_key_stops_the_run_and_costs_a_command_no_attempt(served):
    served.script = [Error(401), ANSWER]
    crew = team([*ASK, PROMPT], max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, crew.resume(stopped.run_id).status) == ("provider", "done")


RENEWS_ITS_LOGIN = """
for login in sys.argv[1:]:
    os.environ["OPENAI_API_KEY"] = login
    try:
        sys.exit(print(ask("word " * 200)))
    except OSError:
        pass
sys.exit(1)
"""


def test_a_command_may_renew_its_own_login_when_that_is_refused(served, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    served.script = [Error(401), ANSWER]
    result = team([*python(RENEWS_ITS_LOGIN), "old", "new"], max_attempts=1).run(goal())
    assert (result.status, result.spend.tokens) == ("done", A_CALL)


@pytest.mark.parametrize(("logins", "sent"), [(1, 1), (9, 3)])
def test_a_login_that_stays_refused_stops_the_run(logins, sent, served, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    served.script = [*[Error(401)] * sent, ANSWER]
    crew = team([*python(RENEWS_ITS_LOGIN), *["old"] * logins], max_attempts=1)
    stopped = crew.run(goal())
    assert (stopped.reason, crew.resume(stopped.run_id).status) == ("provider", "done")


def test_a_command_that_gives_up_while_we_back_off_loses_no_attempt(served, monkeypatch):
    served.script = [Error(429), ANSWER]
    pauses = []

    def sleep(seconds, turn_is_over):
        pauses.append(seconds)
        if len(pauses) == 1:
            Path("give up").touch()
            turn_is_over.wait(PATIENCE)

    monkeypatch.setattr(clock, "sleep", sleep)
    script = """
import threading, time
if os.path.exists("give up"):
    sys.exit(print(ask("Go")))
threading.Thread(target=ask, args=["Go"], daemon=True).start()
while not os.path.exists("give up"):
    time.sleep(0.01)
os._exit(1)
"""
    result = team(python(script), max_attempts=1).run(goal())
    assert (result.tasks["t"].output, result.spend.steps) == (ANSWER.content, 1)
    assert served.billed == result.spend.tokens == A_CALL


def test_a_client_that_hangs_up_and_asks_again_is_not_billed_twice(served, monkeypatch):
    served.script = [Error(429), ANSWER]
    is_waiting, has_hung_up = threading.Event(), threading.Event()
    monkeypatch.setattr(clock, "sleep", lambda *_: (is_waiting.set(), has_hung_up.wait(PATIENCE)))

    def work(turn):
        url = given_to_a_process()[0]
        _, _, host, path = url.split("/", 3)
        body = json.dumps(request_for(CHAT))
        head = f"POST /{path}/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(host.split(":"), PATIENCE) as connection:
            connection.sendall((head + body).encode())
            is_waiting.wait(PATIENCE)
            connection.shutdown(socket.SHUT_WR)
            has_hung_up.set()
            return [connection.recv(100).decode(), status_of(f"{url}/chat/completions")]

    result = team(work, max_attempts=1).run(goal())
    assert result.tasks["t"].output == ["", 200]
    assert served.billed == result.spend.tokens == A_CALL


def test_a_process_that_outlives_a_reservation_pays_for_its_later_calls(served):
    def work(turn):
        with turn.reserve(tokens=10):
            url = given_to_a_process()[0]
        return status_of(f"{url}/chat/completions")

    assert team(work).run(goal()).spend.tokens == 10 + A_CALL


@pytest.mark.conformance
def test_a_check_that_meets_the_cap_stops_the_run_and_costs_no_attempt(served):
    turns, check = [], f"env > seen; {ASKING} 3"
    served.script = [replace(ANSWER, read=900)]
    crew = team(lambda turn: turns.append(turn) or "work", max_tokens=2500, max_attempts=1)
    stopped = crew.run(goal(Task(id="t", check=check)))
    assert (stopped.reason, stopped.spend.tokens, served.billed) == ("max_tokens", 2000, 2000)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=10_000))
    assert (result.status, len(turns), result.spend.tokens) == ("done", 1, served.billed)
    assert KEY not in Path("seen").read_text()


def writing(turn):
    (turn.workdir / turn.handoff.task_id).write_text("new")


def checked_goal():
    return goal(Task(id="a", writes="a", check=f"{ASKING} && test -e a"), Task(id="b", writes="b"))


def test_checks_and_guards_are_metered_in_the_preflight_at_a_landing_and_in_the_audit(served, repo):
    guard = f"! printenv OPENAI_API_KEY | grep dummy && {ASKING}"
    workspace = repo({"old": "old"}).workspace(guard=guard)
    result = team(writing, workspace=workspace).run(checked_goal(), "runs.db", "run")
    leases = [call.lease_id for call in stored_calls("runs.db", "run") if call.kind == "check"]
    assert (result.status, result.spend.tokens) == ("done", served.billed)
    assert len(leases) == len(served.requests) == 5
    assert (leases[0], len(set(leases))) == ("preflight", 5)
    assert sum(usage.tokens for usage in result.spend.by_role.values()) == served.billed


@pytest.mark.slow
@pytest.mark.parametrize("calls", [2, 4], ids=["at a landing", "in the audit"])
def test_a_run_that_meets_the_cap_after_a_turn_resumes_with_no_attempt_lost(calls, served, repo):
    served.script, project = [replace(ANSWER, read=900)], repo({"old": "old"})
    cap = 1000 * calls + 500
    crew = team(writing, workspace=project.workspace(guard=ASKING), max_tokens=cap, max_attempts=1)
    stopped = crew.run(checked_goal())
    assert (stopped.reason, stopped.spend.tokens) == ("max_tokens", 1000 * calls)
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=100_000))
    assert (result.status, project.landed(result)) == ("done", ["a", "b"])
    assert (entries(result, "rejected"), result.spend.tokens) == ([], served.billed)


def test_a_guard_that_the_cap_cannot_pay_for_refuses_the_run(served, repo):
    crew = team(writing, workspace=repo({"old": "old"}).workspace(guard=ASKING), max_tokens=100)
    with pytest.raises(InputError, match="max_tokens"):
        crew.run(checked_goal())
    assert served.requests == []
