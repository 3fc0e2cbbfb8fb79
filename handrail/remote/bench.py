"""The folders in which a worker has one run's mirror and clones. They are not left behind."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from handrail.errors import InputError
from handrail.remote.errand import Seed
from handrail.remote.mirror import Mirror
from handrail.runtime.leftovers import remove_tree
from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.keeping import keep_unsaved
from handrail.store import Store

_SUFFIX = ".worker"


class Bench:
    def __init__(self, store: Store, run_id: str, home: Path) -> None:
        """Raises `Timeout` while another worker has it."""
        self._store, self._run_id, self._home = store, run_id, home
        self.clones = home.with_suffix("")
        self._lock = FileLock(home / "lock", thread_local=False)
        self._lock.acquire(timeout=0)

    @classmethod
    def new(cls, store: Store, run_id: str, mark: str) -> Self:
        home = Path(tempfile.gettempdir(), f"handrail-{mark}{_SUFFIX}").resolve()
        home.mkdir(mode=0o700)
        bench = cls(store, run_id, home)
        (home / "about").write_text(json.dumps([str(store.address), run_id]))
        return bench

    def mirror(self, seed: Seed, checkout: Path) -> Mirror:
        parcels = self._store.parcels(self._run_id)
        return Mirror.make(self._home / "mirror", self._run_id, parcels, seed, checkout)

    def keep_edits(self, lease_id: str | None = None) -> None:
        """Send the driver what is in no receipt: of this turn, which was cut short, or of all."""
        for clone in Clone.found_in(self.clones):
            with suppress(FileNotFoundError):  # its turn has ended just now
                turn = clone.unsaved_turn()
                if (
                    turn
                    and lease_id in (None, turn.lease_id)
                    and self._store.find_run(self._run_id)
                ):
                    [path] = (self._home / "mirror").iterdir()
                    clone.remove_stale_locks()
                    keep_unsaved(
                        clone, Mirror(path, self._run_id, self._store.parcels(self._run_id))
                    )

    def clear(self) -> None:
        self.keep_edits()
        remove_tree(self.clones)
        remove_tree(self._home)
        self._lock.release()


def clear_after_the_dead(store: Store) -> None:
    """The benches that killed workers of this database have left on this machine."""
    for about in Path(tempfile.gettempdir()).glob(f"handrail-*{_SUFFIX}/about"):
        with suppress(Timeout, OSError, ValueError, InputError, WorkspaceError):
            db, run_id = json.loads(about.read_text())
            if db == str(store.address) and about.stat().st_uid == os.getuid():
                Bench(store, run_id, about.parent).clear()
