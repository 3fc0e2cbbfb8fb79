"""The values of a user's graph come back from JSON as they were, and reading them runs nothing."""

import json
import os
import re
import subprocess
import sys
import threading
from base64 import b64encode
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from datetime import UTC
from enum import Enum, Flag, IntEnum, StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import ormsgpack
import pytest
from hypothesis import given, settings, strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel, ConfigDict, PrivateAttr, RootModel, create_model

from handrail.secrets import Secrets
from handrail.state.objects import Objects, Unstored
from handrail.state.values import ValueTable, ValueWriter, read_alone, stored_alone

T = TypeVar("T")
KEY = "sk-made-up-0123456789abcdefghij"


class Note(BaseModel):
    body: Any
    stars: int = 3
    _own: Any = PrivateAttr(None)

    @cached_property
    def lock(self):
        return threading.Lock()


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Page(BaseModel, Generic[T]):
    item: T


class Root(RootModel[Any]):
    pass


@dataclass
class Box(Generic[T]):
    item: T

    @cached_property
    def lock(self):
        return threading.Lock()


@dataclass(frozen=True, slots=True)
class Tag:
    item: Any


class Pair(NamedTuple):
    left: Any
    right: Any


Colour = Enum("Colour", {"RED": "red", "MIXED": (1, 2)})
Level, Mood, Access = IntEnum("Level", "LOW"), StrEnum("Mood", "CALM"), Flag("Access", "READ WRITE")


def note(body, own):
    made = Note(body=body)
    made._own = own
    return made


# A small alphabet, so that values often begin alike, and look like the table's own words.
texts = st.one_of(
    st.sampled_from(["", "a", "list", "text", "1", "two words", "\0", "\ud800", "é" * 61]),
    st.lists(st.sampled_from(["x" * 40, "\n", "\r\n", "\u2028", "y"])).map("".join),
    st.text(st.characters()),
)
hashable_scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 0.0, -0.0, 1.0, 2**63, -(2**70), 10**400]),
    st.sampled_from([*Colour, *Level, *Mood, Access.READ | Access.WRITE, Access(0)]),
    st.sampled_from([Path("a/b"), re.compile("a+", re.I), UTC, ZoneInfo("Europe/Oslo")]),
    texts,
    st.integers(),
    st.floats(allow_nan=False),
    st.binary(),
    st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda each: each.replace(fold=0)),
    st.dates() | st.times() | st.timedeltas() | st.uuids() | st.ip_addresses(),
    st.decimals(allow_nan=False),
)
keys = st.recursive(
    hashable_scalars,
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner) | st.builds(Tag, inner),
    max_leaves=3,
)
scalars = st.one_of(
    hashable_scalars,
    st.just(float("nan")),
    st.binary().map(bytearray),
    st.lists(st.floats(allow_nan=False)).map(np.array),
    st.sets(keys, max_size=3),
    st.lists(keys, max_size=3).map(Counter),
    st.builds(HumanMessage, texts.filter(str.isascii), id=st.sampled_from([None, "1"])),
    st.just(AIMessage("", tool_calls=[{"name": "look", "args": {"at": 1}, "id": "call"}])),
)


def containers_of(inner):
    lists, dicts = st.lists(inner, max_size=4), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        st.builds(deque, lists, st.sampled_from([None, 0, 5])),
        dicts,
        dicts.map(OrderedDict),
        st.builds(defaultdict, st.sampled_from([None, list, int]), dicts),
        st.builds(note, inner, inner),
        st.dictionaries(st.sampled_from(["a", "two words"]), inner).map(Open.model_validate),
        st.builds(Page[Any], item=inner) | st.builds(Root, inner),
        st.builds(Box, inner) | st.builds(Pair, inner, inner),
        st.builds(Send, st.just("node"), inner) | st.builds(Overwrite, inner),
        st.builds(Command, update=inner),
        st.builds(ToolMessage, st.just("done"), tool_call_id=st.just("call"), artifact=inner),
    )


values = st.recursive(scalars, containers_of, max_leaves=6)


def exactly(value):
    """Describe a value, so that two compare equal only with the same types at every depth."""
    if isinstance(value, BaseModel):
        parts = exactly(value.__getstate__() | {"vars": vars(value)})
    elif is_dataclass(value):
        parts = [exactly(getattr(value, each.name)) for each in fields(value)]
    elif isinstance(value, Send):
        parts = value.node, exactly(value.arg)
    elif isinstance(value, dict):
        parts = getattr(value, "default_factory", None), *map(exactly, value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(map(exactly, value), key=repr)
    elif isinstance(value, list | tuple | deque):
        parts = getattr(value, "maxlen", None), *map(exactly, value)
    elif isinstance(value, np.ndarray):
        parts = value.dtype, value.shape, value.tobytes()
    else:
        parts = repr(value)
    return type(value), parts


def through_json(value):
    """The database has both JSON and MessagePack, which has the narrower integers and texts."""
    return ormsgpack.unpackb(ormsgpack.packb(json.loads(json.dumps(value, allow_nan=False))))


def new_writer(rows=()):
    return ValueWriter(through_json(rows), Objects(), Secrets(keys=[KEY]))


def elsewhere(writer, stored):
    """Read a value as another process would. Return it, and what could not be rebuilt."""
    missing = []
    return ValueTable(through_json(writer.rows)).read(through_json(stored), missing), missing


def copied(value):
    writer = new_writer()
    return elsewhere(writer, writer.add(value))


@settings(max_examples=150)
@given(st.lists(values, min_size=1, max_size=4), st.data())
def test_any_value_comes_back_with_its_types_even_from_a_writer_that_was_rebuilt(parts, data):
    lists = st.lists(st.integers(0, len(parts) - 1), max_size=5)
    added = [*parts, *([parts[at] for at in data.draw(lists)] for _ in range(4))]
    rebuilt_at = data.draw(st.sets(st.integers(0, len(added) - 1)))
    whole, writer, stored = new_writer(), new_writer(), []

    for place, value in enumerate(added):
        writer = new_writer(writer.rows) if place in rebuilt_at else writer
        stored.append(writer.add(value))
        assert whole.add(value) == stored[-1]

    assert writer.rows == whole.rows
    for value, each in zip(added, stored, strict=True):
        found, missing = elsewhere(writer, each)
        assert (exactly(found), missing) == (exactly(value), [])
        assert new_writer(writer.rows).add(found) == each
        through_json(writer.plain(each))


def test_a_growing_list_costs_only_its_new_items():
    writer, messages, sizes = new_writer(), [], []
    for number in range(100, 300):
        messages.append(HumanMessage(f"Message {number}. " * 10, id=str(number)))
        before = len(writer.rows)
        stored = writer.add({"messages": messages, "topic": "owls"})
        sizes.append(len(json.dumps(writer.rows[before:])))

    assert max(sizes[1:]) < 2 * len(messages[0].text) + 100
    assert elsewhere(writer, stored) == ({"messages": messages, "topic": "owls"}, [])


def test_a_growing_text_costs_only_its_new_lines():
    writer, lines = new_writer(), [f"This is line {number} of it.\n" for number in range(50)]
    for end in range(len(lines) + 1):
        writer.add("".join(lines[:end]))

    assert json.dumps(writer.rows).count("line 10 ") == 1


def test_values_that_share_a_row_are_read_as_separate_copies():
    (first, second), _ = copied([["a"], ["a"]])
    first.append("b")

    assert second == ["a"]


def test_a_value_that_is_changed_in_place_is_stored_again():
    writer, message = new_writer(), AIMessage("Before")
    before = writer.add(message)
    message.content, message.additional_kwargs["seen"] = "After", True

    assert writer.read(writer.add(message)) == message
    assert writer.read(before) == AIMessage("Before")


def test_models_that_differ_only_in_a_type_stay_apart():
    bodies = [1, 1.0, True, "1", b"1", bytearray(b"1"), [1], (1,), Level.LOW]
    notes = [*(Note(body=each) for each in bodies), Note(body=1, stars=3), Open(body=1, stars=3)]

    assert exactly(copied(notes * 2)[0]) == exactly(notes * 2)


def test_equal_sets_share_a_row_whatever_their_order():
    writer, first, second = new_writer(), {0, 8}, set()
    second.update([8, 0])

    assert list(first) != list(second)
    assert writer.add(first) == writer.add(second)


def test_what_an_object_has_only_cached_is_not_stored():
    objects = [Note(body=1), Box[int](1)]
    assert all(each.lock for each in objects)

    assert copied(objects) == ([Note(body=1), Box(1)], [])


@pytest.mark.parametrize(
    "value",
    [
        KEY,
        {KEY: 1},
        [f"{'A long line. ' * 9}\nBearer {KEY}\nAnother line."],
        f"\ud800 {KEY}",
        KEY.encode(),
        Path(KEY),
        note(1, own=KEY),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_api_key_is_never_stored_and_this_process_still_has_it(value):
    writer = new_writer()
    stored = writer.add(value)

    assert writer.hidden_key == "key"
    assert KEY not in repr([writer.rows, stored, elsewhere(writer, stored)])
    assert exactly(writer.read(stored)) == exactly(value)


def test_another_process_reads_the_name_of_a_key_in_its_place():
    assert copied({"header": f"Bearer {KEY}"}) == ({"header": "Bearer [key]"}, [])


def test_a_value_stored_alone_reports_its_key():
    objects, secrets = Objects(), Secrets(keys=[KEY])
    stored, key = stored_alone("owls", objects, secrets)

    assert (read_alone(through_json(stored), objects), key) == ("owls", None)
    assert stored_alone([KEY], objects, secrets)[1] == "key"


def test_an_object_with_no_stored_form_is_kept_in_this_process_and_is_missing_in_another():
    writer, lock = new_writer(), threading.Lock()
    stored = writer.add({"lock": lock, "count": 1})
    found, missing = elsewhere(writer, stored)

    assert writer.read(stored)["lock"] is lock
    assert (type(found["lock"]), found["count"]) == (Unstored, 1)
    assert missing == ["a lock, which cannot be stored"]
    assert writer.plain(stored) == {"lock": "<lock>", "count": 1}
    assert copied(found)[1] == missing


def test_a_value_that_contains_itself_is_kept_in_this_process():
    writer, loop = new_writer(), []
    loop.append(loop)

    assert writer.read(writer.add(loop)) is loop
    assert copied(loop)[1] == ["a list, which cannot be stored"]


def test_the_values_of_unstored_names_are_left_out():
    writer = new_writer()
    stored = writer.add_pairs([("private", "hush"), ("public", "hello")], unstored={"private"})

    assert "hush" not in json.dumps(writer.rows)
    assert [writer.read(each) for _, each in writer.pairs(stored)] == ["hush", "hello"]


def read_with_class(value, old, new):
    """Read a value in a program that has the class `new` in place of `old`, or has neither."""
    writer, objects, missing = new_writer(), Objects(), []
    stored = writer.add(value)
    name = objects.remember_class(new) if new else "gone:Gone"
    text = json.dumps(writer.rows).replace(writer.objects.remember_class(old), name)
    return ValueTable(json.loads(text), objects).read(stored, missing), missing


@pytest.mark.parametrize(
    ("value", "cls", "shown"),
    [
        (Note(body=1), Note, {"body": 1, "stars": 3}),
        (Pair(1, 2), Pair, {"left": 1, "right": 2}),
        (Colour.RED, Colour, "red"),
        ({Tag(1)}, Tag, [{"item": 1}]),
        ({Tag(1): 2}, Tag, {"{'item': 1}": 2}),
    ],
)
def test_a_value_whose_class_is_missing_is_read_as_plain_data(value, cls, shown):
    missing = ["a gone:Gone, and this program has not imported that class"]

    assert read_with_class(value, cls, None) == (shown, missing)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            create_model("Old", kept=int, dropped=int),
            create_model("New", added=(list, [1]), kept=(int, 0)),
        ),
        (
            make_dataclass("Old", ["kept", "dropped"]),
            make_dataclass("New", ["kept", ("added", list, field(default_factory=lambda: [1]))]),
        ),
        (
            make_dataclass("Old", ["kept", "dropped"], slots=True),
            make_dataclass("New", ["kept", ("added", int, 1)], slots=True),
        ),
        (namedtuple("Old", "dropped kept"), namedtuple("New", "kept added", defaults=[1])),
    ],
    ids=["model", "dataclass", "slots", "named tuple"],
)
def test_a_class_may_gain_a_field_with_a_default_and_lose_another(old, new):
    assert read_with_class(old(kept=5, dropped=6), old, new) == (new(kept=5), [])


@pytest.mark.parametrize(
    ("value", "new"),
    [(Colour.RED, Mood), (Pair(1, 2), namedtuple("Triple", "left middle right")), (Tag(1), Note)],
)
def test_a_value_that_does_not_fit_its_changed_class_is_reported(value, new):
    _, [missing] = read_with_class(value, type(value), new)

    assert missing.endswith("which does not fit that class as it is in this program")


def test_reading_calls_none_of_the_code_of_a_class():
    called = []

    @dataclass
    class Watched:
        item: list = field(default_factory=lambda: called.append("factory"))
        switch = property(fset=lambda *_: called.append("setter"))

        def __post_init__(self):
            called.append("init")

    objects = Objects()
    row = ["fields", None, 0, objects.remember_class(Watched), "item", 1, "switch", 2]

    assert ValueTable([row], objects).read([0]).item == 1
    assert called == []


def test_hostile_rows_import_nothing_and_run_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()\nclass Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [("planted", "Thing"), (os.__name__, "mkdir"), (subprocess.__name__, "Popen")]
    rows = []
    for module, name in [*calls, ("builtins", "open"), ("logging", "FileHandler")]:
        full = f"{module}:{name}"
        rows += [["enum", full, "ran"], ["fields", full, "args", "ran"], ["model", full, "", None]]
        constructor = {"lc": 2, "type": "constructor", "id": [module, name], "args": ["ran"]}
        forms = [("json", json.dumps(constructor).encode())]
        forms += [("pickle", f"c{module}\n{name}\n(Vran\ntR.".encode())]
        for code, argument in enumerate(["ran", ["ran"], {"path": "ran"}, "ran", {}, {}]):
            packed = ormsgpack.packb([module, name, argument, "__call__"])
            forms += [("msgpack", ormsgpack.packb(ormsgpack.Ext(code, packed)))]
        rows += [["serialized", form, b64encode(data).decode(), "shown"] for form, data in forms]

    for kind, *items in rows:
        found = ValueTable([[kind, None, 0, *items]]).read([0])
        assert isinstance(found, str | list | dict)

    assert "planted" not in sys.modules
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "value",
    [
        np.int64(3),
        np.float32(0.5),
        np.bool_(True),
        np.float64(2),
        [0.1, -0.0, 2e300] * 20,
    ],
    ids=lambda value: type(value).__name__,
)
def test_numpy_scalars_and_long_vectors_come_back_the_same(value):
    stored, _ = stored_alone(value, Objects(), Secrets())
    back = read_alone(json.loads(json.dumps(stored)), Objects())
    assert (type(back), repr(back)) == (type(value), repr(value))
