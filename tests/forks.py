"""`handrail` in a process of its own, forked from one that has done the slow imports already."""

import atexit
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from handrail.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["__main__", __name__, "handrail.cli.running"])


def call_handrail(*arguments):
    argv = ["handrail", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        process = _FORKS.Process(target=_as_a_command, args=(argv, dict(os.environ), *streams))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return CompletedProcess(argv, process.exitcode, *(each.read_text() for each in streams))


def _as_a_command(argv, environment, out, err):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = argv, None
    for number, path in enumerate((out, err), start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing leaves out
