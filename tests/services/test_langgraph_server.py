"""The `langgraph.json` example, under LangGraph's own development server."""

import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from langgraph_sdk import get_sync_client

from tests.kit import until

ROOT = Path(__file__).parents[2]
QUIET = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "1"}


@pytest.fixture
def client():
    shutil.copytree(ROOT / "examples/server", "server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = ROOT / ".services/server/bin/langgraph"
    argv = [program, "dev", "--no-browser", "--no-reload", "--port", str(port)]

    def listens():
        assert server.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(argv, cwd="server", env=QUIET) as server:
        try:
            until(listens)
            yield get_sync_client(url=f"http://127.0.0.1:{port}", api_key=None)
        finally:
            server.kill()


def test_a_run_waits_for_a_person_and_goes_on(client):
    assistant = client.assistants.search()[0]["assistant_id"]
    assert "goal" in client.assistants.get_schemas(assistant)["input_schema"]["properties"]
    assert "reviewer" in [node["id"] for node in client.assistants.get_graph(assistant)["nodes"]]

    thread = client.threads.create()["thread_id"]
    goal = {"id": "notes", "tasks": [{"id": "intro", "brief": "An introduction"}]}
    waiting = client.runs.wait(thread, "notes", input={"goal": goal})
    (question,) = waiting["__interrupt__"][0]["value"]["questions"]
    assert question["text"] == "Who is it for?"

    answer = {"resume": {question["id"]: "owls"}}
    result = client.runs.wait(thread, "notes", command=answer)["result"]
    assert result["tasks"]["intro"]["output"] == "An introduction, for owls."
    steps = [each["values"].get("step") for each in client.threads.get_history(thread, limit=100)]
    assert sorted(set(steps) - {None}) == [0, 1, 2, 3]
