"""The real store in memory, with a driver that dies at chosen writes."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

from handrail.errors import StorageError
from handrail.state import Finished
from handrail.store import Journal, Store
from handrail.store.connection import Connection, Sql
from handrail.store.sqlite import Sqlite
from handrail.store.store import TABLES


class Life(Sqlite):
    """Once it has died nothing more is written, to the store or to the repository."""

    def __init__(self, deaths: Container[int]) -> None:
        super().__init__(None, TABLES)
        self.writes, self._deaths = 0, deaths

    @contextmanager
    def _use(self, alone_in: str | None) -> Iterator[Sql]:
        with super()._use(alone_in) as sql:
            yield sql
            if self.raw.in_transaction:
                self.risk_death()

    def risk_death(self) -> None:
        self.require_alive()
        self.writes += 1
        if self.writes in self._deaths:
            self.failure = f"killed at write {self.writes}"
        self.require_alive()

    def require_alive(self) -> None:
        if self.failure:
            raise StorageError(self.failure)


class MortalStore(Store):
    def __init__(self, life: Life, on_record: Callable[[str], None]) -> None:
        self._life, self._on_record = life, on_record
        super().__init__()

    def journal(self, run_id: str) -> Journal:
        on_record = self._on_record

        class Watched(Journal):
            def record(self, finished: Finished) -> None:
                super().record(finished)
                on_record(finished.lease_id)

        return Watched(self.connection, run_id)

    def _connect(self, **how: bool) -> Connection:
        return self._life
