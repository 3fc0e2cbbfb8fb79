"""Notebooks, in a real Jupyter kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.kit import PATIENCE, until

ROOT = Path(__file__).parents[2]
SLOW_TEAM = """
import asyncio, time
from pathlib import Path
from handrail import Goal, Role, Task, Team

paid = []

def held(turn):
    if turn.handoff.task_id == "b":
        Path("begun").touch()
    return turn.handoff.task_id == "b" and not Path("go").exists()

def pay(turn):
    with turn.reserve(tokens=10) as charge:
        charge.settle(tokens=10)
    paid.append(turn.handoff.task_id)

def sync(turn):
    while held(turn):
        time.sleep(0.01)
    pay(turn)

async def coroutine(turn):
    while held(turn):
        await asyncio.sleep(0.01)
    pay(turn)

goal = Goal(id="g", tasks=[Task(id=name) for name in "abc"])
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(startup_timeout=PATIENCE)

    def run(self, code):
        """Gives the HTML that the cell shows, if any."""
        shown = []
        reply = self.client.execute_interactive(code, timeout=PATIENCE, output_hook=shown.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(each["content"].get("data", {}).get("text/html", "") for each in shown)

    def interrupt(self, code):
        """Interrupts the cell once task `b` has begun. Gives the name of the cell's error."""
        self.client.execute(code, stop_on_error=False)
        until(Path("begun").exists)
        self.manager.interrupt_kernel()
        return self.client.get_shell_msg(timeout=PATIENCE)["content"].get("ename")


@pytest.fixture
def kernel():
    started = Kernel()
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=PATIENCE).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert outputs
    # A drawing that fails is shown as an error, and its cell still passes.
    assert [each for each in outputs if each.get("name") == "stderr" or "ename" in each] == []


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_first_example_runs_steps_and_draws(kernel, kind):
    """N1."""
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/first-run.md").read_text(), re.S)[0]
    kernel.run(example.replace("\ndef ", f"\n{kind} "))
    kernel.run("goal = Goal(id='notes', tasks=[intro, summary])")
    kernel.run("run, other = team.start(goal), team.start(goal)")
    cells = ["team", "run.step()", "await other.astep()", "run", "run.finish()"]
    for page in map(kernel.run, [*cells, "await other.afinish()"]):
        assert 'data-node="reviewer"' in page
        assert not re.search(r"//|src=|url\(|@import|<script", page)
    kernel.run("assert run.state.tasks == other.state.tasks and run.state.step == 8")


def test_calls_draw_as_a_conversation(kernel):
    kernel.run("from handrail import *\nfrom handrail.testing import ScriptedModel")
    kernel.run("team = Team([Role(id='w', agent=ScriptedModel(['Owls hunt.']))])")
    kernel.run("(run := team.start(Goal(id='g', tasks=[Task(id='owls')]))).finish()")
    for cell in ("run.steps[0]", "run.steps[0].calls", "run.steps[0].calls[0]"):
        assert "Owls hunt." in kernel.run(cell).partition('class="conversation"')[2]


@pytest.mark.parametrize("agent", ["sync", "coroutine"])
@pytest.mark.parametrize(
    "cell",
    ["run.finish()", "list(run)", "await run.afinish()", "[step async for step in run]"],
)
def test_an_interrupted_cell_can_be_run_again_and_pays_nothing_twice(kernel, agent, cell):
    """N4."""
    kernel.run(SLOW_TEAM)
    kernel.run(f"team = Team([Role(id='w', agent={agent})], {{'grace_seconds': 0.05}})")
    kernel.run("run = team.start(goal)")
    assert kernel.interrupt(cell) in ("KeyboardInterrupt", "CancelledError")
    Path("go").touch()
    kernel.run(cell)
    kernel.run("assert (paid, run.finish().spend.tokens) == (list('abc'), 30), paid")


def test_a_run_outlives_its_kernel(kernel):
    """N4. A cell that names its run cannot start it a second time."""
    team, start = "team = Team([Role(id='w', agent=sync)])", "team.start(goal, 'db', 'run').step()"
    kernel.run(f"{SLOW_TEAM}\n{team}\n{start}")
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(PATIENCE)
    kernel.run(f"{SLOW_TEAM}\n{team}\nPath('go').touch()")
    with pytest.raises(AssertionError, match="exists already; resume it"):
        kernel.run(start)
    kernel.run("assert team.resume('run', 'db').spend.tokens == 30 and paid == ['b', 'c']")
