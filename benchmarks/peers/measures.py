"""The four measures. Each raises unless the peer really did the work it is credited with."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from . import database
from .peer import Peer, Setup, Task
from .scripts import Rally, Script, Sleepers, Span, Spenders

Answer = dict[str, object]

REHEARSED_HANDOFFS = 20


def handoffs(
    peer: Peer,
    count: int,
    variant: str = "default",
    has_db: bool = True,
    most_seconds: float | None = None,
) -> Answer:
    """CPU and bytes a handoff, as two agents pass one piece of work back and forth."""
    if count < 1 or variant not in ("default", "lean"):
        raise ValueError("Give a count of at least 1, and the variant 'default' or 'lean'.")
    lean = variant == "lean"
    durable = rehearse(peer, lean) and has_db
    rally = Rally(count, most_seconds)
    with fresh_db() as db:
        play_out(peer, rally, db if has_db else None, lean)
        stored = round(database.size_of(db) / rally.calls) if db.exists() else None
    return {
        "cpu_ms": round(1000 * rally.cpu_seconds / rally.calls, 3),
        "bytes": stored,
        "durable": durable,
        "setting": peer.lean_setting if lean else peer.default_setting,
        **({"gave_up_at": rally.calls} if rally.calls < count else {}),
    }


def rehearse(peer: Peer, lean: bool) -> bool:
    """Whether each handoff is on disk before the receiver's model is called.

    Looking costs CPU, so it has a short rally of its own, which also warms the peer up.
    """
    on_disk: list[bool] = []
    with fresh_db() as db:

        def look(text: str, prompt: object) -> None:
            if text not in repr(prompt):
                raise RuntimeError("The receiver was not shown the work handed to it.")
            on_disk.append(database.holds(db, text))

        play_out(peer, Rally(REHEARSED_HANDOFFS, on_arrival=look), db, lean)
    return all(on_disk)


@contextmanager
def fresh_db() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "peer.db")


def play_out(peer: Peer, rally: Rally, db: Path | None, lean: bool) -> None:
    # Ample, since a peer may count several steps for one handoff.
    ending = play(peer, rally, Setup(db, lean, most_turns=10 * (rally.count + 1)))
    if not rally.stopped:
        raise RuntimeError(f"Ended after {rally.calls} of {rally.count} handoffs: {ending!r}")


def play(peer: Peer, rally: Rally, setup: Setup) -> Exception | str:
    """How it ended. Peers wrap a model's errors, so only `rally.stopped` tells ours from theirs."""
    try:
        ending: Exception | str = peer.rally(rally, setup) or "an end with no error"
    except Exception as raised:
        ending = raised
    if rally.calls == 0 or rally.out_of_turn:
        raise RuntimeError(f"The two agents did not take turns: {ending!r}")
    return ending


def loop(peer: Peer, most_seconds: float, most_calls: int) -> Answer:
    """What ends an endless exchange of handoffs, when every setting is the default."""
    rally = Rally(most_calls, most_seconds)
    ending = play(peer, rally, Setup())
    said = ending if isinstance(ending, str) else f"`{type(ending).__name__}`"
    return {"calls": rally.calls, "ending": None if rally.stopped else said}


def makespan(peer: Peer, lanes: int, tasks: Sequence[Task]) -> Answer:
    """Wall time for tasks with dependencies, from the first model call until the peer returns."""
    if peer.schedule is None:
        return {"none": True, "setting": peer.schedule_setting}
    # Some peers import more on their first call.
    warm = Task(id="warm", seconds=0, estimate=1, after=[], writes=[])
    peer.schedule(Sleepers({"warm": 0}), [warm], lanes)
    sleepers = Sleepers({task["id"]: task["seconds"] for task in tasks})
    peer.schedule(sleepers, tasks, lanes)
    ended = time.perf_counter()
    check_schedule(sleepers.spans, tasks, lanes)
    seconds = ended - min(span.began for span in sleepers.spans)
    return {"seconds": round(seconds, 3), "setting": peer.schedule_setting}


def check_schedule(spans: Sequence[Span], tasks: Sequence[Task], lanes: int) -> None:
    if sorted(span.task_id for span in spans) != sorted(task["id"] for task in tasks):
        raise RuntimeError("Not every task ran exactly once.")
    span_of = {span.task_id: span for span in spans}
    for task in tasks:
        began = span_of[task["id"]].began
        if any(span_of[earlier].ended > began for earlier in task["after"]):
            raise RuntimeError(f"Task {task['id']} began before one that it depends on ended.")
        if sum(span.began <= began < span.ended for span in spans) > lanes:
            raise RuntimeError(f"More than {lanes} tasks were running as {task['id']} began.")


def cap(peer: Peer, tokens: int, lanes: int) -> Answer:
    """Tokens served to agents that run at once under one cap: at best, and with no hook of ours."""
    names = [f"spender_{lane}" for lane in range(lanes)]

    def spent_by(spend: Callable[[Script, Sequence[str], int], None]) -> int:
        spenders = Spenders()
        spend(spenders, names, tokens)
        return spenders.spent

    unaided = spent_by(peer.spend)
    hooked = spent_by(peer.spend_hooked) if peer.spend_hooked else unaided
    return {
        "spent": min(hooked, unaided),
        "setting": peer.spend_hooked_setting if hooked < unaided else peer.spend_setting,
        "spent_unaided": unaided,
        "setting_unaided": peer.spend_setting,
    }
