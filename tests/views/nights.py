"""A run that leaves one of everything to look at."""

import sys

from handrail import Ask, Done, Task
from tests.kit import goal, team, write

_FILES = {
    "src/dates.py": "DAYS = 365\n",
    "tests/test_dates.py": "assert DAYS\nassert DAYS == 366\n",
    "tests/test_old.py": "-- old\n",
}
_EDITS = {
    "dates": {
        "src/dates.py": "DAYS = 366\nLEAP = True\n",
        "tests/test_dates.py": "assert DAYS\n",
        "tests/test_leap.py": "assert LEAP\n",
    },
    "odd": {'a "b"\té.txt': "++ b/x\ndiff --git a/x b/x\n", "logo.png": bytes(range(9)) * 9},
}


def a_night(repo):
    """Returns the repository, whose `main` has moved since, and the result of `run` in `db`."""

    def work(turn):
        write(turn.workdir, _EDITS.get(name := turn.handoff.task_id, {}))
        if name == "odd":
            (turn.workdir / "tests/test_old.py").unlink()
        returns = {"dates": Done(open_questions="Is 1900 a leap year?"), "zone": Ask("Which zone?")}
        return returns.get(name)

    tasks = [
        Task(id="dates", brief="Count leap years\n\nThey have 366 days.", writes=["src", "tests"]),
        Task(id="odd", writes="**", after="dates"),
        Task(id="idle", writes="src", check="true"),
        Task(id="rates", check=f"{sys.executable} -c \"{{}}['EUR']\""),
        Task(id="later", after="rates"),
        Task(id="zone", after="odd"),
    ]
    project = repo(_FILES)
    crew = team(work, workspace=project.workspace(), max_attempts=1)
    result = crew.run(goal(*tasks), "db", "run")
    for name in ("src/dates.py", "README"):
        write(project.path, {name: "Changed\n"})
        project.git("add", name)
        project.git("commit", "--message=More")
    project.settle()
    return project, result
