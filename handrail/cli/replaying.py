"""`handrail replay`."""

from contextlib import closing
from pathlib import Path

from handrail.cli.terminal import json_output, plain_console
from handrail.errors import InputError, plural
from handrail.graph import Team
from handrail.graph.replaying.playback import ENDS_HERE
from handrail.runtime.run_ids import names_a_file
from handrail.spec import Spec, load_spec
from handrail.spec.loading import as_it_is_now
from handrail.spec.roles import imported
from handrail.state import Goal, Json
from handrail.store import Address, Store


def replay(
    run: str, db: Address, spec: Path | None, team: str | None, save: Path | None, *, as_json: bool
) -> int:
    if spec and team:
        raise InputError("give --spec or --team, not both")
    is_file, stored = _find(run, db)
    if is_file and save:
        raise InputError(f"--save makes a recording of a stored run, and {run} is one already")
    if is_file and not Path(run).expanduser().is_file():
        raise InputError(f"there is no recording at {run}")
    with json_output(as_json) as document:
        console, (crew, goal) = plain_console(), _today(spec, team, stored)
        if save:
            console.print(f"Saved {crew.open(run, db).save(save)}.")
        result = crew.replay(Path(run), goal=goal) if is_file else crew.replay(run, db, goal=goal)
        if result.ledger[-1].reason.endswith(ENDS_HERE):
            so_far = plural(len(result.ledger) - 1, "decision")
            console.print(f"The replay agrees on all {so_far} so far. The run had not ended.")
        else:
            entries = plural(len(result.ledger), "decision")
            console.print(f"The replay agrees on all {entries}. {result}")
        if document:
            print(result.model_dump_json(ensure_ascii=True), file=document)
    return 0


def _find(run: str, db: Address) -> tuple[bool, Json | None]:
    """Whether it is a recording, and otherwise its spec."""
    if isinstance(db, Path) and not db.exists() and names_a_file(run, ()):
        return True, None
    with closing(Store(db, read_only=True)) as store:
        if names_a_file(run, [each.run_id for each in store.runs()]):
            return True, None
        return False, store.spec_of(run)


def _today(path: Path | None, team: str | None, stored: Json | None) -> tuple[Team, Goal | None]:
    """The run is held against its spec as that is now, unless the file is gone."""
    if team:
        if not isinstance(found := imported(team, Path.cwd()), Team):
            raise InputError(f"--team must name a Team, and {team} is a {type(found).__name__}")
        return found, None
    if stored and (path or Path(stored["path"]).exists()):
        spec = as_it_is_now(stored, path)
    elif path:
        spec = load_spec(path)
    elif stored:
        plain_console().print(f"{stored['path']} is gone, so the run's own copy stands in for it.")
        spec = Spec.from_stored(stored)
    else:
        raise InputError("this run has no spec with it; give --spec FILE or --team module:name")
    return spec.team, spec.goal
