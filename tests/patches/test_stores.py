"""What the hook around a store's operations relies on."""

from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from handrail.patches.stores import OPERATIONS

HOOKED = {prefix + name for name in OPERATIONS for prefix in ("", "a")}


def test_a_store_has_no_other_operation():
    methods = {name for name, value in vars(BaseStore).items() if callable(value)}
    assert {name for name in methods if name[0] != "_"} == {*HOOKED, "batch", "abatch"}


def test_the_usual_store_does_not_replace_one():
    assert HOOKED.isdisjoint(vars(InMemoryStore))
