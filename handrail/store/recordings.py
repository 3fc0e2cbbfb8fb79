"""Recordings: a run as text, with one JSON object a line, in the order of events.

The start of each is written as a name, such as `<path:HOME>`, and read back as what that name
means now. So gates and live agents see paths, and never the names.

Each line ends in a sum over itself and the line before. So an edit or a gap shows where it is, and
a change to the run alters only its own lines in a diff, and the one after.
"""

import json
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import blake2b
from heapq import merge
from itertools import count
from pathlib import Path
from typing import Any

from handrail.errors import InputError
from handrail.models import Entry, Goal, Json, is_turn, read_event
from handrail.secrets import Secrets
from handrail.state.view import Recording
from handrail.store.files import PRIVATE_FILE, is_part_of_a_database, make_room_for, write_whole

_USUAL_TOPS = ["Users", "etc", "home", "mnt", "opt", "private", "root", "tmp", "usr", "var"]
_MADE_UP = (
    r"/(?:handrail-[0-9a-f]{16}/[^/\s]+/work/{name}"
    r"|pytest-of-[^/\s]+/pytest-\d+(?:/popen-gw\d+)?/[\w-]+"
    r"|tmp\w{8})"
)
"""Under the temporary folder: a clone, a test's folder, or any other."""
# Not inside a word or a path, unless that is a URL's scheme, a colour, a flag or an escape.
_AT_A_START = r"(?:(?<![\w./~])|(?<=file://)|(?<=[\d\[]m)|(?<=-[IL])|(?<=\\[nt]))"
_OPENING = "<path:"
_NAME = re.compile(f"{_OPENING}([^>]*)>")


class Paths:
    def __init__(self, folder: Path, repo: Path | None) -> None:
        self._temp = Path(tempfile.gettempdir())
        self._roots = {
            "FOLDER": folder,
            "REPO": repo or folder,
            "PYTHON": Path(sys.prefix),
            "HOME": Path.home(),
        }
        self._names = {
            str(normalize_name): name
            for name, root in reversed(self._roots.items())
            for normalize_name in (root, root.resolve())
            if root.name
        }
        self._made_up: dict[str, int] = {}
        made_up = _MADE_UP.replace("{name}", re.escape(repo.name) if repo else r"[^/\s]+")
        temps = "|".join(map(re.escape, {"/tmp", str(self._temp), str(self._temp.resolve())}))
        deep = [root for root in sorted(self._names, key=len, reverse=True) if root.count("/") > 1]
        shallow = [_AT_A_START + re.escape(root) for root in self._names if root not in deep]
        local = [*map(re.escape, deep), f"(?:{temps}){made_up}", *shallow]
        tops = "|".join(map(re.escape, {*_USUAL_TOPS, *os.listdir("/")} - {"dev"}))  # noqa: PTH208
        self._local = re.compile(rf"(?:{'|'.join(local)})(?![\w-])")
        self._start = re.compile(
            f"{self._local.pattern}|{_AT_A_START}/(?P<top>{tops})(?=/)|{_OPENING}"
        )

    def hidden_in(self, value: Any) -> Any:
        return _in_each_text(value, lambda text: self._start.sub(self._name_of, text))

    def restored_in(self, value: Any) -> Any:
        return _in_each_text(value, lambda text: _NAME.sub(self._start_of, text))

    def alike(self, recorded: Any, value: Any) -> bool:
        """Equal, but for where a path starts: the folder that it was recorded in may have moved."""
        if recorded == value:
            return True
        if isinstance(recorded, dict) and isinstance(value, dict):
            return self.alike([*map(list, recorded.items())], [*map(list, value.items())])
        if isinstance(recorded, list) and isinstance(value, list):
            return len(recorded) == len(value) and all(map(self.alike, recorded, value))
        if not (isinstance(recorded, str) and isinstance(value, str)):
            return False
        first, *parts = map(re.escape, self._local.split(recorded))
        start = rf"(?:{self._local.pattern}|/)\S*?"
        # Atomic groups: the earliest place for each part will do, so nothing is tried twice.
        middle = "".join(f"(?>{start}{part})" for part in parts[:-1])
        return bool(parts and re.fullmatch(f"{first}{middle}{start}{parts[-1]}", value))

    def _name_of(self, found: re.Match[str]) -> str:
        if found[0] == _OPENING:  # the text's own, which must not be read as ours
            return f"{_OPENING}>"
        name = found["top"] or self._names.get(found[0])
        name = name or f"TEMP{self._made_up.setdefault(found[0], len(self._made_up) + 1)}"
        return f"{_OPENING}{name}>"

    def _start_of(self, found: re.Match[str]) -> str:
        if numbered := re.fullmatch(r"TEMP(\d+)", name := found[1]):
            return str(self._temp / f"tmp{numbered[1]:0>8}")
        return str(self._roots.get(name, f"/{name}")) if name else _OPENING


def _in_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _in_each_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_in_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


FORMAT = 2

_TIMES = ("began", "seconds", "needed")
"""Running totals: on each line, one slow or dear turn would change all the lines after it."""
_UNSEEN = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # a terminal or an editor obeys these


def write_recording(recording: Recording, path: Path, keys: Secrets, paths: Paths) -> None:
    """All or nothing."""
    if path.is_dir() or is_part_of_a_database(path):
        raise InputError(f"a recording needs a file of its own, and {path} is not one")
    text: list[str] = []
    previous: Json = {}
    for body in _lines(_without_glimpses_of_paths(recording, paths)):
        body = paths.hidden_in(keys.hidden_in(body))
        line = json.dumps({**body, "sum": _sum(previous, body)}, ensure_ascii=False)
        text.append(_UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")
        previous = body
    make_room_for(path)
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else PRIVATE_FILE
    write_whole(path, "".join(text).encode(), mode)


def read_recording(path: Path, paths: Paths) -> Recording:
    """Raises `InputError`, naming the line, unless the file is whole and as it was saved."""
    parts: dict[str, list[Any]] = {"task": [], "arrival": [], "ledger": []}
    for body in map(paths.restored_in, _bodies(path)):
        for kind, value in body.items():
            parts.setdefault(kind, []).append(value)
    try:
        return replace(_assembled(parts), alike=paths.alike)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} holds what this handrail cannot read; upgrade handrail"
        ) from error


def _lines(recording: Recording) -> Iterator[Json]:
    """What differs between two goes at the same run, its id and its times, stands apart."""
    goal = dict(recording.goal)
    tasks = goal.pop("tasks", [])
    yield {"handrail_recording": FORMAT, "run_id": recording.opened.run_id}
    yield {"goal": goal}
    yield from ({"task": task} for task in tasks)
    decided = ((entry["step"], {"ledger": entry}) for entry in recording.ledger)
    for _, body in merge(_arrivals(recording), decided, key=lambda pair: pair[0]):
        yield body
    yield {"times": list(map(_times, recording.arrivals))}
    yield {"end": recording.concluded}


def _arrivals(recording: Recording) -> Iterator[tuple[int, Json]]:
    step = 0
    for event in recording.arrivals:
        step += is_turn(event)
        kept = _without(event, "run_id", *_TIMES)
        if "charges" in kept:  # they are numbered across all the runs of a database
            kept["charges"] = [_without(charge, "number") for charge in kept["charges"]]
        if "change" in kept:  # the diff says the same, where it can be read and searched
            kept["change"] = kept["change"] | {"patch": ""}
        yield step, {"step": step, "arrival": kept}


def _times(event: Json) -> list[Any]:
    needed = [event["needed"]] if "needed" in event else []
    return [event.get("began", 0), event.get("seconds", 0), *needed]


def _assembled(parts: dict[str, list[Any]]) -> Recording:
    numbers = count(1)
    for event, times in zip(parts["arrival"], parts["times"][0], strict=True):
        event.update(zip(_TIMES, times, strict=False))
        if event["kind"] == "opened":
            event["run_id"] = parts["run_id"][0]
        for charge in event.get("charges", ()):
            charge["number"] = next(numbers)
    return Recording(
        goal=Goal.model_validate({**parts["goal"][0], "tasks": parts["task"]}).to_json(),
        arrivals=[read_event(event).to_json() for event in parts["arrival"]],
        ledger=[Entry.model_validate(entry).to_json() for entry in parts["ledger"]],
        concluded=parts["end"][0],
    )


def _bodies(path: Path) -> Iterator[Json]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").rstrip().split("\n")
    except OSError as error:
        raise InputError(f"cannot read the recording {path}: {error.strerror}") from None
    previous: Json = {}
    for number, line in enumerate(lines, start=1):
        where, body = f"{path}, line {number}", _parsed(line)
        if number == 1 and "handrail_recording" not in body:
            raise InputError(f"{where}: this is not the start of a handrail recording, in UTF-8")
        if number == 1 and (version := body["handrail_recording"]) not in range(1, FORMAT + 1):
            raise InputError(
                f"{where}: it has format {version!r}, and this handrail reads up to {FORMAT}"
            )
        if not body:
            raise InputError(f"{where}: it is cut short or edited; record the run again")
        if body.pop("sum", None) != _sum(previous, body) or "end" in previous:
            raise InputError(f"{where}: it is edited, or a line is missing; record the run again")
        yield (previous := body)
    if "end" not in previous:
        raise InputError(f"{path}, line {len(lines)}: the recording is cut short after this line")


def _parsed(line: str) -> Json:
    try:
        body = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _sum(previous: Json, body: Json) -> str:
    return blake2b(json.dumps([previous, body]).encode(), digest_size=4).hexdigest()


def _without(record: Json, *names: str) -> Json:
    return {name: value for name, value in record.items() if name not in names}


def _without_glimpses_of_paths(recording: Recording, paths: Paths) -> Recording:
    """A shared key that holds a path will fold to another value, so it cannot be compared."""
    writes = (each.get("returned", {}).get("shared", {}) for each in recording.arrivals)
    names = {
        name for write in writes for name in write if paths.hidden_in(write[name]) != write[name]
    }
    arrivals = [
        each
        | {"glimpse": each["glimpse"] | {"shared": _without(each["glimpse"]["shared"], *names)}}
        if "glimpse" in each
        else each
        for each in recording.arrivals
    ]
    concluded = recording.concluded and _without(recording.concluded, *names)
    return replace(recording, arrivals=arrivals, concluded=concluded)
