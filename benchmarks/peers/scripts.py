"""What the scripted models say, and the record of what was asked of them.

Every peer's model only translates a `Reply`, so all peers face the same behaviour.
"""

import asyncio
import random
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

GOAL = "Do the work."
FIRST, SECOND = "ann", "bob"
PARTNER = {FIRST: SECOND, SECOND: FIRST}
INPUT_TOKENS, OUTPUT_TOKENS = 800, 200
CALL_TOKENS = INPUT_TOKENS + OUTPUT_TOKENS


def text_of(seed: int | str) -> str:
    """500 bytes that cannot be compressed, and that no guard takes for a repeat."""
    return random.Random(seed).randbytes(250).hex()


def handoff_tool_name(receiver: str) -> str:
    """The name that every peer with handoff tools gives them."""
    return f"transfer_to_{receiver}"


async def take_step() -> str:
    """Take one step of the work."""
    return "Taken."


@dataclass(frozen=True)
class Reply:
    text: str
    tool: str | None = None
    """A tool to call, with no arguments."""
    call_id: str = ""
    seconds: float = 0


class Script(ABC):
    @abstractmethod
    def call(self, speaker: str, prompt: object) -> AbstractContextManager[Reply]:
        """One model call, which lasts as long as the context."""

    def reply(self, speaker: str, prompt: object) -> Reply:
        with self.call(speaker, prompt) as reply:
            if reply.seconds:
                time.sleep(reply.seconds)
            return reply

    async def areply(self, speaker: str, prompt: object) -> Reply:
        with self.call(speaker, prompt) as reply:
            if reply.seconds:
                await asyncio.sleep(reply.seconds)
            return reply


class Stopped(Exception):
    """Raised by a model to end a rally, so that no peer needs a stopping rule of its own."""


class Rally(Script):
    """Two agents that always hand off, until the count or the time is used up."""

    def __init__(
        self,
        count: int,
        most_seconds: float | None = None,
        on_arrival: Callable[[str, object], None] | None = None,
    ) -> None:
        self.count = count
        self.most_seconds = float("inf") if most_seconds is None else most_seconds
        self.on_arrival = on_arrival
        self.calls = 0
        self.out_of_turn = 0
        self.stopped = False
        self.cpu_seconds = 0.0

    @contextmanager
    def call(self, speaker: str, prompt: object) -> Iterator[Reply]:
        turn = self.calls
        # The clocks run from the first call to the refused one: whole handoffs, and no set-up.
        if turn == 0:
            self.began, self.cpu_began = time.monotonic(), time.process_time()
        elif self.on_arrival:
            self.on_arrival(text_of(turn - 1), prompt)
        self.out_of_turn += speaker != (FIRST, SECOND)[turn % 2]
        if turn >= self.count or (turn and time.monotonic() - self.began > self.most_seconds):
            self.cpu_seconds = time.process_time() - self.cpu_began
            self.stopped = True
            raise Stopped
        self.calls += 1
        yield Reply(text_of(turn), handoff_tool_name(PARTNER[speaker]), f"call_{turn}")


@dataclass(frozen=True)
class Span:
    task_id: str
    began: float
    ended: float


class Sleepers(Script):
    """Agents that each answer after their own number of seconds."""

    def __init__(self, seconds: Mapping[str, float]) -> None:
        self.seconds = seconds
        self.spans: list[Span] = []

    @contextmanager
    def call(self, speaker: str, prompt: object) -> Iterator[Reply]:
        began = time.perf_counter()
        yield Reply("Done.", seconds=self.seconds[speaker])
        self.spans.append(Span(speaker, began, time.perf_counter()))


class Spenders(Script):
    """Agents that each want a few calls: a tool call in all but the last."""

    CALLS_WANTED = 3
    CALL_SECONDS = 0.05

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.lock = threading.Lock()

    @property
    def spent(self) -> int:
        return self.calls.total() * CALL_TOKENS

    @contextmanager
    def call(self, speaker: str, prompt: object) -> Iterator[Reply]:
        with self.lock:
            self.calls[speaker] += 1
            made = self.calls[speaker]
        tool = take_step.__name__ if made < self.CALLS_WANTED else None
        yield Reply("Working.", tool, f"call_{speaker}_{made}", self.CALL_SECONDS)
