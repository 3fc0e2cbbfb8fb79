"""`handrail` in a process of its own, forked from one that has done the slow imports already."""

import atexit
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess, TimeoutExpired

from handrail.cli import main

_SLOW = ["cli.running", "cli.reading", "cli.managing", "remote.temporal", "store.postgres"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["__main__", __name__, *(f"handrail.{name}" for name in _SLOW)])


class Forked:
    """A running command, with the methods of a `Popen`. Its output goes to the files `out`, `err`.

    `before` is called in the new process, before the command.
    """

    def __init__(self, arguments, out, err, cwd=".", env=None, before=None):
        self.argv, self.out, self.err = ["handrail", *map(str, arguments)], Path(out), Path(err)
        for path in (self.out, self.err):
            path.write_text("")
        given = (self.argv, os.environ | (env or {}), self.out, self.err, cwd, before)
        self._process = _FORKS.Process(target=_as_a_command, args=given)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutExpired(self.argv, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._process.kill()


def call_handrail(*arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        Forked(arguments, Path(folder, "out"), Path(folder, "err")) as ran,
    ):
        return CompletedProcess(ran.argv, ran.wait(), ran.out.read_text(), ran.err.read_text())


def _as_a_command(argv, environment, out, err, cwd, before):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = argv, None
    for number, path in enumerate((out, err), start=1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    os.chdir(cwd)
    if before:
        before()
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing leaves out


def move_to_another_machine(hidden, host):
    """Give this process another host name, and an empty folder in place of `hidden`."""
    user, group = os.geteuid(), os.getegid()
    new_user_mounts_and_host = 0x10000000 | 0x00020000 | 0x04000000
    assert ctypes.CDLL(None).unshare(new_user_mounts_and_host) == 0
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    subprocess.run(["mount", "-t", "tmpfs", "none", hidden], check=True)
    socket.sethostname(host)
