"""The simulator finds no broken promise, and finds each one that is broken on purpose."""

import itertools
import json
from contextlib import suppress
from importlib import import_module

import pytest
from pydantic import BaseModel

from handrail import Goal, InputError, Limits, Role, Task, Team, Transfer, Workspace
from handrail.budget import Budget
from handrail.budget.budget import Fit
from handrail.models import Kind
from handrail.nodes.scheduler import Availability, Scheduler
from handrail.runtime.steering import Steering
from handrail.state import Draft, Roster, handoffs
from handrail.store import Journal
from handrail.testing import BrokenPromise, simulate

pytestmark = pytest.mark.replays_itself

SEEDS_THAT_FOUND_FAULTS = [1098, 1900, 4087, 4180]


@pytest.mark.parametrize("seed", [*range(24), *SEEDS_THAT_FOUND_FAULTS])
@pytest.mark.slow
def test_every_promise_holds_through_a_night(seed):
    assert simulate(seeds=[seed]).runs == 1


@pytest.mark.slow
def test_a_driver_may_die_at_every_write():
    team = Team([Role(id="worker", agent=...)], Limits(max_tokens=900), Workspace())
    goal = Goal(id="goal", tasks=[Task(id="t", writes="a", check="test")])
    tally = simulate(team, goal, seeds=[1], every_write=True)
    assert tally.kills == tally.runs - 1 > 25
    assert tally.entries["landed"] == tally.runs


def test_a_seed_fixes_the_whole_night():
    first, again, other = (simulate(seeds=seeds) for seeds in ([2, 3], [2, 3], [4, 5]))
    assert first == again != other
    assert first.kills and first.turns


def test_a_simulation_that_shows_nothing_says_so():
    team = Team([Role(id="worker", agent=..., gates=[lambda handoff: "Never."])])
    with pytest.warns(UserWarning, match="no work was ever accepted"):
        simulate(team, Goal(id="goal", tasks=[Task(id="t")]), seeds=5)
    with pytest.raises(InputError, match="no seed"):
        simulate(seeds=0)


def test_a_users_roles_gates_and_limits_are_used_and_their_agents_are_not():
    class Essay(BaseModel):
        words: int

    judged = []

    def is_short(handoff):
        judged.append(handoff.output)
        return "Too long." if handoff.output.words > 5 else None

    team = Team(
        [
            Role(id="writer", agent="openai:never-called", output=Essay, gates=[is_short]),
            Role(id="editor", agent=["no-such-command"], lane="reviewer"),
        ],
        Limits(max_children=2, max_usd=20),
    )
    tally = simulate(team, seeds=3, outputs=[Essay(words=3), Essay(words=9)])
    assert {essay.words for essay in judged} == {3, 9}
    assert tally.entries["accepted"] and tally.entries["refused"]


def test_a_gate_that_is_not_pure_is_caught_with_a_seed_that_shows_it_again():
    def moody(handoff):
        return f"Refusal {next(calls)}."

    calls = itertools.count()
    team = Team([Role(id="worker", agent=..., gates=[moody])])
    with pytest.raises(BrokenPromise, match=r"(?s)P10 is broken.*simulate with seeds=\[") as caught:
        simulate(team)
    with pytest.raises(BrokenPromise, match="P10"):
        simulate(team, seeds=[caught.value.seed])


def module(name):
    return import_module(f"handrail.{name}")


def no_cap_on_a_task(patch):
    patch(module("nodes.queue"), "task_cap", lambda *_: None)
    patch(module("graph.edges"), "exceeded", lambda *_: None)


def reservations_ignore_the_caps(patch):
    patch(Budget, "fit", lambda self, want, *_, **__: Fit(want.most))


def a_kill_refunds_what_was_reserved(patch):
    patch(Journal, "charge_abandoned", lambda self: None)


def no_cap_on_lanes(patch):
    patch(Scheduler, "_has_room", lambda self: True)
    start = (session := module("runtime.session").Session)._start

    def start_all(self, view):
        view.limits = view.limits.model_copy(update={"max_children": 99})
        start(self, view)

    patch(session, "_start", start_all)


def lanes_go_in_waves(patch):
    assign = Scheduler.assign
    patch(Scheduler, "assign", lambda self: self._leases or assign(self))


def text_moves_a_task(patch):
    def obeying(turn, returned):
        with suppress(AttributeError, TypeError, ValueError):
            return Transfer(json.loads(returned.output)["to"])
        return as_recorded(turn, returned)

    as_recorded = module("runtime.turns").as_recorded
    patch(module("runtime.turns"), "as_recorded", obeying)


def constraints_are_dropped(patch):
    contract = handoffs._terms
    patch(handoffs, "_terms", lambda *given: contract(*given) | {"constraints": []})


def a_split_may_bring_anything(patch):
    patch(module("rules.splits"), "_own_check_or_review", lambda *_: ())


def scopes_never_overlap(patch):
    patch(module("models.globs").GlobIndex, "overlapping", lambda *_, **__: [])


def any_file_may_be_changed(patch):
    patch(module("runtime.turns"), "forbidden", lambda *_: [])


def checks_are_not_run(patch):
    patch(module("runtime.jobs"), "_check", lambda *_: None)


def reviewers_are_not_asked(patch):
    patch(Roster, "reviewers_for", lambda *_: [])


def reviewers_see_the_reasoning(patch):
    patch(handoffs, "_for_reviewer", lambda *given: handoffs._for_worker(*given, None))


def charges_are_not_logged(patch):
    log = Draft.log
    patch(Draft, "log", lambda self, kind, *rest: kind == Kind.CHARGED or log(self, kind, *rest))


def the_journal_is_not_consulted(patch):
    patch(Journal, "recorded", lambda *_: None)


def a_decision_is_not_pure(patch):
    turns = itertools.count()
    patch(Availability, "_load", lambda staff, role: next(turns) % 5)


BREAKS = [
    ("P1", no_cap_on_a_task, 6),
    ("P2", reservations_ignore_the_caps, 5),
    ("P2", a_kill_refunds_what_was_reserved, 26),
    ("P3", no_cap_on_lanes, 6),
    ("P3", lanes_go_in_waves, 96),
    ("P4", text_moves_a_task, 93),
    ("P5", constraints_are_dropped, 0),
    ("P5", a_split_may_bring_anything, 28),
    ("P6", scopes_never_overlap, 7),
    ("P6", any_file_may_be_changed, 29),
    ("P7", checks_are_not_run, 123),
    ("P7", reviewers_are_not_asked, 0),
    ("P7", reviewers_see_the_reasoning, 0),
    ("P8", charges_are_not_logged, 0),
    ("P9", the_journal_is_not_consulted, 4),
    ("P10", a_decision_is_not_pure, 6),
]


@pytest.mark.parametrize(("promise", "break_it", "first_seed"), BREAKS)
@pytest.mark.slow
def test_a_broken_promise_is_caught(promise, break_it, first_seed, monkeypatch):
    """Any seeds would do. The first one here saves the search."""
    monkeypatch.setattr("handrail.testing.simulation.steering._MOST_ACTIONS", 0)
    break_it(monkeypatch.setattr)
    with pytest.raises(BrokenPromise) as caught:
        simulate(seeds=range(first_seed, first_seed + 300))
    assert caught.value.promise == promise


def test_an_amendment_that_does_not_wait_for_its_cancelled_turns_is_caught(monkeypatch):
    due = Steering.due
    monkeypatch.setattr(Steering, "due", lambda self, view, running: due(self, view, frozenset()))
    with pytest.raises(BrokenPromise, match="was called off, and still runs"):
        simulate(seeds=range(6, 300))
