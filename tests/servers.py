"""Real Postgres and Temporal servers on loopback, each in a folder of its own."""

import os
import secrets
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.kit import PATIENCE, until

PROGRAMS = Path(__file__).parents[1] / ".services/servers/bin"
PASSWORD = "s3cret-of-the-test"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Server:
    ends_on = signal.SIGTERM

    def __init__(self, folder):
        assert PROGRAMS.is_dir(), "run `make test-services`, which installs the servers"
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        env = {"PATH": os.defpath, "HOME": str(self.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command(), env=env, stdout=log, stderr=log)
        until(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self, how=None):
        self.process.send_signal(how or self.ends_on)
        self.process.wait(PATIENCE)


class Postgres(Server):
    ends_on = signal.SIGINT  # its fast shutdown

    def __init__(self, folder, *settings):
        super().__init__(folder)
        self._settings = settings
        (self.folder / "password").write_text(PASSWORD)
        how = ["--username=ann", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        where = [f"--pwfile={self.folder}/password", "--no-sync", self.folder / "data"]
        subprocess.run(self._as_user("initdb", *how, *where), check=True, capture_output=True)

    def command(self):
        settings = ("listen_addresses=127.0.0.1", "unix_socket_directories=", *self._settings)
        flags = (f"--{each}" for each in settings)
        return self._as_user("postgres", "-D", self.folder / "data", "-p", str(self.port), *flags)

    def is_ready(self):
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")
        return False

    def url(self, database="postgres", password=PASSWORD):
        return f"postgresql://ann:{password}@127.0.0.1:{self.port}/{database}"

    def new_db(self):
        """A schema costs less to make than a database."""
        self.sql(f"CREATE SCHEMA {(name := f's{secrets.token_hex(6)}')}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def sql(self, statement, db=None):
        with psycopg.connect(db or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def end_drivers_connections(self):
        self.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")

    def _as_user(self, program, *arguments):
        """It refuses to run as root."""
        another = ["unshare", "--map-user=1", "--map-group=1"] if os.geteuid() == 0 else []
        return [*another, PROGRAMS / program, *arguments]


class Temporal(Server):
    def __init__(self, folder, *settings, is_durable=True):
        super().__init__(folder)
        self._settings = ("frontend.enableServerVersionCheck=false", *settings)
        self._is_durable = is_durable

    def command(self):
        return [
            *(PROGRAMS / "temporal", "server", "start-dev", "--headless", "--log-level", "error"),
            *("--ip", "127.0.0.1", "--port", str(self.port)),
            *(("--db-filename", self.folder / "temporal.db") if self._is_durable else ()),
            *(f"--dynamic-config-value={each}" for each in self._settings),
        ]

    def is_ready(self):
        return self.call("operator", "namespace", "describe", "-n", "default").returncode == 0

    def call(self, *arguments):
        argv = [PROGRAMS / "temporal", *arguments, "--address", f"127.0.0.1:{self.port}"]
        env = {"HOME": str(self.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        return subprocess.run(argv, env=env, capture_output=True, text=True)

    def url(self, namespace="default", **options):
        query = "&".join(f"{name}={value}" for name, value in options.items())
        return f"temporal://127.0.0.1:{self.port}/{namespace}?{query}".rstrip("?")

    def new_executor(self, **options):
        """With a task queue of its own."""
        return self.url(task_queue=f"q{secrets.token_hex(6)}", **options)
