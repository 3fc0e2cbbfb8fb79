import random

import pytest

from handrail import Task
from tests.kit import approve, goal, numbered, team


def noise(size, seed):
    return random.Random(seed).randbytes(size // 2).hex()


@pytest.mark.slow
def test_a_run_goes_past_langgraphs_default_limit_of_10007_supersteps():
    result = team(lambda turn: "work", approve, max_children=8).run(numbered(1700))
    assert (result.status, result.spend.steps) == ("done", 3400)


@pytest.mark.slow
def test_the_store_grows_in_step_with_the_turns(tmp_path):
    crew = team(lambda turn: noise(10_000, turn.handoff.task_id), max_children=4)
    for turns in (200, 400):
        crew.run(numbered(turns), tmp_path / str(turns))
    assert (tmp_path / "400").stat().st_size <= 2.2 * (tmp_path / "200").stat().st_size


def test_a_large_output_is_not_stored_again_for_each_reader(tmp_path):
    def work(turn):
        return len(turn.handoff.inputs["big"]) if turn.handoff.inputs else noise(1_000_000, 0)

    readers = [Task(id=f"r{number}", after="big") for number in range(20)]
    result = team(work, approve, max_children=4).run(goal("big", *readers), tmp_path / "db")
    assert result.tasks["r19"].output == 1_000_000
    stored = (tmp_path / "db").read_bytes()
    assert stored.count(noise(1_000_000, 0)[:24].encode()) in (1, 2)
    assert len(stored) < 3_500_000
