"""Each reducer with a key's type, its writes, and their result as worked out without it."""

from functools import reduce
from typing import Annotated, Any

from hypothesis import strategies as st
from pydantic import Field

from handrail import reducers as r

names = st.sampled_from("abc")
numbers = st.integers(-3, 3)
lists = st.lists(numbers, max_size=3)
trees = st.recursive(numbers, lambda inner: st.dictionaries(names, inner), max_leaves=4)
records = st.lists(st.fixed_dictionaries({"id": names, "value": numbers}), max_size=3)
entries = st.dictionaries(names, st.none() | numbers)
changes = st.fixed_dictionaries({}, optional={"add": lists, "drop": lists})


def chained(writes):
    return [item for write in writes for item in write]


def distinct(writes):
    items = chained(writes)
    return [item for place, item in enumerate(items) if item not in items[:place]]


def nested(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: nested(old.get(key), value) for key, value in new.items()}


def by_id(writes):
    return list({record["id"]: record for record in chained(writes)}.values())


def by_key(writes):
    latest = {key: value for write in writes for key, value in write.items()}
    return {key: value for key, value in latest.items() if value is not None}


def queued(writes):
    queue = set()
    for write in writes:
        queue = queue - {*write.get("drop", ())} | {*write.get("add", ())}
    return sorted(queue)


def first(writes):
    return writes[0]


CASES = {
    "append": (r.append, list[int], lists, chained),
    "union of lists": (r.union, list, st.lists(numbers | lists, max_size=3), distinct),
    "union of sets": (r.union, set[int], st.sets(numbers), lambda writes: set(chained(writes))),
    "deep_merge": (r.deep_merge, dict, st.dictionaries(names, trees), lambda w: reduce(nested, w)),
    "merge_by_id": (r.merge_by_id, list[dict], records, by_id),
    "merge_by_key": (r.merge_by_key, dict, entries, by_key),
    "sorted_queue": (r.sorted_queue, list[int], changes, queued),
    "add": (r.add, int, numbers, sum),
    "maximum of ints": (r.maximum, int, st.integers(-5, 1), max),
    "maximum of floats": (r.maximum, float, st.sampled_from([-3.0, -1.5, 0.0]), max),
    "write_once of bools": (r.write_once, bool, st.booleans(), first),
    "write_once of ints": (r.write_once, int, st.integers(0, 1), first),
    "write_once of text": (r.write_once, str, st.sampled_from(["", "a"]), first),
    "write_once of lists": (r.write_once, list[int], lists, first),
    "write_once of dicts": (r.write_once, dict, entries, first),
    "replace": (r.replace, int, numbers, lambda writes: writes[-1]),
}


def hints(reducer, kind, untyped=True):
    """The ways to annotate a key. Those that take `None` come last."""
    notes = (reducer, r.delta(reducer))
    return [
        *(Annotated[kind, note] for note in notes),
        *(Annotated[kind, "Before", note, Field(description="After")] for note in notes),
        *(Annotated[kind | None, note] for note in notes),
        *(Annotated[kind, note] | None for note in notes),
        *(Annotated[Any, note] for note in notes if untyped),
    ]
