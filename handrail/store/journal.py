"""The journal: a record of what has really happened in a run, which is never rewound.

It holds open reservations, charges, the clock, people's answers and the result of every finished
lease. Each is written before the graph sees it, so it survives a crash between checkpoints.
"""

import json
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from handrail.errors import InputError
from handrail.models import Charge, Finished, Usage, read_event
from handrail.store.connection import Connection, Sql, as_key, compact_json, storable

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_reservations (
    {number}, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL, ticket TEXT NOT NULL,
    tokens BIGINT NOT NULL, usd DOUBLE PRECISION NOT NULL, is_stuck BOOLEAN NOT NULL DEFAULT FALSE,
    model TEXT NOT NULL DEFAULT ''
);
CREATE INDEX IF NOT EXISTS handrail_reservations_by_run ON handrail_reservations (run_id);
CREATE TABLE IF NOT EXISTS handrail_charges (
    {number}, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL,
    tokens BIGINT NOT NULL, usd DOUBLE PRECISION NOT NULL, basis TEXT NOT NULL, note TEXT NOT NULL,
    model TEXT NOT NULL DEFAULT ''
);
CREATE INDEX IF NOT EXISTS handrail_charges_by_run ON handrail_charges (run_id, number);
CREATE TABLE IF NOT EXISTS handrail_receipts (
    run_id TEXT NOT NULL, lease_id TEXT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run_id, lease_id)
);
CREATE TABLE IF NOT EXISTS handrail_starts (
    run_id TEXT NOT NULL, lease_id TEXT NOT NULL, PRIMARY KEY (run_id, lease_id)
);
CREATE TABLE IF NOT EXISTS handrail_clocks (
    run_id TEXT PRIMARY KEY, seconds DOUBLE PRECISION NOT NULL
);
CREATE TABLE IF NOT EXISTS handrail_answers (
    {number}, run_id TEXT NOT NULL, question_id TEXT NOT NULL, text TEXT NOT NULL,
    UNIQUE (run_id, question_id)
);
"""
UPGRADE = [
    f"ALTER TABLE {table} ADD COLUMN model TEXT NOT NULL DEFAULT ''"
    for table in ("handrail_reservations", "handrail_charges")
]
"""Changes the tables of format 1 to the current ones."""
_BILLED = "run_id, lease_id, task_id, role, model, tokens, usd"
_CHARGE = f"INSERT INTO handrail_charges ({_BILLED}, basis, note)"


class Payer(NamedTuple):
    """The turn that a reservation or a charge belongs to."""

    lease_id: str
    task_id: str
    role: str
    ticket: str = ""
    """On a worker, the ticket of the turn's order. It is empty in the driver's own process."""
    model: str = ""


class Reserved(NamedTuple):
    payer: Payer
    usage: Usage
    is_stuck: bool
    """Whether its turn is waiting for budget, so that no refund can come from it meanwhile."""


@lru_cache(maxsize=4096)  # making a reservation reads all the open ones again
def _reserved(row: tuple[Any, ...]) -> Reserved:
    *payer, tokens, usd, is_stuck = row
    return Reserved(Payer(*payer), Usage(tokens=tokens, usd=usd), bool(is_stuck))


class Journal:
    """The journal of one run."""

    def __init__(
        self,
        connection: Connection,
        run_id: str,
        on_record: Callable[[Finished], None] | None = None,
    ) -> None:
        self._db, self._run_id, self._on_record = connection, run_id, on_record

    def transaction(self) -> AbstractContextManager[Sql]:
        """Return a transaction during which no other process reserves or charges for this run.

        This makes a reservation atomic, and commits charges in the order of their numbers.
        """
        return self._db.use(lock_run=self._run_id)

    def reserve(self, payer: Payer, usage: Usage) -> int:
        return self._db.insert(
            f"INSERT INTO handrail_reservations ({_BILLED}, ticket) VALUES (?,?,?,?,?,?,?,?)",
            (*self._billed(payer, usage), payer.ticket),
        )

    def reserved(self) -> list[Reserved]:
        columns = "lease_id, task_id, role, ticket, tokens, usd, is_stuck"
        query = f"SELECT {columns} FROM handrail_reservations WHERE run_id = ?"
        return list(map(_reserved, self._db.read(query, self._run_id)))

    def set_stuck(self, reservation: int, *, is_stuck: bool) -> None:
        statement = "UPDATE handrail_reservations SET is_stuck = ? WHERE number = ?"
        self._db.write(statement, is_stuck, reservation)

    def release(self, payer: Payer, reservation: int) -> bool:
        """Remove a reservation. Return False if it was already charged as abandoned.

        Call this inside `transaction`, together with the `charge` that replaces the reservation.
        """
        # Match the ticket too, as SQLite reuses row numbers.
        statement = "DELETE FROM handrail_reservations WHERE number = ? AND ticket = ?"
        return bool(self._db.write(statement, reservation, payer.ticket))

    def charge(self, payer: Payer, usage: Usage, basis: str, note: str) -> None:
        with self.transaction() as sql:
            row = (*self._billed(payer, usage), basis, storable(note))
            sql.execute(f"{_CHARGE} VALUES (?,?,?,?,?,?,?,?,?)", row)

    def charge_abandoned(self, ticket: str = "") -> None:
        """Charge a dead process's open reservations in full, because they may have been spent."""
        abandoned = "FROM handrail_reservations WHERE run_id = ? AND ticket = ?"
        charge = f"{_CHARGE} SELECT {_BILLED}, 'uncertain', '' {abandoned} ORDER BY number"
        with self.transaction() as sql:
            if sql.execute(charge, (self._run_id, ticket)).rowcount:
                sql.execute(f"DELETE {abandoned}", (self._run_id, ticket))

    def charges(self, after: int = 0) -> list[Charge]:
        return self._read_charges("basis, note", "handrail_charges", "number > ?", after)

    def abandoned(self) -> list[Charge]:
        """Return what the next driver will charge, if the last one has died."""
        return self._read_charges("'uncertain', ''", "handrail_reservations", "ticket = ?", "")

    def _read_charges(self, basis: str, table: str, where: str, value: object) -> list[Charge]:
        column = "model" if self._db.has_current_tables() else "''"
        query = f"SELECT number, task_id, role, tokens, usd, {basis}, {column}"
        query += f" FROM {table} WHERE run_id = ? AND {where} ORDER BY number"
        rows = self._db.read(query, self._run_id, value)
        return [
            Charge(
                number=number,
                task_id=task_id,
                role=role,
                usage=Usage(tokens=tokens, usd=usd),
                basis=basis,
                note=note,
                model=model,
            )
            for number, task_id, role, tokens, usd, basis, note, model in rows
        ]

    def clock(self, seconds: float) -> float:
        """Store how long the run has been driven, and return the largest value ever stored."""
        with self._db.use() as sql:
            sql.execute(
                "INSERT INTO handrail_clocks VALUES (?,?)"
                " ON CONFLICT (run_id) DO UPDATE SET seconds = excluded.seconds",
                (self._run_id, seconds := max(seconds, self.seconds())),
            )
        return seconds

    def seconds(self) -> float:
        """Return the seconds that `clock` last stored."""
        rows = self._db.read("SELECT seconds FROM handrail_clocks WHERE run_id = ?", self._run_id)
        return float(sum(seconds for (seconds,) in rows))

    def begin(self, lease_id: str) -> None:
        """Record that the lease's agent has started."""
        statement = "INSERT INTO handrail_starts VALUES (?,?) ON CONFLICT DO NOTHING"
        self._db.write(statement, self._run_id, as_key(lease_id))

    def has_begun(self, lease_id: str) -> bool:
        query = "SELECT 1 FROM handrail_starts WHERE run_id = ? AND lease_id = ?"
        return bool(self._db.read(query, self._run_id, as_key(lease_id)))

    def record(self, finished: Finished) -> None:
        """Store the result of a finished lease, so that it survives even a power cut."""
        body = compact_json(finished.to_json())
        with self._db.use() as sql:
            sql.execute(
                "INSERT INTO handrail_receipts VALUES (?,?,?)"
                " ON CONFLICT (run_id, lease_id) DO UPDATE SET body = excluded.body",
                (self._run_id, as_key(finished.lease_id), body),
            )
            self._db.make_durable()
            if self._on_record:
                self._on_record(finished)

    def recorded(self, lease_id: str) -> Finished | None:
        query = "SELECT body FROM handrail_receipts WHERE run_id = ? AND lease_id = ?"
        with self._db.use() as sql:
            rows = sql.execute(query, (self._run_id, as_key(lease_id))).fetchall()
            found = rows and read_event(json.loads(rows[0][0]))
        return found if isinstance(found, Finished) else None

    def answer(self, answers: dict[str, str]) -> None:
        """Store all the answers or none. A stored answer is final: the driver may have read it."""
        if not answers:
            return
        with self.transaction() as sql:
            self._db.make_durable()
            stored = self.answers(answers)
            for question_id, text in answers.items():
                if question_id not in stored:
                    sql.execute(
                        "INSERT INTO handrail_answers (run_id, question_id, text) VALUES (?,?,?)",
                        (self._run_id, as_key(question_id), json.dumps(text)),  # it may hold a NUL
                    )
                elif stored[question_id] != text:
                    raise InputError(f"question {question_id!r} has an answer already")

    def answers(self, question_ids: Collection[str]) -> dict[str, str]:
        """Return the stored answers to these questions, oldest first."""
        if not (ids_by_key := {as_key(name): name for name in question_ids}):
            return {}
        query = "SELECT question_id, text FROM handrail_answers WHERE run_id = ? ORDER BY number"
        with self._db.use() as sql:
            rows = sql.execute(query, (self._run_id,)).fetchall()
            return {ids_by_key[key]: json.loads(text) for key, text in rows if key in ids_by_key}

    def _billed(self, payer: Payer, usage: Usage) -> tuple[object, ...]:
        model = "".join(filter(str.isprintable, payer.model))  # an agent chose the name
        who = payer.lease_id, payer.task_id, payer.role
        return self._run_id, *who, model, usage.tokens, usage.usd
