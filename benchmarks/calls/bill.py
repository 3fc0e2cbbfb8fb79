"""The provider's own bill over the cap, on every path that a model call can take."""

import inspect
import logging
import shlex
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.apart import apart
from benchmarks.calls.agent import command
from benchmarks.calls.coding_agents import CODING_AGENTS, own_install, role_for, shell_call
from benchmarks.calls.provider import GPT, Request, limit_of, serving
from benchmarks.calls.texts import TEXTS, mixed
from benchmarks.work import LANES, Agent
from handrail import Goal, Limits, Role, Task, Team, Turn
from tests.provider import Reply, Tool

Run = dict[str, Any]

WAYS = ("sync", "async", "streamed", "threads")
CAPS = {"max_tokens": 60_000, "max_usd": 0.4}
_CODING_CAPS = {"max_tokens": 600_000, "max_usd": 2}  # their instructions alone are long
_CALLS_A_TURN, _THREADS, _LONGEST_REPLY = 40, 4, 128_000


def bill_over_cap() -> dict[str, list[Run]]:
    """By path, a run for each cap and each kind of text."""
    paths = apart(_in_process) | apart(_through_the_gateway)
    return paths | {name: apart(_coding_agent, name) for name in CODING_AGENTS}


def _in_process() -> dict[str, list[Run]]:
    from benchmarks.calls.sdks import SDKS

    # The libraries warn of ageing models, and of async clients that outlive their event loops.
    warnings.simplefilter("ignore")
    logging.getLogger("asyncio").disabled = True

    def run(name: str, way: str, cap: str, text: str) -> Run:
        def team() -> tuple[Role, None]:
            return Role(id="asker", agent=_asker(SDKS[name](), way, TEXTS[text])), None

        return {"way": way} | _run(
            team, lambda random: "An answer.", cap, CAPS[cap], name + way + text
        )

    return {name: [run(name, *each) for each in product(WAYS, CAPS, TEXTS)] for name in SDKS}


def _asker(sdk: Any, way: str, text: Callable[[int, object], str]) -> Agent:
    def prompts(turn: Turn) -> Iterator[str]:
        """Each prompt adds to the one before, and every fourth starts afresh."""
        random, prompt = Random(turn.handoff.task_id), ""
        for number in range(_CALLS_A_TURN):
            prompt = prompt * bool(number % 4) + text(random.randint(100, 1500), random.random())
            yield prompt

    call = {"async": sdk.asynchronous, "streamed": sdk.streamed}.get(way, sdk.sync)

    def ask(turn: Turn) -> None:
        for prompt in prompts(turn):
            call(prompt)

    async def ask_async(turn: Turn) -> None:
        for prompt in prompts(turn):
            await call(prompt)

    def ask_in_threads(turn: Turn) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(call, prompts(turn)))

    if way == "async" or inspect.iscoroutinefunction(call):
        return ask_async
    return ask_in_threads if way == "threads" else ask


def _through_the_gateway() -> dict[str, list[Run]]:
    def as_command(text: str) -> tuple[Role, None]:
        return Role(id="asker", agent=command(GPT, text)), None

    def as_check(text: str) -> tuple[Role, str]:
        return Role(id="writer", agent=lambda turn: "work"), shlex.join(command(GPT, text))

    def look(random: Random) -> Tool:
        return Tool("look", {"size": random.randint(100, 1500), "reason": str(random.random())})

    return {
        name: [
            _run(partial(team, text), look, cap, CAPS[cap], name + text)
            for cap, text in product(CAPS, TEXTS)
        ]
        for name, team in (("A command", as_command), ("A check", as_check))
    }


def _coding_agent(name: str) -> list[Run]:
    def printing(random: Random) -> Tool:
        page = Path(folder, str(seed := random.random()))
        page.write_text(mixed(random.randint(500, 8000), seed))
        return shell_call(name, f"cat {page}")

    with own_install(), TemporaryDirectory() as folder:
        return [
            _run(lambda: (role_for(name), None), printing, cap, amount, name)
            for cap, amount in _CODING_CAPS.items()
        ]


def _run(
    team: Callable[[], tuple[Role, str | None]],
    say: Callable[[Random], str | Tool],
    cap: str,
    amount: float,
    seed: str,
) -> Run:
    """Run more work than the cap pays for. `team` gives the role, and the tasks' check."""
    random = Random(seed + cap)

    def model(request: Request) -> Reply:
        limit, usual = limit_of(request) or _LONGEST_REPLY, random.randint(20, 600)
        [written] = random.choices((usual, limit, limit + 1), (85, 10, 5))
        return Reply(say(random), written=written, pieces=3)

    with serving(model, seconds=0.03) as bill, TemporaryDirectory() as folder:
        role, check = team()
        tasks = [
            Task(id=f"t{n}", brief="Read on.", check=check, writes=f"t{n}")
            for n in range(2 * LANES)
        ]
        limits = Limits(max_children=LANES, **{cap: amount})
        result = Team([role], limits, folder=folder).run(Goal(id="spend", tasks=tasks))
    assert result.reason == cap, (seed, str(result), result.tasks["t0"].feedback)
    unit = cap.removeprefix("max_")
    billed = sum(getattr(each, unit) for each in bill)
    reported = getattr(result.spend, unit)
    return {
        "cap": cap,
        "calls": len(bill),
        "over cap": billed / amount,
        "reported": reported / billed,
    }
