"""The notes and amendments that people have stored for a run's current or next driver."""

import json
from functools import reduce
from itertools import takewhile

from handrail.models import Json
from handrail.models.steering import Amendment, Note
from handrail.reducers.merging import deep_merge
from handrail.state import StateView
from handrail.store.connection import Connection
from handrail.store.workers import Payloads


def mark_not_done(connection: Connection, run_id: str) -> None:
    """Record that a run has work to do again, so that `clean` does not remove it."""
    connection.write("UPDATE handrail_runs SET done_at = NULL WHERE run_id = ?", run_id)


class StoredSteering:
    """What is stored for one run. Nothing is removed: the run's events say what was taken up."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._db, self._run_id, self._payloads = connection, run_id, Payloads(connection, run_id)
        self._notes: list[Note] = []
        self._amendments: list[Amendment] = []
        self._taken: set[str] = set()
        self._last_read = self._events_seen = 0

    def add(self, given: Note | Amendment, spec: Json | None = None) -> None:
        """Store a note or an amendment. With it, `spec` becomes the run's stored spec."""
        with self._db.use(lock_run=self._run_id) as sql:
            self._db.make_durable()
            self._payloads.send("steering", given.to_json())
            mark_not_done(self._db, self._run_id)
            if spec is not None:
                statement = "UPDATE handrail_runs SET spec = ? WHERE run_id = ?"
                sql.execute(statement, (json.dumps(spec), self._run_id))

    def poll(self) -> bool:
        """Read what has been stored since the last call, and return whether there was any."""
        payloads = self._payloads.listed("steering", after=self._last_read)
        for number, label in payloads:
            self._last_read = number
            if "goal" in label:
                self._amendments.append(Amendment.model_validate(label))
            else:
                self._notes.append(Note.model_validate(label))
        return bool(payloads)

    @property
    def latest(self) -> Amendment | None:
        return self._amendments[-1] if self._amendments else None

    @property
    def has_new_settings(self) -> bool:
        """Whether the stored spec has another team than the one that the run began with."""
        return any(each.settings for each in self._amendments)

    def notes(self, view: StateView) -> list[Note]:
        """Return the notes that the state does not have."""
        self._catch_up(view)
        return [note for note in self._notes if note.id not in self._taken]

    def amendment(self, view: StateView) -> Amendment | None:
        """Return the amendments that the state does not have, as one. The latest goal counts."""
        self._catch_up(view)
        newest = [*takewhile(lambda each: each.id not in self._taken, self._amendments[::-1])]
        return reduce(_merged, newest[::-1]) if newest else None

    def _catch_up(self, view: StateView) -> None:
        if self._notes or self._amendments:
            events = view.state["arrivals"]
            for event in events[self._events_seen :]:
                given = [*event.get("notes", ()), event.get("amendment")]
                self._taken.update(each["id"] for each in given if each)
            self._events_seen = len(events)


def _merged(earlier: Amendment, later: Amendment) -> Amendment:
    return later.model_copy(
        update={
            "limits": deep_merge(earlier.limits, later.limits),
            "former_limits": later.former_limits | earlier.former_limits,
            "settings": list(dict.fromkeys([*earlier.settings, *later.settings])),
        }
    )
