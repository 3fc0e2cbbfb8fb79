"""A sync puts the run's commits on top of its base branch, and moves the branch only if green."""

import pytest

from handrail import Ask, Failed, InputError, Role, Task, Team
from handrail.views.status import opening_lines
from handrail.views.summary import Outcome, summary_lines
from tests.kit import Spy, entries, goal, statuses, team, to_look_at, write

pytestmark = pytest.mark.conformance

TASKS = [Task(id=name, writes=name, check=f"grep -q done {name}") for name in "abc"]


def work(turn):
    file = turn.workdir / turn.handoff.task_id
    file.write_text(f"{file.read_text().strip()}, done\n")


@pytest.fixture
def project(repo):
    return repo(dict.fromkeys("abc", "old\n"))


def test_the_commits_go_on_top_of_the_base_with_no_turn_and_it_replays(project, db):
    crew = team(agent := Spy(work), workspace=project.workspace(), max_children=3)
    before = crew.run(goal(*TASKS, check="test -e a"), db)
    order, base = project.landed(before), project.commit({"new": ""})
    project.git("switch", "--create", "elsewhere", "HEAD~")
    project.settle()
    result = crew.sync(before.run_id, db)
    assert (result.status, len(agent.turns)) == ("done", 3)
    assert project.landed(result) == ["Meanwhile", *order]
    assert project.git("rev-parse", f"{result.tasks[order[0]].commit}^") == base
    assert project.git("for-each-ref", "refs/handrail") == ""
    assert [entry.code for entry in entries(result, "synced")] == ["begun", "moved"]
    assert crew.replay(result.run_id, db).ledger == result.ledger
    assert crew.sync(before.run_id, db).ledger == result.ledger


def test_a_conflict_goes_to_the_agent_and_the_branch_moves_only_when_all_is_green(project, db):
    def unwilling(turn):
        return Failed("No", retry=False) if turn.handoff.feedback and not is_willing else work(turn)

    crew, is_willing = team(agent := Spy(unwilling), workspace=project.workspace()), False
    before = crew.run(goal(*TASKS), db)
    tip = project.git("rev-parse", before.branch)
    project.commit({"b": "theirs\n"})
    stopped = crew.sync(before.run_id, db)
    assert statuses(stopped) == {"a": "accepted", "b": "failed", "c": "accepted"}
    assert "has changed b meanwhile" in agent.handoffs[-1].feedback[0]
    assert project.git("rev-parse", before.branch) == tip
    assert "as it was before the sync" in stopped.ledger[-1].reason
    view = crew.open(stopped.run_id, db).state.view
    assert "until the sync is finished" in str([*opening_lines(view, Outcome.of(view, "running"))])
    is_willing = True
    result = crew.resume(before.run_id, db, retry=True)
    assert (result.status, project.landed(result)) == ("done", ["a", "c", "b"])
    assert project.read(result, "b") == "theirs, done"
    [(task_id, cause)] = to_look_at(crew, result, db)["redone in a sync"]
    assert task_id == "b" and "has changed b meanwhile" in cause


def test_work_that_is_red_on_the_new_base_is_redone_in_its_place(project, db):
    def adapting(turn):
        work(turn)
        if turn.handoff.feedback:
            write(turn.workdir, {"a": "done, adapted"})

    guard = "if test -e strict; then ! grep -q 'old, done' a; fi"
    crew = team(adapting, workspace=project.workspace(guard=guard))
    before = crew.run(goal(*TASKS), db)
    project.commit({"strict": ""})
    result = crew.sync(before.run_id, db)
    assert (project.landed(result), project.read(result, "a")) == (list("abc"), "done, adapted")


def test_the_branch_stays_if_the_goals_check_fails_on_the_new_base(project, db):
    crew = team(work, workspace=project.workspace())
    before = crew.run(goal(*TASKS, check="test ! -e poison"), db)
    tip = project.git("rev-parse", before.branch)
    project.commit({"poison": ""})
    assert crew.sync(before.run_id, db).status == "stopped"
    assert project.git("rev-parse", before.branch) == tip
    project.git("rm", "poison")
    project.commit({"cure": ""})
    result = crew.sync(before.run_id, db)
    assert (result.status, project.landed(result)) == ("done", list("abc"))
    assert "cure" in project.files(result)


def test_commits_that_the_base_has_already_are_not_made_again(project, db):
    crew = team(work, workspace=project.workspace())
    before = crew.run(goal(*TASKS), db)
    project.git("merge", before.tasks["a"].commit)
    project.git("cherry-pick", before.tasks["c"].commit)
    project.settle()
    result = crew.sync(before.run_id, db)
    assert (result.status, project.landed(result)) == ("done", ["b"])
    assert "a  the base has merged its work" in "".join(map(str, summary_lines(result)))


def test_the_report_names_a_task_whose_fix_was_also_made_on_the_base(project, db):
    before = (crew := team(work, workspace=project.workspace())).run(goal(*TASKS), db)
    project.commit({"b": "old, done\n"})
    result = crew.sync(before.run_id, db)
    assert [task for task, _ in to_look_at(crew, result, db)["no commit"]] == ["b"]


def test_a_sync_that_is_cut_off_at_any_step_goes_on_from_there(project, db):
    crew = team(work, workspace=project.workspace())
    before = crew.run(goal(*TASKS[:2]), db)
    project.commit({"new": ""})

    def cut_off(view):
        if (steps := sum(each.kind != "opened" for each in view.ledger())) > seen[-1]:
            seen.append(steps)
            raise KeyboardInterrupt

    seen, result = [len(before.ledger) - 1], None
    while result is None:
        try:
            result = crew.open(before.run_id, db, sync=len(seen) == 1).finish(cut_off)
        except KeyboardInterrupt:
            assert len(seen) < 30
    assert (result.status, project.landed(result), len(seen) > 4) == ("done", ["a", "b"], True)
    assert "new" in project.files(result)


def test_a_sync_that_cannot_work_is_refused_and_changes_nothing(project, db):
    crew = team(work, workspace=project.workspace(guard="test ! -e poison"))
    before = crew.run(goal(TASKS[0]), db)
    project.commit({"poison": ""})
    with pytest.raises(InputError, match="guard is red"):
        crew.sync(before.run_id, db)
    with pytest.raises(InputError, match="no base called '--all'"):
        crew.sync(before.run_id, db, onto="--all")
    assert crew.resume(before.run_id, db).ledger == before.ledger
    with pytest.raises(InputError, match="no workspace"):
        (plain := team(lambda turn: "Done")).sync(plain.run(goal(), db).run_id, db)


def test_work_that_was_squashed_into_the_base_does_not_land_again(repo, db):
    def add_a_line(turn):
        with (turn.workdir / "log").open("a") as log:
            log.write(f"{turn.handoff.task_id}\n")

    project = repo({"log": "top\n"})
    roles, finished = [Role(id="worker", agent=add_a_line)], []
    crew = Team(roles, workspace=project.workspace(shares="log"), on_finish=finished.append)
    before = crew.run(goal("a", Task(id="b", after="a")), db)
    project.commit({"log": "top\ntheirs\n"})
    project.commit({"log": "top\ntheirs\na\nb\n"})
    base = project.commit({"log": "top\ntheirs\na, reworded\nb\n"})
    result = crew.sync(before.run_id, db)
    assert (result.status, project.git("rev-parse", result.branch)) == ("done", base)
    assert finished == [before] and "Nothing is left to merge" in str([*summary_lines(result)][-1])


def define(turn):
    with (turn.workdir / "code").open("a") as code:
        if not turn.handoff.feedback:
            code.write(f"def {turn.handoff.task_id}():\n    return '{turn.handoff.task_id} bug'\n")


@pytest.mark.parametrize("how", ["squash", "rebase", "squash with a new message"])
def test_work_that_was_merged_with_an_edit_does_not_come_back(repo, db, how):
    project = repo({"code": "import os\n"})
    crew = team(agent := Spy(define), workspace=project.workspace(shares="code"))
    before = crew.run(goal("a", Task(id="b", after="a")), db)
    project.commit({"other": ""})
    reviewed = (project.read(before, "code") + "\n").replace("b bug", "fixed")
    if how == "rebase":
        project.git("cherry-pick", f"..{before.branch}")
    else:
        project.git("merge", "--squash", before.branch)
    write(project.path, {"code": reviewed})
    project.git("commit", "--all", "--no-edit" if how == "squash" else "--message=Overnight")
    project.settle()
    result = crew.sync(before.run_id, db)
    if "new message" in how:
        assert "has changed code meanwhile" in agent.handoffs[2].feedback[0]
        assert project.read(result, "code").count("def b") == 1
    else:
        assert project.git("rev-parse", result.branch) == project.git("rev-parse", "HEAD")
        assert (result.status, len(agent.turns)) == ("done", 2)
        assert [task for task, _ in to_look_at(crew, result, db)["no commit"]] == ["a", "b"]


@pytest.mark.parametrize("how", ["revert", "sync and revert", "sync and undo by hand"])
def test_a_part_that_was_merged_with_a_new_message_and_undone_does_not_come_back(project, db, how):
    before = (crew := team(work, workspace=project.workspace())).run(goal(*TASKS), db)
    project.commit({name: project.read(before, name) + "\n" for name in "bc"})
    if "sync" in how:
        crew.sync(before.run_id, db)
    project.git("revert", "--no-commit", "HEAD")
    project.git("commit", "--no-edit" if "revert" in how else "--message=Not yet")
    project.settle()
    result = crew.sync(before.run_id, db)
    assert (result.status, project.git("diff", "--name-only", "HEAD", result.branch)) == (
        "done",
        "a",
    )


def test_a_commit_that_was_taken_off_the_base_leaves_the_branch(project, db):
    project.commit({"mistake": ""})
    before = (crew := team(work, workspace=project.workspace())).run(goal(TASKS[0]), db)
    project.git("reset", "--hard", "HEAD~")
    project.settle()
    assert project.files(crew.sync(before.run_id, db)) == list("abc")


def asks_at_a_conflict(turn):
    return Ask("Theirs?") if turn.handoff.feedback and not turn.handoff.answers else work(turn)


def test_an_amendment_during_a_sync_keeps_accepted_work(project, db):
    crew = team(asks_at_a_conflict, workspace=project.workspace())
    run_id = crew.run(goal(*TASKS), db).run_id
    project.commit({"a": "theirs\n"})
    waiting = crew.sync(run_id, db)
    assert "stays as it was until the sync" in "".join(map(str, summary_lines(waiting)))
    crew.amend(run_id, goal(TASKS[0]), db)
    result = crew.resume(run_id, db, answers={waiting.questions[0].id: "Yes"})
    assert (result.status, project.landed(result)) == ("done", list("abc"))


def on_request(turn):
    if turn.handoff.answers:
        write(turn.workdir, {turn.handoff.task_id: f"done, {turn.handoff.answers[-1].text}"})
    else:
        work(turn)


def test_a_commit_that_is_sent_back_is_redone_with_what_was_built_on_it(repo, db):
    project, agent = repo(dict.fromkeys("abcd", "old\n")), Spy(on_request)
    crew = team(agent, workspace=project.workspace())
    tasks = [task.model_copy(update={"priority": -place}) for place, task in enumerate(TASKS)]
    before = crew.run(goal(*tasks, Task(id="d", writes="d", after=["b", "c"])), db)
    with pytest.raises(InputError, match="give a note"):
        crew.resume(before.run_id, db, retry="b")
    result = crew.resume(before.run_id, db, retry="b", note="briefly")
    assert (result.status, agent.task_ids[4:]) == ("done", ["b", "d"])
    assert (project.landed(result), project.read(result, "b")) == (list("abcd"), "done, briefly")
    assert result.tasks["a"].commit == before.tasks["a"].commit
    assert crew.replay(result.run_id, db).ledger == result.ledger


def test_a_commit_that_is_sent_back_does_not_land_as_it_was_and_can_be_given_up(project, db):
    crew = team(
        lambda turn: None if turn.handoff.answers else work(turn),
        None,
        workspace=project.workspace(),
    )
    before = crew.run(goal(*TASKS[:2]), db)
    tip = project.git("rev-parse", before.branch)
    crew.amend(before.run_id, goal(TASKS[1]), db)
    assert "its work stays" in entries(crew.resume(before.run_id, db), "notice", "a")[0].reason
    crew.amend(before.run_id, goal(*TASKS[:2]), db)
    stopped = crew.resume(before.run_id, db, retry={"a": "Not so"})
    assert "its agent has changed nothing since" in stopped.questions[0].text
    assert project.git("rev-parse", before.branch) == tip
    crew.amend(before.run_id, goal(TASKS[1]), db)
    result = crew.resume(before.run_id, db)
    assert (result.status, project.landed(result)) == ("done", ["b"])
    notes = to_look_at(crew, result, db)
    assert ([task for task, _ in notes["removed commit"]], "cancelled" in notes) == (["a"], False)


def test_a_correction_survives_when_the_first_version_was_merged(repo, db):
    def replace_the_api(turn):
        write(turn.workdir, {"new": "api"})
        if turn.handoff.answers:
            write(turn.workdir, {"old": "api\n", "notes": "The old name stays."})
        else:
            (turn.workdir / "old").unlink()

    project = repo({"old": "api\n"})
    crew = team(replace_the_api, workspace=project.workspace(shares="**"))
    before = crew.run(goal(), db)
    project.git("merge", before.branch)
    project.settle()
    crew.resume(before.run_id, db, retry={"t": "Keep the old name"})
    result = crew.sync(before.run_id, db)
    assert (result.status, project.files(result)) == ("done", ["new", "notes", "old"])
    assert crew.replay(result.run_id, db).ledger == result.ledger


def test_merged_work_stays_when_what_it_was_built_on_is_corrected(project, db):
    def agent(turn):
        write(turn.workdir, {"b": "done"}) if turn.handoff.task_id == "b" else on_request(turn)

    crew = team(agent, workspace=project.workspace())
    before = crew.run(goal(TASKS[0], Task(id="b", writes="b", after="a")), db)
    project.git("merge", before.branch)
    project.settle()
    crew.resume(before.run_id, db, retry="a", note="briefly")
    result = crew.sync(before.run_id, db)
    assert (result.status, project.landed(result)) == ("done", ["a"])
    assert "an earlier version" in project.read(result, "a") and project.read(result, "b") == "done"


def test_a_commit_that_its_agent_stands_by_can_be_kept(project, db):
    crew = team(
        lambda turn: None if turn.handoff.answers else work(turn), workspace=project.workspace()
    )
    run_id = crew.run(goal(*TASKS[:2]), db).run_id
    [question] = crew.resume(run_id, db, retry={"a": "Is this right?"}).questions
    result = crew.resume(run_id, db, answers={question.id: "yes"})
    assert (result.status, project.landed(result)) == ("done", ["a", "b"])


def test_a_task_that_was_dropped_and_kept_stays_through_an_amendment_in_a_sync(project, db):
    crew = team(asks_at_a_conflict, workspace=project.workspace())
    run_id = crew.run(goal(*TASKS[:2]), db).run_id
    crew.amend(run_id, goal(TASKS[1]), db)
    crew.resume(run_id, db)
    project.commit({"a": "theirs\n"})
    [question] = crew.sync(run_id, db).questions
    crew.amend(run_id, goal(*TASKS[1:]), db)
    result = crew.resume(run_id, db, answers={question.id: "Ours"})
    assert (result.status, project.landed(result)) == ("done", list("abc"))


@pytest.mark.not_on("postgres")  # the command is another process, and is given the file
def test_a_branch_that_was_moved_by_hand_is_reported_and_is_not_rewritten(project, cli):
    crew, db = team(work, workspace=project.workspace()), "db"
    result = crew.run(goal(TASKS[0]), db)
    assert "moved branch" not in to_look_at(crew, result, db)
    project.git("branch", "--force", result.branch, moved := project.commit({"new": ""}))
    [(_, warning)] = to_look_at(crew, result, db)["moved branch"]
    assert moved[:10] in warning and warning in cli("status", result.run_id, "--db", db).stdout
    with pytest.raises(InputError, match="and sync again"):
        crew.sync(result.run_id, db)
    with pytest.raises(InputError, match="and retry again"):
        crew.resume(result.run_id, db, retry={"a": "Not so"})
