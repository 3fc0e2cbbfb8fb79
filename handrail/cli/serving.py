"""`handrail worker`."""

import logging
import signal
from pathlib import Path

from handrail.address import Address
from handrail.cli.guard import Guard
from handrail.errors import printable
from handrail.remote.desk import log
from handrail.runtime.signals import calling_on_signals
from handrail.spec.loading import load_team


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')} {printable(record.getMessage())}"


def worker(
    spec: Path, agent: str | None, db: Address, executor: str, concurrency: int, queues: list[str]
) -> int:
    guard = Guard()
    team = load_team(spec, agent)
    guard.hide_keys_of(role.agent for role in team.roles)
    serving = team.worker(db, executor, concurrency=concurrency, task_queues=queues)
    (handler := logging.StreamHandler()).setFormatter(_Lines())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    with calling_on_signals(serving.stop, insist_on=(signal.SIGINT, signal.SIGTERM)):
        serving.run()
    return 0
