"""The journal stands beside the checkpoints and never rewinds.

It holds what has really happened, written before the graph sees it: open reservations, charges, the
clock, people's answers, and the receipt of every finished lease.
"""

import json
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from handrail.errors import InputError
from handrail.models import Charge, Finished, Usage, read_event
from handrail.store.connection import Connection, Sql, as_key

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_reservations (
    {number}, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL, ticket TEXT NOT NULL,
    tokens BIGINT NOT NULL, usd DOUBLE PRECISION NOT NULL, is_stuck BOOLEAN NOT NULL DEFAULT FALSE
);
CREATE INDEX IF NOT EXISTS handrail_reservations_by_run ON handrail_reservations (run_id);
CREATE TABLE IF NOT EXISTS handrail_charges (
    {number}, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL,
    tokens BIGINT NOT NULL, usd DOUBLE PRECISION NOT NULL, basis TEXT NOT NULL, note TEXT NOT NULL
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
_CLOCK = "SELECT seconds FROM handrail_clocks WHERE run_id = ?"
_BILLED = "run_id, lease_id, task_id, role, tokens, usd"
_CHARGE = f"INSERT INTO handrail_charges ({_BILLED}, basis, note)"


class Payer(NamedTuple):
    lease_id: str
    task_id: str
    role: str
    ticket: str = ""
    """Of the order that a worker has the turn under. Empty in the driver's own process."""


class Reserved(NamedTuple):
    payer: Payer
    usage: Usage
    is_stuck: bool
    """Whether it can bring no refund while its turn waits for one."""


@lru_cache(maxsize=4096)  # each reservation reads all the others again
def _reserved(row: tuple[Any, ...]) -> Reserved:
    *payer, tokens, usd, is_stuck = row
    return Reserved(Payer(*payer), Usage(tokens=tokens, usd=usd), bool(is_stuck))


class Journal:
    """One run's part of it."""

    def __init__(
        self,
        connection: Connection,
        run_id: str,
        on_record: Callable[[Finished], None] | None = None,
    ) -> None:
        self._connection, self._use = connection, connection.use
        self._run_id, self._on_record = run_id, on_record

    def alone(self) -> AbstractContextManager[Sql]:
        """One transaction, during which no other process reserves or charges.

        So a reservation is atomic, and charges are committed in the order of their numbers.
        """
        return self._use(alone_in=self._run_id)

    def reserve(self, payer: Payer, usage: Usage) -> int:
        return self._connection.insert(
            f"INSERT INTO handrail_reservations ({_BILLED}, ticket) VALUES (?,?,?,?,?,?,?)",
            (*self._billed(payer, usage), payer.ticket),
        )

    def reserved(self) -> list[Reserved]:
        with self._use() as sql:
            rows = sql.execute(
                "SELECT lease_id, task_id, role, ticket, tokens, usd, is_stuck"
                " FROM handrail_reservations WHERE run_id = ?",
                (self._run_id,),
            ).fetchall()
        return list(map(_reserved, rows))

    def set_stuck(self, reservation: int, *, is_stuck: bool) -> None:
        with self._use() as sql:
            query = "UPDATE handrail_reservations SET is_stuck = ? WHERE number = ?"
            sql.execute(query, (is_stuck, reservation))

    def release(self, payer: Payer, reservation: int) -> bool:
        """Do it `alone`, with its charge. False if it has been charged as abandoned."""
        with self._use() as sql:  # SQLite may have given its number to another since
            query = "DELETE FROM handrail_reservations WHERE number = ? AND ticket = ?"
            return bool(sql.execute(query, (reservation, payer.ticket)).rowcount)

    def charge(self, payer: Payer, usage: Usage, basis: str, note: str) -> None:
        with self.alone() as sql:
            row = (*self._billed(payer, usage), basis, note.replace("\0", ""))
            sql.execute(f"{_CHARGE} VALUES (?,?,?,?,?,?,?,?)", row)

    def charge_abandoned(self, ticket: str = "") -> None:
        """A dead process's open reservations may have been spent, so they count in full."""
        theirs = "FROM handrail_reservations WHERE run_id = ? AND ticket = ?"
        with self.alone() as sql:
            if sql.execute(
                f"{_CHARGE} SELECT {_BILLED}, 'uncertain', '' {theirs} ORDER BY number",
                (self._run_id, ticket),
            ).rowcount:
                sql.execute(f"DELETE {theirs}", (self._run_id, ticket))

    def charges(self, after: int = 0) -> list[Charge]:
        with self._use() as sql:
            rows = sql.execute(
                "SELECT number, task_id, role, tokens, usd, basis, note FROM handrail_charges"
                " WHERE run_id = ? AND number > ? ORDER BY number",
                (self._run_id, after),
            ).fetchall()
        return [
            Charge(
                number=number,
                task_id=task_id,
                role=role,
                usage=Usage(tokens=tokens, usd=usd),
                basis=basis,
                note=note,
            )
            for number, task_id, role, tokens, usd, basis, note in rows
        ]

    def clock(self, seconds: float) -> float:
        """Note how long the run has been driven, and return the most that was ever noted."""
        with self._use() as sql:
            sql.execute(
                "INSERT INTO handrail_clocks VALUES (?,?)"
                " ON CONFLICT (run_id) DO UPDATE SET seconds = excluded.seconds",
                (self._run_id, seconds := max(seconds, self.seconds())),
            )
        return seconds

    def seconds(self) -> float:
        """As the clock last noted them."""
        with self._use() as sql:
            rows = sql.execute(_CLOCK, (self._run_id,))
            return float(sum(seconds for (seconds,) in rows))

    def begin(self, lease_id: str) -> None:
        """Note that its agent has started."""
        with self._use() as sql:
            row = (self._run_id, as_key(lease_id))
            sql.execute("INSERT INTO handrail_starts VALUES (?,?) ON CONFLICT DO NOTHING", row)

    def has_begun(self, lease_id: str) -> bool:
        with self._use() as sql:
            query = "SELECT 1 FROM handrail_starts WHERE run_id = ? AND lease_id = ?"
            return sql.execute(query, (self._run_id, as_key(lease_id))).fetchone() is not None

    def record(self, finished: Finished) -> None:
        body = json.dumps(finished.to_json(), ensure_ascii=False, separators=(",", ":"))
        with self._use() as sql:
            sql.execute(
                "INSERT INTO handrail_receipts VALUES (?,?,?)"
                " ON CONFLICT (run_id, lease_id) DO UPDATE SET body = excluded.body",
                (self._run_id, as_key(finished.lease_id), body),
            )
            self._connection.make_durable()
            if self._on_record:
                self._on_record(finished)

    def recorded(self, lease_id: str) -> Finished | None:
        with self._use() as sql:
            row = sql.execute(
                "SELECT body FROM handrail_receipts WHERE run_id = ? AND lease_id = ?",
                (self._run_id, as_key(lease_id)),
            ).fetchone()
            found = row and read_event(json.loads(row[0]))
        return found if isinstance(found, Finished) else None

    def answer(self, answers: dict[str, str]) -> None:
        """All or none. A first answer stands, since the driver may have read it already."""
        if not answers:
            return
        with self.alone() as sql:
            self._connection.make_durable()
            given = self.answers(answers)
            for question_id, text in answers.items():
                if question_id not in given:
                    sql.execute(
                        "INSERT INTO handrail_answers (run_id, question_id, text) VALUES (?,?,?)",
                        (self._run_id, as_key(question_id), json.dumps(text)),  # it may hold a NUL
                    )
                elif given[question_id] != text:
                    raise InputError(f"question {question_id!r} has an answer already")

    def answers(self, question_ids: Collection[str]) -> dict[str, str]:
        """Those that have been given to these questions, in the order given."""
        if not (asked := {as_key(name): name for name in question_ids}):
            return {}
        with self._use() as sql:
            rows = sql.execute(
                "SELECT question_id, text FROM handrail_answers WHERE run_id = ? ORDER BY number",
                (self._run_id,),
            )
            return {asked[key]: json.loads(text) for key, text in rows if key in asked}

    def _billed(self, payer: Payer, usage: Usage) -> tuple[object, ...]:
        return self._run_id, payer.lease_id, payer.task_id, payer.role, usage.tokens, usage.usd
