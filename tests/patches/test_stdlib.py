"""Canaries: these fail when Python changes something that `patches.stdlib` relies on."""

import asyncio
import inspect
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace

import pytest

from handrail.patches import once, stdlib
from handrail.threads import spawn
from tests.kit import PATIENCE, write
from tests.patches.kit import hooked

PROCESS_HOOK = ContextVar("process_hook", default=None)
THREAD_SETUP = ContextVar("thread_setup", default=None)
WRITE_HOOK = ContextVar("write_hook", default=None)
IS_SET_UP = ContextVar("is_set_up", default=False)

SCRIPT = 'echo "$FROM_OPTIONS$FROM_PREFIX" > out'


@pytest.fixture(autouse=True)
def patched():
    stdlib.hook_processes(PROCESS_HOOK.get)
    stdlib.hook_threads(THREAD_SETUP.get)
    stdlib.hook_writes(WRITE_HOOK.get)


def on_start(options, start):
    options["env"] = {**os.environ, "FROM_OPTIONS": "a"}
    start(["env", "FROM_PREFIX=b"])


async def start_with_asyncio():
    await (await asyncio.create_subprocess_shell(SCRIPT)).wait()


def test_popen_has_the_parameters_that_we_read_and_set():
    names = list(inspect.signature(subprocess.Popen).parameters)
    assert (names[0], names.index("env")) == ("args", stdlib._ARGUMENTS_BEFORE_ENV)
    assert {"cwd", "executable", "preexec_fn", "process_group", "shell"} <= set(names)


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run(["sh", "-c", SCRIPT]),
        lambda: subprocess.run(args=SCRIPT, shell=True),
        lambda: subprocess.run(["another-name", "-c", SCRIPT], executable="sh"),
        lambda: os.system(SCRIPT),
        lambda: os.popen(SCRIPT).close(),
        lambda: asyncio.run(start_with_asyncio()),
    ],
)
def test_each_way_to_start_a_process_is_hooked_and_is_unchanged_with_no_hook(start):
    with hooked(PROCESS_HOOK, SimpleNamespace(on_start=on_start)):
        start()
    assert Path("out").read_text() == "ab\n"
    start()
    assert Path("out").read_text() == "\n"


@pytest.mark.parametrize("command", ["true", "exit 3", "kill -9 $$"])
def test_a_hooked_os_system_returns_the_same_status(command):
    status = os.system(command)
    with hooked(PROCESS_HOOK, SimpleNamespace(on_start=on_start)):
        assert os.system(command) == status


def test_a_new_thread_is_set_up_only_under_a_hook_and_never_if_it_is_ours():
    def in_a_thread():
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(IS_SET_UP.get()))).start()
        thread.join(PATIENCE)
        return seen

    with hooked(THREAD_SETUP, lambda: IS_SET_UP.set(True)):
        assert (in_a_thread(), spawn(IS_SET_UP.get).result(PATIENCE)) == ([True], False)
    assert in_a_thread() == [False]


def test_a_pools_thread_is_set_up_for_one_piece_of_work():
    with ThreadPoolExecutor(1) as pool:
        with hooked(THREAD_SETUP, lambda: IS_SET_UP.set(True)):
            work = pool.submit(lambda a, work: (a, work, IS_SET_UP.get()), 1, work=2)
        assert (work.result(), pool.submit(IS_SET_UP.get).result()) == ((1, 2, True), False)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda folder: Path("a").read_text(), []),
        (lambda folder: Path("a").write_text(""), ["a"]),
        (lambda folder: os.close(os.open("a", os.O_RDWR)), ["a"]),
        (lambda folder: Path("link").write_text(""), ["a"]),
        (lambda folder: Path("link").unlink(), ["link"]),
        (lambda folder: os.truncate("a", 0), ["a"]),
        (lambda folder: Path("a").chmod(0o600), ["a"]),
        (lambda folder: Path("a").replace("b"), ["a", "b"]),
        (lambda folder: shutil.rmtree("folder"), ["folder"]),
        (lambda folder: Path("b").symlink_to("a"), ["b"]),
        (lambda folder: Path("b").hardlink_to("a"), ["b"]),
        # A path that is relative to a `dir_fd` must not be taken as relative to this directory.
        (lambda folder: os.chmod("c", 0o600, dir_fd=folder), []),
        (lambda folder: os.remove("c", dir_fd=folder), []),
        (lambda folder: os.rename("c", "b", src_dir_fd=folder), ["b"]),
        (lambda folder: os.rename("a", "d", dst_dir_fd=folder), ["a"]),
        (lambda folder: shutil.rmtree("inner", dir_fd=folder), []),
    ],
)
def test_audit_events_give_the_paths_that_are_changed(change, names):
    write(Path(), {"a": "", "folder/c": "", "folder/inner/e": ""})
    Path("link").symlink_to("a")
    folder, files = os.open("folder", os.O_RDONLY), []
    with hooked(WRITE_HOOK, SimpleNamespace(on_write=files.append)):
        change(folder)
    os.close(folder)
    assert files == [Path.cwd() / name for name in names]


def test_a_hook_that_raises_prevents_the_write():
    hook = SimpleNamespace(on_write=lambda file: 1 / 0)
    with hooked(WRITE_HOOK, hook), pytest.raises(ZeroDivisionError):
        Path("a").touch()
    assert not Path("a").exists()
    Path("a").touch()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has O_PATH")
def test_o_path_opens_a_file_without_access_to_its_content(monkeypatch):
    stdlib.define_o_path()
    monkeypatch.delattr(os, "O_PATH")
    stdlib.define_o_path()
    descriptor = os.open(__file__, os.O_PATH)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.read(descriptor, 1)
    os.close(descriptor)


def test_a_patch_is_applied_once_though_two_threads_ask_together():
    applied, finish = [], threading.Event()
    patch = once(lambda hook: (applied.append(hook), finish.wait(PATIENCE)))
    calls = [spawn(lambda: patch("hook")) for _ in range(2)]
    finish.set()
    assert ([call.result(PATIENCE) for call in calls], applied) == ([None, None], ["hook"])
