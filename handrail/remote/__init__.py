"""Running turns on other machines. Temporal delivers each turn, and all data goes by the store.

The driver's side is in `session`. The worker's side is in `worker` and `worker_run`.
"""

from handrail.remote.protocol import Endpoint
from handrail.remote.session import RemoteSession
from handrail.remote.worker import Worker

__all__ = ["Endpoint", "RemoteSession", "Worker"]
