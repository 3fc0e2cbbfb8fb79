"""A recording as a run of its own, in memory: replayed up to a step, and then as any other."""

from contextlib import suppress
from functools import partial

from handrail.graph.driving.drive import Drive
from handrail.graph.replaying.playback import Enough, Playback
from handrail.graph.replaying.replay import replayed_states
from handrail.graph.wiring import wire
from handrail.runtime.site import Site
from handrail.state import Charge, Goal, Recording, Roster
from handrail.state.step import When, step_number
from handrail.store import Payer, Place, Store


def load_recording(
    recording: Recording, roster: Roster, site: Site, goal: Goal | None, when: When | None
) -> Drive:
    opened = recording.opened
    first = opened.origin.step if opened.origin else 0
    step = step_number(-1 if when is None else when, first, recording.steps, "the recording")
    store, playback = Store(), Playback(recording, roster, goal, step)
    store.add_run(opened.run_id, playback.goal.to_json(), None, None)
    with suppress(Enough):
        for _ in replayed_states(playback, partial(wire, roster), store.saver, "sync"):
            pass
    journal = store.journal(opened.run_id)
    for arrival in playback.handed_out:
        for charge in map(Charge.model_validate, arrival.get("charges", ())):
            payer = Payer("", charge.task_id, charge.role)
            journal.charge(payer, charge.usage, charge.basis, charge.note)
    return Drive(opened.run_id, roster, site, Place(store), has_edits=opened.branch is None)
