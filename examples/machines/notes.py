"""One team, on as many machines as you like.

python notes.py work DB EXECUTOR     on each worker
python notes.py drive DB EXECUTOR    on the driver
python notes.py both DB EXECUTOR     to try it in one process
"""

import sys

from handrail import Goal, Limits, Role, Task, Team, Turn


def write(turn: Turn) -> str:
    with turn.reserve(tokens=100) as charge:
        charge.settle(tokens=40)
    return f"A note on {turn.handoff.brief}."


team = Team([Role(id="writer", agent=write)], Limits(max_children=8, max_tokens=1000))
goal = Goal(id="notes", tasks=[Task(id=bird, brief=bird) for bird in ("owls", "wrens", "rooks")])

match sys.argv[1:]:
    case ["work", db, executor]:
        team.worker(db, executor, concurrency=4).run()
    case ["drive", db, executor]:
        print(team.run(goal, db, executor=executor))
    case ["both", db, executor]:
        with team.worker(db, executor, concurrency=4):
            print(team.run(goal, db, executor=executor))
    case _:
        sys.exit(__doc__)
