"""When a database server restarts, every driver loses its lock. Each may come back as a new one."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from handrail.errors import InputError, StorageError
from handrail.state import StateView
from handrail.store import Place
from handrail.store.connection import SECONDS_TO_COME_BACK

_log = logging.getLogger("handrail")


def may_resume(
    place: Place, run_id: str, up_since: object, last: StateView, is_stopped: Callable[[], bool]
) -> bool:
    """Not if only this driver was cut off, which may have been meant, or another has been since."""
    deadline, was_away = time.monotonic() + SECONDS_TO_COME_BACK, False
    while up_since and time.monotonic() < deadline and not is_stopped():
        with suppress(InputError, StorageError), place.open() as store:
            stored = store.checkpoints.view(store.checkpoints.latest(run_id))
            was_away = was_away or store.connection.up_since != up_since
            return was_away and _openings(stored) == _openings(last)
        if not was_away:
            patience = f"the run goes on if it is back within {SECONDS_TO_COME_BACK} s"
            _log.warning("run %s: cannot reach %s; %s", run_id, place.where, patience)
        was_away = True
        time.sleep(0.5)
    return False


def _openings(view: StateView) -> int:
    return sum(arrival["kind"] == "opened" for arrival in view.state["arrivals"])
