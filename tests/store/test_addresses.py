"""What `db` and `executor` may be. No server is needed to tell."""

import pytest

from handrail import InputError, Workspace
from handrail.address import address_of
from handrail.remote import Endpoint
from tests.kit import goal, spec, team


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://ann:hunter2@db:5432/runs", "postgresql://ann@db:5432/runs"),
        (" postgres://ann:hun?t#er2:@db/runs\n", "postgresql://ann@db/runs"),
        ("postgresql+psycopg://:hunter2@db/runs", "postgresql://db/runs"),
        ("postgresql://db/runs?password=hunter2&user=ann", "postgresql://db/runs?user=ann"),
        ("postgresql://db/runs?pass%77ord=hunter2", "postgresql://db/runs"),
        ("postgresql:///runs?sslpassword=hunter2", "postgresql:///runs"),
        ("postgresql://db/runs?user=ann@work&password=hunter2", None),
        ("postgresql://ann:hun@hunter2@db/runs", None),
        ("postgresql://ann:hun/hunter2@db/runs", None),
        ("postgresql://ann:hunter2/runs", None),
        ("postgresql://db/runs?password=hun&hunter2", None),
        ("postgresql:/ann:hunter2@db/runs", None),
        ("postgresql//ann:hunter2@db/runs", None),
        ("ann:hunter2@db/runs", None),
        ("mysql://ann:hunter2@db/runs", None),
        ("host=db password=hunter2", None),
    ],
)
def test_a_url_is_shown_without_its_password_or_refused_unseen(given, shown):
    if shown:
        assert (str(address := address_of(given)), "hunter2" in repr(address)) == (shown, False)
    else:
        with pytest.raises(InputError) as refusal:
            address_of(given)
        assert "hunter2" not in str(refusal.value)


def test_a_url_in_the_wrong_place_is_not_repeated_with_its_password(cli):
    url = "postgresql://ann:hunter2@127.0.0.1/runs"
    for arguments in (["run", url], ["status", "r", url], ["run", spec(["true"]), f"--bd={url}"]):
        ran = cli(*arguments)
        assert (ran.returncode, "hunter2" in ran.stderr) == (2, False)


def test_an_executor_may_leave_out_its_port_and_its_namespace():
    endpoint = Endpoint.parse("temporal://[::1]?task_queue=night&heartbeat_seconds=30")
    assert (endpoint.target, endpoint.namespace) == ("[::1]:7233", "")
    assert (endpoint.options.task_queue, endpoint.options.heartbeat_seconds) == ("night", 30)


@pytest.mark.parametrize(
    ("db", "executor", "message"),
    [
        (None, "temporal://127.0.0.1:1/default", "needs a db"),
        ("db", "127.0.0.1:1", "must have the form temporal://HOST:PORT/NAMESPACE"),
        ("db", "temporal://127.0.0.1:port/default", "must have the form"),
        ("db", "temporal://me:key@127.0.0.1:1/default", "set TEMPORAL_API_KEY"),
        ("db", "temporal://127.0.0.1:1/default?queue=q", "did you mean 'task_queue'"),
        ("db", "temporal://127.0.0.1:1/default?heartbeat_seconds=0", "heartbeat_seconds"),
    ],
)
def test_an_executor_that_cannot_work_is_refused(db, executor, message):
    with pytest.raises(InputError, match=message):
        team(["true"]).run(goal(), db, executor=executor)


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (["true"], {"concurrency": 0}, "a whole number above 0"),
        (["true"], {"task_queues": ["handrial"]}, "did you mean 'handrail'"),
        (["no-such-agent"], {}, "no executable command"),
    ],
)
def test_a_worker_that_cannot_work_is_refused(agent, settings, message):
    with pytest.raises(InputError, match=message):
        team(agent).worker("db", "temporal://127.0.0.1:1/default", **settings)


@pytest.mark.parametrize("login", ["ann:hunter2", "hunter2"])
def test_a_remote_with_a_login_is_refused_unseen(login, cli):
    remote = f"https://{login}@127.0.0.1/project.git"
    ran = cli("run", spec(["true"], workspace={"remote": remote}))
    assert ("holds a login" in ran.stderr, "hunter2" in ran.stderr) == (True, False)
    assert Workspace(remote="ssh://git@127.0.0.1/project.git").remote
