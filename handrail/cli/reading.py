"""The commands that read a run, even while it is driven. They import none of the user's code."""

import errno
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

from handrail.address import beside
from handrail.cli.status import standing_of
from handrail.cli.terminal import plain_console
from handrail.errors import InputError, unknown
from handrail.state import Entry
from handrail.store import Address, Store
from handrail.store.files import PRIVATE_FILE, is_part_of_a_database, make_room_for, write_whole
from handrail.store.reading import saved_state
from handrail.views.report import report as page
from handrail.views.text import entry_line

_SECONDS_BETWEEN_LOOKS = 0.25
_NO_WRITE_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)


def log(run_id: str, db: Address, task_id: str | None, *, follow: bool, wants_json: bool) -> int:
    console, comma = plain_console(), ""
    with closing(Store(db, read_only=True)) as store:
        store.require_run(run_id)
        if task_id and not follow:
            known = saved_state(store, run_id).state.get("tasks", {})
            if task_id not in known:
                raise InputError(unknown("task", task_id, known))
        if wants_json:
            console.print("[", end="")
        for entry in _entries(store, run_id, follow=follow):
            if task_id in (None, entry.task_id):
                line = entry.model_dump_json(ensure_ascii=True) if wants_json else None
                console.print(f"{comma}{line}" if line else entry_line(entry))
                comma = ","
            if console.quiet:
                break
    if wants_json:
        console.print("]")
    return 0


def report(run_id: str, db: Address, output: Path | None) -> int:
    with closing(Store(db, read_only=True)) as store:
        read = standing_of(store, run_id, db)
    path = output or beside(db, f"{run_id}.html")
    if path.is_dir() or is_part_of_a_database(path):
        raise InputError(f"--output must name a file for the page, and {path} is not one")
    content = page(read.state, read.outcome, read.ways_on).encode(errors="replace")
    try:
        make_room_for(path)
        write_whole(path, content, PRIVATE_FILE)
    except OSError as error:
        if output or error.errno not in _NO_WRITE_ACCESS:
            raise
        path = Path(mkdtemp(prefix="handrail-report-"), path.name)
        write_whole(path, content, PRIVATE_FILE)
    plain_console().print(str(path))
    return 0


def _entries(store: Store, run_id: str, *, follow: bool) -> Iterator[Entry]:
    after = 0
    while True:
        # Asked first, so that what a driver writes as it lets go is still read.
        goes_on = follow and store.drivers.is_driven(run_id)
        after, entries = store.checkpoints.ledger(run_id, after)
        yield from map(Entry.model_validate, entries)
        if not goes_on:
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)
