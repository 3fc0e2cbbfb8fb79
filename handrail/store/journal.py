"""The journal stands beside the checkpoints and never rewinds.

It holds what has really happened, written before the graph sees it: open reservations, charges, the
clock, people's answers, and the receipt of every finished lease.
"""

import json
import re
import sqlite3
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import NamedTuple

from handrail.errors import InputError
from handrail.state import Charge, Finished, Usage, read_arrival

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_reservations (
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL,
    tokens INTEGER NOT NULL, usd REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS handrail_charges (
    number INTEGER PRIMARY KEY, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, task_id TEXT NOT NULL, role TEXT NOT NULL,
    tokens INTEGER NOT NULL, usd REAL NOT NULL, basis TEXT NOT NULL, note TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_charges_by_run ON handrail_charges (run_id, number);
CREATE TABLE IF NOT EXISTS handrail_receipts (
    run_id TEXT NOT NULL, lease_id TEXT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run_id, lease_id)
);
CREATE TABLE IF NOT EXISTS handrail_starts (
    run_id TEXT NOT NULL, lease_id TEXT NOT NULL, PRIMARY KEY (run_id, lease_id)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS handrail_clocks (run_id TEXT PRIMARY KEY, seconds REAL NOT NULL);
CREATE TABLE IF NOT EXISTS handrail_answers (
    run_id TEXT NOT NULL, question_id TEXT NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (run_id, question_id)
);
"""
TABLE_NAMES = re.findall(r"TABLE IF NOT EXISTS (\w+)", TABLES)
_CLOCK = "SELECT seconds FROM handrail_clocks WHERE run_id = ?"


class Payer(NamedTuple):
    lease_id: str
    task_id: str
    role: str


class Journal:
    """One run's part of it."""

    def __init__(
        self, transaction: Callable[[], AbstractContextManager[sqlite3.Connection]], run_id: str
    ) -> None:
        self._transaction = transaction
        self._run_id = run_id

    def reserve(self, payer: Payer, usage: Usage) -> int:
        with self._transaction() as sql:
            row = (self._run_id, *payer, usage.tokens, usage.usd)
            added = sql.execute("INSERT INTO handrail_reservations VALUES (NULL,?,?,?,?,?,?)", row)
        assert added.lastrowid is not None
        return added.lastrowid

    def charge(
        self, payer: Payer, usage: Usage, basis: str, note: str, reservation: int | None
    ) -> None:
        """Add a charge, and close its reservation in the same transaction."""
        with self._transaction() as sql:
            sql.execute("DELETE FROM handrail_reservations WHERE id = ?", (reservation,))
            row = (self._run_id, *payer, usage.tokens, usage.usd, basis, note)
            sql.execute("INSERT INTO handrail_charges VALUES (NULL,?,?,?,?,?,?,?,?)", row)

    def charge_abandoned(self) -> None:
        """A dead driver's open reservations may have been spent, so they count in full."""
        with self._transaction() as sql:
            sql.execute(
                "INSERT INTO handrail_charges"
                " SELECT NULL, run_id, lease_id, task_id, role, tokens, usd, 'uncertain', ''"
                " FROM handrail_reservations WHERE run_id = ?",
                (self._run_id,),
            )
            sql.execute("DELETE FROM handrail_reservations WHERE run_id = ?", (self._run_id,))

    def charges(self, after: int = 0) -> list[Charge]:
        with self._transaction() as sql:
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
        with self._transaction() as sql:
            rows = sql.execute(_CLOCK, (self._run_id,))
            seconds = max([seconds, *(noted for (noted,) in rows)])
            sql.execute("REPLACE INTO handrail_clocks VALUES (?,?)", (self._run_id, seconds))
        return seconds

    def seconds(self) -> float:
        """As the clock last noted them."""
        with self._transaction() as sql:
            rows = sql.execute(_CLOCK, (self._run_id,))
            return float(sum(seconds for (seconds,) in rows))

    def begin(self, lease_id: str) -> None:
        """Note that its agent has started."""
        with self._transaction() as sql:
            row = (self._run_id, lease_id)
            sql.execute("INSERT OR IGNORE INTO handrail_starts VALUES (?,?)", row)

    def has_begun(self, lease_id: str) -> bool:
        with self._transaction() as sql:
            query = "SELECT 1 FROM handrail_starts WHERE run_id = ? AND lease_id = ?"
            return sql.execute(query, (self._run_id, lease_id)).fetchone() is not None

    def record(self, finished: Finished) -> None:
        body = json.dumps(finished.to_json(), ensure_ascii=False, separators=(",", ":"))
        with self._transaction() as sql:
            row = (self._run_id, finished.lease_id, body)
            sql.execute("REPLACE INTO handrail_receipts VALUES (?,?,?)", row)

    def recorded(self, lease_id: str) -> Finished | None:
        with self._transaction() as sql:
            row = sql.execute(
                "SELECT body FROM handrail_receipts WHERE run_id = ? AND lease_id = ?",
                (self._run_id, lease_id),
            ).fetchone()
            found = row and read_arrival(json.loads(row[0]))
        return found if isinstance(found, Finished) else None

    def answer(self, answers: dict[str, str]) -> None:
        """All or none. A first answer stands, since the driver may have read it already."""
        with self._transaction() as sql:
            for question_id, text in answers.items():
                row = (self._run_id, question_id, text)
                sql.execute("INSERT OR IGNORE INTO handrail_answers VALUES (?,?,?)", row)
                [(first,)] = sql.execute(
                    "SELECT text FROM handrail_answers WHERE run_id = ? AND question_id = ?",
                    row[:2],
                )
                if first != text:
                    raise InputError(f"question {question_id!r} has an answer already")

    def answers(self, question_ids: Collection[str]) -> dict[str, str]:
        """Those that have been given to these questions, in the order given."""
        if not question_ids:
            return {}
        with self._transaction() as sql:
            rows = sql.execute(
                "SELECT question_id, text FROM handrail_answers WHERE run_id = ? ORDER BY rowid",
                (self._run_id,),
            )
            return {name: text for name, text in rows if name in question_ids}
