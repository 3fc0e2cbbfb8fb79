"""What passes between a run's driver and its workers that is too large or private for Temporal."""

import json
from typing import Literal, NamedTuple

from handrail.state import Incident, Json
from handrail.store.connection import Connection

TABLES = """
CREATE TABLE IF NOT EXISTS handrail_parcels (
    {number}, run_id TEXT NOT NULL, kind TEXT NOT NULL, label TEXT NOT NULL, content BYTEA NOT NULL
);
CREATE INDEX IF NOT EXISTS handrail_parcels_by_run ON handrail_parcels (run_id, kind, number);
"""

ParcelKind = Literal["terms", "commits", "news"]
"""The driver sends its `terms` and `commits`, and workers send `news`."""


class Parcel(NamedTuple):
    number: int
    label: Json


class Parcels:
    """One run's."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._use, self._run_id = connection.use, run_id

    def send(self, kind: ParcelKind, label: Json, content: bytes = b"") -> None:
        with self._use() as sql:
            sql.execute(
                "INSERT INTO handrail_parcels (run_id, kind, label, content) VALUES (?,?,?,?)",
                (self._run_id, kind, json.dumps(label), content),
            )

    def tell(self, incident: Incident) -> None:
        self.send("news", {"incident": incident.to_json()})

    def listed(self, kind: ParcelKind, after: int = 0) -> list[Parcel]:
        """Oldest first."""
        with self._use() as sql:
            rows = sql.execute(
                "SELECT number, label FROM handrail_parcels"
                " WHERE run_id = ? AND kind = ? AND number > ? ORDER BY number",
                (self._run_id, kind, after),
            )
            return [Parcel(number, json.loads(label)) for number, label in rows]

    def content(self, parcel: Parcel) -> bytes:
        with self._use() as sql:
            query = "SELECT content FROM handrail_parcels WHERE number = ?"
            return b"".join(content for (content,) in sql.execute(query, (parcel.number,)))

    def remove(self, parcel: Parcel) -> None:
        with self._use() as sql:
            sql.execute("DELETE FROM handrail_parcels WHERE number = ?", (parcel.number,))

    def remove_all(self, kind: ParcelKind) -> None:
        with self._use() as sql:
            query = "DELETE FROM handrail_parcels WHERE run_id = ? AND kind = ?"
            sql.execute(query, (self._run_id, kind))
