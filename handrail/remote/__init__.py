"""Turns on other machines. Temporal carries each to a worker; all else goes through the store.

The driver's side is `session` and `dispatch`, and the worker's is `worker`, `handler` and `shift`.
"""

from handrail.remote.protocol import Endpoint
from handrail.remote.session import RemoteSession
from handrail.remote.worker import Worker

__all__ = ["Endpoint", "RemoteSession", "Worker"]
