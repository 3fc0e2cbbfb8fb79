"""The reducers that share storage give what the plain ones give, and never change an old value."""

import pytest
from hypothesis import given, strategies as st

from handrail.reducers import append, deep_merge
from handrail.reducers.persistent import Log, append_to_log, merge_into_layers
from tests.kit import numbered, team

ITEMS = st.lists(st.integers(), max_size=3)
PATCHES = st.builds(
    lambda start, count, patch: {f"t{n}": patch for n in range(start, start + count)},
    st.integers(0, 300),
    st.sampled_from([1, 2, 150]),
    st.dictionaries(st.sampled_from("abc"), st.integers()),
)


@pytest.mark.parametrize(
    ("shared", "plain", "empty", "writes"),
    [(append_to_log, append, [], ITEMS), (merge_into_layers, deep_merge, {}, PATCHES)],
)
@given(st.data())
def test_any_earlier_value_can_be_written_to(shared, plain, empty, writes, data):
    values = [(empty, empty)]
    for back, write in data.draw(st.lists(st.tuples(st.integers(0, 2), writes), max_size=8)):
        ours, expected = values[-1 - min(back, len(values) - 1)]
        values.append((shared(ours, write), plain(expected, write)))
    for ours, expected in values:
        assert (ours == expected, list(ours), len(ours)) == (True, list(expected), len(expected))


@given(st.slices(5), st.integers(-3, 2))
def test_a_log_ends_where_it_did_when_it_was_made(part, index):
    append_to_log(log := Log([0, 1, 2]), [3, 4])
    assert (log[part], log[index], [*reversed(log)]) == ([0, 1, 2][part], index % 3, [2, 1, 0])


def test_a_run_does_not_copy_its_ledger_or_its_frontier_at_each_write():
    states = []
    team(lambda turn: "work").start(numbered(50)).finish(lambda view: states.append(view.state))
    assert len({id(state["ledger"]._items) for state in states[2:]}) == 1
    assert len({id(state["frontier"].maps[1]) for state in states}) == 1
