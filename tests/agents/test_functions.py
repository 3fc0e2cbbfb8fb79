import asyncio
import functools
import re
import sys

from tests.kit import PATIENCE, goal, numbered, team


async def shout(turn, mark=""):
    await asyncio.sleep(0)
    return turn.handoff.brief.upper() + mark


def test_any_callable_that_gives_an_awaitable_is_an_async_agent():
    assert team(functools.partial(shout, mark="!")).run(goal()).tasks["t"].output == "DO T!"


def test_async_agents_keep_one_open_loop_from_run_to_run():
    loops = set()

    async def work(turn):
        loops.add(asyncio.get_running_loop())

    for _ in range(2):
        team(work, max_children=2).run(numbered(2))
    [loop] = loops
    assert loop.is_running()


def test_arun_runs_async_agents_on_the_callers_loop(db):
    async def main():
        here = asyncio.get_running_loop()

        async def work(turn):
            return asyncio.get_running_loop() is here

        return await team(work).arun(goal(), db)

    assert asyncio.run(main()).tasks["t"].output is True


def test_run_works_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        return team(shout).run(goal())

    assert asyncio.run(cell()).status == "done"


def test_an_async_agent_that_exits_takes_no_other_turn_with_it():
    async def work(turn):
        return sys.exit(1) if turn.handoff.task_id == "a" else "work"

    result = team(work).run(goal("a", "b"))
    assert result.tasks["b"].status == "accepted"
    [feedback] = result.tasks["a"].feedback
    assert re.fullmatch(r"SystemExit: 1 \(at test_functions.py:\d+, in work\)", feedback)


def test_an_async_agent_is_cancelled_when_its_time_is_up():
    cancelled = asyncio.Event()

    async def work(turn):
        if turn.handoff.attempt > 1:
            return await cancelled.wait()
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cancelled.set()

    assert team(work, turn_seconds=0.5, max_attempts=9).run(goal()).tasks["t"].output is True
