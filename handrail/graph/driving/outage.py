"""When a database server restarts, every driver loses its lock. Each may come back as a new one."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from handrail.errors import InputError, StorageError
from handrail.state import StateView
from handrail.store import Place
from handrail.store.connection import SECONDS_TO_COME_BACK

_log = logging.getLogger("handrail")


@dataclass(frozen=True)
class Outage:
    place: Place
    run_id: str
    up_since: object
    last: StateView
    is_stopped: Callable[[], bool]

    def is_over(self) -> bool:
        """Waits. Never if only this driver was cut off, or if another has had the run since."""
        deadline, was_away = time.monotonic() + SECONDS_TO_COME_BACK, False
        while self.up_since and time.monotonic() < deadline and not self.is_stopped():
            with suppress(InputError, StorageError), self.place.open() as store:
                stored = store.checkpoints.view(store.checkpoints.latest(self.run_id))
                was_away = was_away or store.connection.up_since != self.up_since
                return was_away and _openings(stored) == _openings(self.last)
            if not was_away:
                patience = f"the run goes on if it is back within {SECONDS_TO_COME_BACK} s"
                _log.warning("run %s: cannot reach %s; %s", self.run_id, self.place.where, patience)
            was_away = True
            time.sleep(0.5)
        return False


def _openings(view: StateView) -> int:
    return sum(arrival["kind"] == "opened" for arrival in view.state["arrivals"])
