"""Recording files: a run as text, with one JSON object on each line, in the order of events.

The start of an absolute path is written as a placeholder, such as `<path:HOME>`, and is read back
as the folder that it means on the reading machine. So gates and agents see only real paths.

Each line ends with a checksum of itself and the line before. So an edit or a missing line is found
where it is, and a change to the run alters only its own lines in a diff, and the line after them.
"""

import json
import os
import re
import stat
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import blake2b
from heapq import merge
from itertools import count
from pathlib import Path
from typing import Any

from handrail.errors import InputError
from handrail.models import CallRecord, Entry, Goal, Json, is_turn, read_event
from handrail.models.events import callers_in
from handrail.secrets import Secrets
from handrail.state.view import Recording
from handrail.store.calls import Bases, patched
from handrail.store.files import (
    PRIVATE_FILE,
    is_part_of_a_database,
    make_parent_folder,
    write_atomically,
)

FORMAT = 2

_CLOCK = ("opened_at", "utc_offset")
"""When and where a run was started or resumed. They share the line of the `_TIMES`."""
_TIMES = ("began", "seconds", "needed")
"""Running totals. They have their own line, or one slow turn would change every later line."""
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""The characters that terminals and editors obey, and lone surrogates, which UTF-8 lacks."""

_COMMON_TOP_FOLDERS = ["Users", "etc", "home", "mnt", "opt", "private", "root", "tmp", "usr", "var"]
_GENERATED = (
    r"/(?:handrail-[0-9a-f]{16}/[^/\s]+/work/{name}"
    r"|pytest-of-[^/\s]+/pytest-\d+(?:/popen-gw\d+)?/[\w-]+"
    r"|tmp\w{8})"
)
"""Matches a generated name in the temporary folder: a clone, a test's folder, or any other."""
# A path cannot start inside a word or a path, but can follow `file://`, a colour, a flag or `\n`.
_PATH_START = r"(?:(?<![\w./~])|(?<=file://)|(?<=[\d\[]m)|(?<=-[IL])|(?<=\\[nt]))"
_MARKER = "<path:"
_PLACEHOLDER = re.compile(f"{_MARKER}([^>]*)>")


def write_recording(recording: Recording, path: Path, secrets: Secrets, paths: "Paths") -> None:
    """Write a recording atomically, with secrets hidden and local paths replaced."""
    if path.is_dir() or is_part_of_a_database(path):
        raise InputError(f"a recording needs a file of its own, and {path} is not one")
    text: list[str] = []
    previous: Json = {}
    for body in _lines(_without_shared_paths(recording, paths)):
        body = paths.redact(secrets.redact(body))
        line = json.dumps({**body, "sum": _checksum(previous, body)}, ensure_ascii=False)
        text.append(_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")
        previous = body
    make_parent_folder(path)
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else PRIVATE_FILE
    write_atomically(path, "".join(text).encode(), mode)


def read_recording(path: Path, paths: "Paths") -> Recording:
    """Read a recording. Raise `InputError` with the line's number if it is damaged or edited."""
    parts: dict[str, list[Any]] = {"task": [], "arrival": [], "ledger": [], "call": []}
    for body in map(paths.restored_in, _verified_lines(path)):
        for kind, value in body.items():
            parts.setdefault(kind, []).append(value)
    try:
        return replace(_assembled(parts), alike=paths.alike)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"this handrail cannot read {path}; upgrade handrail") from error


def _lines(recording: Recording) -> Iterator[Json]:
    """Yield the lines. The run id and the times, which always vary, get lines of their own."""
    goal = dict(recording.goal)
    tasks = goal.pop("tasks", [])
    yield {"handrail_recording": FORMAT, "run_id": recording.opened.run_id}
    yield {"goal": goal}
    yield from ({"task": task} for task in tasks)
    decided = ((entry["step"], {"ledger": entry}) for entry in recording.ledger)
    by_caller = defaultdict[str, list[CallRecord]](list)
    for call in recording.calls:
        by_caller[call.lease_id].append(call)
    bases, written = Bases(), list[CallRecord]()
    for _, body in merge(_arrivals(recording), decided, key=lambda pair: pair[0]):
        if (event := body.get("arrival")) and event["kind"] != "checking":
            calls = [call for each in callers_in([event]) for call in by_caller.pop(each, ())]
            # A turn stands alone, but the nodes of a graph continue each other's conversations.
            bases = bases if event["kind"] == "progress" else Bases()
            yield from _call_lines(calls, bases, len(written))
            written += calls
        yield body
    opened = [each for each in recording.arrivals if each["kind"] == "opened"]
    clock = {key: [each.get(key, 0) for each in opened] for key in _CLOCK}
    yield {"times": list(map(_times, recording.arrivals)), **clock}
    if recording.calls:
        yield {"call_times": [call.seconds for call in written]}
    yield {"end": recording.concluded}


def _call_lines(calls: list[CallRecord], bases: Bases, first: int) -> Iterator[Json]:
    """Yield calls, each as its difference from the call that is `back` calls earlier."""
    for number, timed in enumerate(calls, first):
        base, change = bases.difference(call := timed.model_copy(update={"seconds": 0.0}))
        bases.add(number, call)
        yield {"call": {"back": None if base is None else number - base, **change}}


def _assembled_calls(lines: list[Json], times: list[float]) -> list[CallRecord]:
    calls: list[Json] = []
    for line, seconds in zip(lines, times, strict=True):
        calls.append(patched(calls[-line["back"]] if line["back"] else {}, line))
        calls[-1]["seconds"] = seconds
    return list(map(CallRecord.model_validate, calls))


def _arrivals(recording: Recording) -> Iterator[tuple[int, Json]]:
    step = 0
    for event in recording.arrivals:
        step += is_turn(event)
        kept = _without(event, "run_id", *_CLOCK, *_TIMES)
        if "charges" in kept:  # charges are numbered across all the runs of a database
            kept["charges"] = [_without(charge, "number") for charge in kept["charges"]]
        if "change" in kept:  # the diff has the same content, in a readable form
            kept["change"] = kept["change"] | {"patch": ""}
        yield step, {"step": step, "arrival": kept}


def _times(event: Json) -> list[Any]:
    needed = [event["needed"]] if "needed" in event else []
    return [event.get("began", 0), event.get("seconds", 0), *needed]


def _assembled(parts: dict[str, list[Any]]) -> Recording:
    numbers, clock = count(1), {key: iter(parts.get(key, [[]])[0]) for key in _CLOCK}
    for event, times in zip(parts["arrival"], parts["times"][0], strict=True):
        event.update(zip(_TIMES, times, strict=False))
        if event["kind"] == "opened":
            event.update({key: next(clock[key], 0) for key in _CLOCK}, run_id=parts["run_id"][0])
        for charge in event.get("charges", ()):
            charge["number"] = next(numbers)
    return Recording(
        goal=Goal.model_validate({**parts["goal"][0], "tasks": parts["task"]}).to_json(),
        arrivals=[read_event(event).to_json() for event in parts["arrival"]],
        ledger=[Entry.model_validate(entry).to_json() for entry in parts["ledger"]],
        concluded=parts["end"][0],
        calls=_assembled_calls(parts["call"], parts.get("call_times", [[]])[0]),
    )


def _verified_lines(path: Path) -> Iterator[Json]:
    """Yield each line of the file without its checksum, after verifying it."""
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
        if body.pop("sum", None) != _checksum(previous, body) or "end" in previous:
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


def _checksum(previous: Json, body: Json) -> str:
    return blake2b(json.dumps([previous, body]).encode(), digest_size=4).hexdigest()


def _without(record: Json, *names: str) -> Json:
    return {name: value for name, value in record.items() if name not in names}


def _without_shared_paths(recording: Recording, paths: "Paths") -> Recording:
    """Drop the recorded values of shared keys that hold a path, as a replay cannot match them."""
    writes = [each.get("returned", each).get("shared", {}) for each in recording.arrivals]
    if origin := recording.opened.origin:  # it has the user's edits at the fork
        writes += [write["values"] for write in origin.start["shared"].values()]
    names = {name for write in writes for name in write if paths.redact(write[name]) != write[name]}
    arrivals = [dict(event) for event in recording.arrivals]
    for event in arrivals:
        if read := event.get("glimpse"):
            event["glimpse"] = read | {"shared": _without(read["shared"], *names)}
    concluded = recording.concluded and _without(recording.concluded, *names)
    return replace(recording, arrivals=arrivals, concluded=concluded)


class Paths:
    """Replaces the starts of this machine's paths with placeholders, and restores them."""

    def __init__(self, folder: Path, repo: Path | None) -> None:
        self._temp = Path(tempfile.gettempdir())
        self._roots = {
            "FOLDER": folder,
            "REPO": repo or folder,
            "PYTHON": Path(sys.prefix),
            "HOME": Path.home(),
        }
        self._names = {
            str(variant): name
            for name, root in reversed(self._roots.items())
            for variant in (root, root.resolve())
            if root.name
        }
        self._temp_numbers: dict[str, int] = {}
        generated = _GENERATED.replace("{name}", re.escape(repo.name) if repo else r"[^/\s]+")
        temps = "|".join(map(re.escape, {"/tmp", str(self._temp), str(self._temp.resolve())}))
        deep = [root for root in sorted(self._names, key=len, reverse=True) if root.count("/") > 1]
        shallow = [_PATH_START + re.escape(root) for root in self._names if root not in deep]
        local = [*map(re.escape, deep), f"(?:{temps}){generated}", *shallow]
        tops = "|".join(map(re.escape, {*_COMMON_TOP_FOLDERS, *os.listdir("/")} - {"dev"}))  # noqa: PTH208
        self.local = re.compile(rf"(?:{'|'.join(local)})(?![\w-])")
        """Matches the start of a path that differs between machines or between runs."""
        self._start = re.compile(
            f"{self.local.pattern}|{_PATH_START}/(?P<top>{tops})(?=/)|{_MARKER}"
        )

    def redact(self, value: Any) -> Any:
        return _map_strings(value, lambda text: self._start.sub(self._placeholder_for, text))

    def restored_in(self, value: Any) -> Any:
        return _map_strings(value, lambda text: _PLACEHOLDER.sub(self._path_for, text))

    def alike(self, recorded: Any, value: Any) -> bool:
        """Return whether two values are equal except for where paths start, as projects move."""
        if recorded == value:
            return True
        if isinstance(recorded, dict) and isinstance(value, dict):
            return self.alike([*map(list, recorded.items())], [*map(list, value.items())])
        if isinstance(recorded, list) and isinstance(value, list):
            return len(recorded) == len(value) and all(map(self.alike, recorded, value))
        if not (isinstance(recorded, str) and isinstance(value, str)):
            return False
        first, *parts = map(re.escape, self.local.split(recorded))
        start = rf"(?:{self.local.pattern}|/)\S*?"
        # Atomic groups: the earliest place for each part will do, so nothing is tried twice.
        middle = "".join(f"(?>{start}{part})" for part in parts[:-1])
        return bool(parts and re.fullmatch(f"{first}{middle}{start}{parts[-1]}", value))

    def _placeholder_for(self, found: re.Match[str]) -> str:
        if found[0] == _MARKER:  # the text itself has this marker, so escape it
            return f"{_MARKER}>"
        name = found["top"] or self._names.get(found[0])
        name = name or f"TEMP{self._temp_numbers.setdefault(found[0], len(self._temp_numbers) + 1)}"
        return f"{_MARKER}{name}>"

    def _path_for(self, found: re.Match[str]) -> str:
        if numbered := re.fullmatch(r"TEMP(\d+)", name := found[1]):
            return str(self._temp / f"tmp{numbered[1]:0>8}")
        return str(self._roots.get(name, f"/{name}")) if name else _MARKER


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
