"""What the user docs show, and so what users' programs can rely on: a line for each fact."""

import dataclasses
import inspect
import json
import re
import sys
from enum import Enum
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel
from typing_extensions import is_typeddict

import handrail
from handrail import Result, reducers, testing
from handrail.budget import Reservation
from handrail.cli.commands import app
from handrail.engine.workflow_run import WorkflowRun
from handrail.remote import Worker
from handrail.spec import Plan
from handrail.spec.schema import SpecFile
from tests.forks import call_handrail
from tests.kit import PEERS, launch_spec, write
from tests.pages import PAGES, ROOT

RECORD = Path(__file__).with_name("record.txt")
MADE_BY_HANDRAIL = {
    "Frontier",
    "Reservation",
    "Run",
    "Snapshot",
    "Spec",
    "Step",
    "Turn",
    "Worker",
    "WorkflowRun",
}
"""Users get these from handrail, so how they are made may change."""
NOT_FOR_USERS = {
    "Turn": "account config roster lease outbox refusals view",
    "Limits": "changed",
    "Snapshot": "view",
    "Workflow": "folder recording roster wire",
    "Team": "recording",
    "Roster": "graph",
}
"""Members whose names the docs use for something else."""

# It keeps what it is given, and what `status` tells it.
AGENT = """
import json, os, pathlib, subprocess, sys
turn = json.load(sys.stdin)
turn["environment"] = {name: "" for name in os.environ if name.startswith("HANDRAIL_")}
with open("envelopes", "a") as kept:
    print(json.dumps(turn), file=kept)
said = {"kind": "done", "output": "work"}
if turn["role"] == "first" and not turn["handoff"]["answers"]:
    said = {"kind": "ask", "question": "Which?"}
elif turn["role"] == "first":
    letters = [{"to": "second", "payload": "Hello"}]
    said = {"kind": "transfer", "to": "second", "output": "work", "signals": "ready"}
    said |= {"tried": "this", "decided": "that", "open_questions": "why", "messages": letters}
elif turn["role"] == "second":
    status = [sys.executable, "-m", "handrail", "status", "--json"]
    pathlib.Path("own status").write_bytes(subprocess.check_output(status))
print(json.dumps(said | {"usage": {"tokens": 10, "usd": 0.5}}))
"""


def facts():
    """It writes to the current folder."""
    return {*_of_python(), *_of_commands(), *_of_schemas(), *_of_a_run()}


def _user_docs():
    """The code in each page, notebook and example."""
    for page in PAGES:
        if page.stem not in ("architecture", "contributing", "CHANGELOG"):
            yield "\n".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(notebook.read_text())["cells"]
        yield "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    yield from (example.read_text() for example in ROOT.glob("examples/**/*.py"))


def _shown_in(code):
    """Each (package, name) that the code takes from below the root."""
    for package, names in re.findall(r"from (handrail\.\w+) import ([\w, ]+)", code):
        yield from ((package, name) for name in names.split(", "))
    yield from re.findall(r"(?<![\w./])(handrail\.(?:graph|spec))\.(\w+)", code)
    yield from (("handrail.nodes", name) for name in re.findall(r"(?<!\.)nodes\.(\w+)", code))


def _of_python():
    docs = list(_user_docs())
    words = set(re.findall(r"\w+", "\n".join(docs)))
    shown = {("handrail", name): words for name in handrail.__all__}
    shown |= {("handrail.reducers", name): words for name in words & {*reducers.__all__}}
    shown |= {("handrail.testing", name): words for name in testing.__all__}
    for code in docs:
        for package, name in _shown_in(code):
            # Of a class that the scheduler uses too, only what an example calls is public.
            is_shared = package in ("handrail.state", "handrail.nodes", "handrail.runtime")
            used = set(re.findall(r"\.(\w+)", code)) if is_shared else words
            shown[package, name] = shown.get((package, name), set()) | used
    yield from _of_class("turn.reserve()", Reservation, {"settle"})
    yield from _of_class("team.worker()", Worker, words)
    yield from _of_class("flow.start()", WorkflowRun, {"fork"})
    for (package, name), members in shown.items():
        value = getattr(import_module(package), name)
        if inspect.ismodule(value):
            continue
        if inspect.isclass(value):
            yield from _of_class(f"{package}.{name}", value, members)
        else:
            yield f"{package}.{name}{_signature(value)}"


def _of_class(name, kind, shown):
    own = [base for base in kind.__mro__ if base.__module__.startswith("handrail")]
    is_made_by_users = kind.__name__ not in MADE_BY_HANDRAIL
    shown = shown - {*NOT_FOR_USERS.get(kind.__name__, "").split()}
    yield name
    if issubclass(kind, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in kind.__mro__[1:-3])
    if issubclass(kind, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    members = {key: value for base in reversed(own) for key, value in vars(base).items()}
    said = {key: _signature(value) for key, value in members.items()}
    if issubclass(kind, BaseModel):
        validators = {*kind.__pydantic_decorators__.field_validators, "model_config"}
        said = {
            key: text for key, text in said.items() if key not in {*validators, "model_post_init"}
        }
        declared = {key for base in own for key in inspect.get_annotations(base)}
        said |= {key: _default(f) for key, f in kind.model_fields.items() if key in declared}
    elif is_typeddict(kind):
        said |= dict.fromkeys(kind.__annotations__, "")
    elif dataclasses.is_dataclass(kind):
        said |= {field.name: "" for field in dataclasses.fields(kind)}
    elif inspect.isfunction(members.get("__init__")):
        source = "".join(inspect.getsource(b.__init__) for b in own if "__init__" in vars(b))
        said = dict.fromkeys(re.findall(r"self\.(\w+)(?=[\w., ]*(?::.*)? = )", source), "") | said
    protocols = {"__iter__", "__aiter__", "__enter__", "__aenter__", "__getitem__"}
    protocols |= (
        {"__init__"} if is_made_by_users and not getattr(kind, "_is_protocol", 0) else set()
    )
    for key, text in said.items():
        if key in protocols or (key in shown and not key.startswith("_")):
            yield f"{name}.{key}{text}"


def _signature(value):
    function = getattr(value, "__func__", value)
    if not inspect.isfunction(function):
        return ""
    given = inspect.signature(function).parameters.values()
    bare = [
        each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(bare)) + " async" * inspect.iscoroutinefunction(function)


def _default(field):
    if field.is_required():
        return ", required"
    default = field.get_default(call_default_factory=True)
    return f" = {json.dumps(default, default=_plain)}"


def _plain(value):
    return value.to_json() if isinstance(value, BaseModel) else str(value)


def _of_commands():
    for command in (name for name in app if not name.startswith("-")):
        yield f"command {command}"
        for argument in app[command].assemble_argument_collection(
            default_parameter=app.default_parameter
        ):
            if argument.parse and not argument.children:
                is_flag = argument.name.startswith("-")
                default = "required" if argument.required else argument.field_info.default
                default = "()" if default is inspect.Parameter.empty else default
                for name in argument.names if is_flag else [f"argument {argument.index}"]:
                    yield f"command {command} {name}: {default}"


def _of_schemas():
    yield from _of_schema("spec", SpecFile.model_json_schema())
    yield from _of_schema("result", Result.model_json_schema(mode="serialization"))
    yield from _of_schema("plan", Plan.model_json_schema(mode="serialization"))


def _of_schema(path, schema, named=None):
    named = named or schema["$defs"]
    schema = named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    if kind := schema.get("type"):
        yield from (f"{path}: {each}" for each in map(repr, schema.get("enum", ())) if each)
        yield f"{path}: {kind}"
    elif "anyOf" not in schema:
        yield f"{path}: any"
    parts = [(path, each) for each in schema.get("anyOf", ())]
    parts += [(f"{path}[]", schema["items"])] if "items" in schema else []
    for key, part in schema.get("properties", {}).items():
        is_alias = path == "spec" and key in ("agents", "lanes")
        parts.append((f"{path}.{key}", {"type": "as roles"} if is_alias else part))
    if isinstance(values := schema.get("additionalProperties"), dict):
        parts.append((f"{path}.*", values))
    for below, part in parts:
        yield from _of_schema(below, part, named)


def _of_a_run():
    write(".", {"agent.py": AGENT})
    command = {"command": [sys.executable, "agent.py"]}
    first = {"agent_id": "first", "transfers_to": "second", "hints": "ready", "skill": "writing"}
    others = [{"agent_id": "second"}, {"agent_id": "reviewer", "command": "true"}]
    roles = [first, *others, {"agent_id": "lead", "lane": "orchestrator"}]
    spec = launch_spec(
        *(command | role for role in roles),
        orchestration=PEERS,
        limits={"max_usd": 10, "max_tokens": 1000},
        tasks=[{"id": "t", "role": "first", "check": "true"}],
    )
    yield f"exit code, waiting: {call_handrail('run', spec, '--run-id=r').returncode}"
    yield f"exit code, bad input: {call_handrail('run', spec, '--run-id=r').returncode}"
    yield from _printed_by("answer r", "status r", "status")
    call_handrail("answer", "r", "t/1", "This")
    yield f"exit code, stopped: {call_handrail('resume', 'r', '--max-steps=2').returncode}"
    yield from _printed_by("status r")
    yield f"exit code, done: {call_handrail('resume', 'r', '--max-steps=9').returncode}"
    yield from _printed_by("status r", "log r")
    yield from _of_json("status, in a turn", json.loads(Path("own status").read_text()))
    for line in Path("envelopes").read_text().splitlines():
        yield from _of_json("envelope", json.loads(line))


def _printed_by(*commands):
    for command in commands:
        printed = call_handrail(*command.split(), "--json").stdout
        yield from _of_json(command.replace(" r", " RUN"), json.loads(printed))


def _of_json(path, value):
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    yield f"{path}: {kinds.get(type(value), 'number')}"
    for item in value if isinstance(value, list) else ():
        yield from _of_json(f"{path}[]", item)
    for key, item in value.items() if isinstance(value, dict) else ():
        is_an_id = key in ("t", "first", "second", "lead")
        yield from _of_json(f"{path}.{'*' if is_an_id else key}", item)
