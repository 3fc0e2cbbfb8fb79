"""Whatever a maintainer merges, sends back or syncs, the run ends with each task's latest work."""

import os
from random import Random
from subprocess import CalledProcessError

import pytest

from handrail import InputError, Task
from tests.kit import goal, team, write

AFTER = {"a": [], "b": ["a"], "c": [], "d": ["b", "c"]}
NAMES = list(AFTER)
TASKS = [Task(id=n, writes=n, after=AFTER[n], check=f"grep -q version {n}") for n in NAMES]


class Maintainer:
    def __init__(self, project, seed):
        self.project, self.random = project, Random(seed)
        self.versions = dict.fromkeys(NAMES, 1)
        self.crew = team(self.work, workspace=project.workspace())
        self.result = self.crew.run(goal(*TASKS), run_id="r")

    def work(self, turn):
        name = turn.handoff.task_id
        write(turn.workdir, {name: f"version {self.versions[name]}\n"})

    def act(self):
        takes = [self.merge, self.merge, self.cherry_pick, self.squash, self.commit]
        action = self.random.choice([*takes, self.send_back, self.send_back, self.sync, self.sync])
        print(action.__name__)
        action()

    def merge(self):
        self.take("merge", self.random.choice(["--ff", "--no-ff"]), "--no-edit")

    def cherry_pick(self):
        self.take("cherry-pick")

    def squash(self):
        self.take("merge", "--squash")
        self.project.git("commit", "--allow-empty", "--message=Overnight")
        self.project.settle()

    def take(self, *command):
        if commits := [task.commit for task in self.result.tasks.values() if task.commit]:
            try:
                self.project.git(*command, self.random.choice(commits))
            except CalledProcessError:  # a conflict, or nothing to do
                self.project.git("reset", "--hard")
            self.project.settle()

    def commit(self):
        self.project.commit({"other": str(self.random.random())})

    def send_back(self):
        name = self.random.choice(NAMES)
        self.versions[name] += 1
        try:
            self.result = self.crew.resume("r", retry={name: "Once more"})
        except InputError as error:
            assert "merged work" in str(error)
            self.versions[name] -= 1
        self.approve()

    def sync(self):
        self.result = self.crew.sync("r")
        self.approve()

    def approve(self):
        while questions := self.result.questions:
            self.result = self.crew.resume("r", answers={each.id: "yes" for each in questions})
        assert self.result.status == "done", "\n".join(map(str, self.result.ledger))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
def test_any_order_of_merges_and_syncs_ends_with_the_latest_work(repo, seed):
    maintainer = Maintainer(project := repo(dict.fromkeys(NAMES, "old\n")), seed)
    for _ in range(7):
        maintainer.act()
    maintainer.sync()
    result = maintainer.result
    project.git("merge-base", "--is-ancestor", "HEAD", result.branch)
    wanted = {name: f"version {number}" for name, number in maintainer.versions.items()}
    assert {name: project.read(result, name) for name in NAMES} == wanted
