"""The tables that a driver shares with its workers: orders for turns, and large payloads.

Temporal delivers an order to a worker, and reports when that worker is dead. Which worker's result
counts is decided here, in the same transactions as the journal.
"""

import json
import secrets
from enum import StrEnum
from typing import Literal, NamedTuple

from handrail.models import Incident, Json
from handrail.store.connection import Connection
from handrail.store.journal import Journal

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_orders (
    ticket TEXT PRIMARY KEY, run_id TEXT NOT NULL,
    lease_id TEXT NOT NULL, role TEXT NOT NULL, stage TEXT NOT NULL, worker TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_orders_by_run ON handrail_orders (run_id);
CREATE TABLE IF NOT EXISTS handrail_parcels (
    {number}, run_id TEXT NOT NULL, kind TEXT NOT NULL, label TEXT NOT NULL, content BYTEA NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_parcels_by_run ON handrail_parcels (run_id, kind, number);
"""


class OrderStage(StrEnum):
    WAITING = "waiting"
    WORKING = "working"
    CHECKING = "checking"
    CALLED_OFF = "called_off"
    """The order is cancelled, and its worker should end the turn."""


ACTIVE_STAGES = (OrderStage.WAITING, OrderStage.WORKING, OrderStage.CHECKING)


class Order(NamedTuple):
    """A request for a worker to take a turn. Each try at the turn has a new order and ticket."""

    ticket: str
    lease_id: str
    role: str
    stage: str = OrderStage.WAITING
    worker: str = ""


_READ = f"SELECT {', '.join(Order._fields)} FROM handrail_orders"


class Orders:
    """The orders of one run."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._db, self._run_id, self._journal = connection, run_id, Journal(connection, run_id)

    def all(self) -> list[Order]:
        return [Order(*row) for row in self._db.read(f"{_READ} WHERE run_id = ?", self._run_id)]

    def active_tickets(self, worker: str) -> set[str]:
        """Return the tickets of the worker's orders that are not cancelled."""
        query = "SELECT ticket, stage FROM handrail_orders WHERE run_id = ? AND worker = ?"
        rows = self._db.read(query, self._run_id, worker)
        return {ticket for ticket, stage in rows if stage in ACTIVE_STAGES}

    def find(self, ticket: str) -> Order | None:
        rows = self._db.read(f"{_READ} WHERE ticket = ?", ticket)
        return Order(*rows[0]) if rows else None

    def create(self, lease_id: str, role: str, prefix: str = "") -> Order:
        order = Order(prefix + secrets.token_hex(12), lease_id, role)
        statement = "INSERT INTO handrail_orders VALUES (?,?,?,?,?,?)"
        self._db.write(statement, order.ticket, self._run_id, *order[1:])
        return order

    def claim(self, ticket: str, worker: str) -> Order | None:
        """Assign a waiting order to the worker. Return None if it is no longer waiting."""
        query = "UPDATE handrail_orders SET stage = ?, worker = ? WHERE ticket = ? AND stage = ?"
        with self._db.use() as sql:
            values = (OrderStage.WORKING, worker, ticket, OrderStage.WAITING)
            return self.find(ticket) if sql.execute(query, values).rowcount else None

    def move(self, ticket: str, to: OrderStage, *stages: OrderStage) -> bool:
        """Move an order to the stage `to` if it is at one of `stages`. Return whether it moved."""
        marks = ",".join("?" * len(stages))
        statement = f"UPDATE handrail_orders SET stage = ? WHERE ticket = ? AND stage IN ({marks})"
        return bool(self._db.write(statement, to, ticket, *stages))

    def cancel_all(self) -> int:
        """Cancel all active orders, and return how many there were."""
        return sum(
            self.move(each.ticket, OrderStage.CALLED_OFF, *ACTIVE_STAGES) for each in self.all()
        )

    def end(self, ticket: str) -> None:
        """Charge an order's open reservations in full, and end its right to reserve or record."""
        with self._journal.transaction() as sql:
            sql.execute("DELETE FROM handrail_orders WHERE ticket = ?", (ticket,))
            self._journal.charge_abandoned(ticket)


PayloadKind = Literal[
    "terms", "commits", "news", "graph", "stream", "tests", "on_finish", "steering", "snapshot"
]
"""What a payload holds: the run's settings or commits, from the driver, a worker's report, the
progress of a workflow's graph, a chunk that a worker streams, the outcome of each of the guard's
tests at the start, how `on_finish` ended, a person's note or amendment, or the state's snapshot."""


class Payload(NamedTuple):
    number: int
    label: Json


class Payloads:
    """The data that one run's driver and workers send each other through the database."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._db, self._run_id = connection, run_id

    def send(self, kind: PayloadKind, label: Json, content: bytes = b"") -> None:
        statement = "INSERT INTO handrail_parcels (run_id, kind, label, content) VALUES (?,?,?,?)"
        self._db.write(statement, self._run_id, kind, json.dumps(label), content)

    def report(self, incident: Incident) -> None:
        self.send("news", {"incident": incident.to_json()})

    def listed(self, kind: PayloadKind, after: int = 0) -> list[Payload]:
        """Return the payloads of one kind since number `after`, oldest first, without content."""
        with self._db.use() as sql:
            rows = sql.execute(
                "SELECT number, label FROM handrail_parcels"
                " WHERE run_id = ? AND kind = ? AND number > ? ORDER BY number",
                (self._run_id, kind, after),
            )
            return [Payload(number, json.loads(label)) for number, label in rows.fetchall()]

    def content(self, payload: Payload) -> bytes:
        query = "SELECT content FROM handrail_parcels WHERE number = ?"
        return b"".join(content for (content,) in self._db.read(query, payload.number))

    def contents(self, kind: PayloadKind) -> list[bytes]:
        query = "SELECT content FROM handrail_parcels WHERE run_id = ? AND kind = ? ORDER BY number"
        return [bytes(content) for (content,) in self._db.read(query, self._run_id, kind)]

    def remove(self, *payloads: Payload) -> None:
        with self._db.use() as sql:
            for payload in payloads:
                sql.execute("DELETE FROM handrail_parcels WHERE number = ?", (payload.number,))

    def remove_all(self, kind: PayloadKind) -> None:
        statement = "DELETE FROM handrail_parcels WHERE run_id = ? AND kind = ?"
        self._db.write(statement, self._run_id, kind)
