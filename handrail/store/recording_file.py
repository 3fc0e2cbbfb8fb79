"""A recording as text: one JSON object a line, in the order in which things happened.

Each line ends in a sum over itself and the line before. So an edit or a gap shows where it is, and
a change to the run alters only its own lines in a diff, and the one after.
"""

import json
import re
import stat
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from heapq import merge
from itertools import count
from pathlib import Path
from typing import Any

from handrail.errors import InputError
from handrail.keys import Keys
from handrail.state import Entry, Goal, Json, Recording, read_arrival
from handrail.state.arrivals import is_turn
from handrail.store.files import PRIVATE_FILE, is_part_of_a_database, make_room_for, write_whole
from handrail.store.paths import Paths

FORMAT = 2

_TIMES = ("began", "seconds", "needed")
"""Running totals: on each line, one slow or dear turn would change all the lines after it."""
_UNSEEN = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # a terminal or an editor obeys these


def write_recording(recording: Recording, path: Path, keys: Keys, paths: Paths) -> None:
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
    for arrival in recording.arrivals:
        step += is_turn(arrival)
        kept = _without(arrival, "run_id", *_TIMES)
        if "charges" in kept:  # they are numbered across all the runs of a database
            kept["charges"] = [_without(charge, "number") for charge in kept["charges"]]
        if "change" in kept:  # the diff says the same, where it can be read and searched
            kept["change"] = kept["change"] | {"patch": ""}
        yield step, {"step": step, "arrival": kept}


def _times(arrival: Json) -> list[Any]:
    needed = [arrival["needed"]] if "needed" in arrival else []
    return [arrival.get("began", 0), arrival.get("seconds", 0), *needed]


def _assembled(parts: dict[str, list[Any]]) -> Recording:
    numbers = count(1)
    for arrival, times in zip(parts["arrival"], parts["times"][0], strict=True):
        arrival.update(zip(_TIMES, times, strict=False))
        if arrival["kind"] == "opened":
            arrival["run_id"] = parts["run_id"][0]
        for charge in arrival.get("charges", ()):
            charge["number"] = next(numbers)
    return Recording(
        goal=Goal.model_validate({**parts["goal"][0], "tasks": parts["task"]}).to_json(),
        arrivals=[read_arrival(arrival).to_json() for arrival in parts["arrival"]],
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
