"""What a driver does around a run: it sends the notices of `notify`, and runs `on_finish`.

Neither is in the state or the ledger. So they change no decision, and a replay does neither.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import iscoroutinefunction
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail.engine.base_branch import review_of
from handrail.engine.notices import Notice, Outbox, Targets
from handrail.errors import InputError, RunBusy, StorageError
from handrail.models import CheckRun, RunStatus, TaskStatus
from handrail.process import Launcher, new_mark
from handrail.process.bash import strict_argv
from handrail.runtime.context import Location
from handrail.secrets import Secrets
from handrail.state import StateView
from handrail.store import StoreRef
from handrail.store.store import last_on_finish, saved_state
from handrail.threads import CancelScope, Stopped
from handrail.views.markdown import markdown_report
from handrail.views.snapshot import Result
from handrail.views.summary import Outcome, cause, nothing_landed
from handrail.views.text import cause_lines, one_line, printable_lines
from handrail.workspace.shell import KEPT_BYTES

OnFinish = str | Callable[[Result], object] | None
_log = logging.getLogger("handrail")


class Hooks:
    """The `notify` and `on_finish` of a team or a workflow."""

    def __init__(self, notify: str | Sequence[str] = (), on_finish: OnFinish = None) -> None:
        is_function = callable(on_finish) and not iscoroutinefunction(on_finish)
        if not (is_function or isinstance(on_finish, str | None)):
            raise InputError("on_finish must be a shell command, or a sync function of the result")
        self.targets, self.on_finish = Targets(notify or ()), on_finish


@dataclass
class RunHooks:
    """The hooks for as long as one run is driven. `stops` counts the requests to stop it."""

    hooks: Hooks
    store_ref: StoreRef
    location: Location
    stops: Callable[[], int]

    def __enter__(self) -> "RunHooks":
        self.hooks.targets.require_usable()
        self._urls = self.hooks.targets.urls()
        self._outbox = Outbox(self._urls)
        self._known: set[str] | None = None
        """The ids of the questions that need no notice. None until the run has been seen."""
        return self

    def __exit__(self, *_: object) -> None:
        stops = self.stops()
        self._outbox.close(lambda: self.stops() > stops)

    def watch(self, view: StateView) -> None:
        """Send a notice of the questions that are new in this state."""
        if not (self._urls and view.state.get("arrivals")):
            return
        known, self._known = self._known, set(view.state["questions"])
        if known is not None and (new := self._known - known) and view.opened:
            lines = [_asked(each.id, each.text) for each in view.questions() if each.id in new]
            title = f"Run {view.opened.run_id} has a question"
            self._outbox.put(Notice(title, "\n".join(lines), "info"))

    def conclude(self, result: Result) -> None:
        """Run `on_finish` if it is due, and send a notice of how the run ended."""
        ran = None
        if result.status == RunStatus.DONE and self.hooks.on_finish and not nothing_landed(result):
            with suppress(RunBusy):  # the driver that has the run will do it
                ran = self._finish_once(result)
        if ran or self._known is not None:  # otherwise the run was done already
            self._outbox.put(_last_notice(result, ran))

    def _finish_once(self, result: Result) -> CheckRun | None:
        """Run `on_finish`, unless it has succeeded since the run last did anything."""
        run_id, ran = result.run_id, None
        try:
            with self.store_ref.open() as store, store.drivers.lock(run_id):
                view = saved_state(store, run_id)
                if (last := last_on_finish(store, view)) and last.passed:
                    return None
                ran = self._run_on_finish(result, view)
                label = {"event": view.now, "ran": ran.to_json()}
                store.payloads(run_id).send("on_finish", label)
        except StorageError as error:
            _log.warning(
                "run %s: on_finish is not recorded, so a resume runs it: %s", run_id, error
            )
        return ran

    def _run_on_finish(self, result: Result, view: StateView) -> CheckRun:
        given = self.hooks.on_finish
        try:
            if isinstance(given, str):
                ran = self._run_command(given, result, view)
            elif given:
                given(result)
                ran = CheckRun(command="on_finish", exit_code=0, output="", is_python=True)
        except Exception as error:
            output = f"{type(error).__name__}: {error}"
            ran = CheckRun(command="on_finish", exit_code=1, output=output, is_python=True)
        ran = CheckRun.model_validate(Secrets().redact(ran.to_json()))
        output = printable_lines(ran.output)
        if not ran.passed:
            message = "run %s is done, but on_finish %s. Resume the run to try it again.\n%s"
            _log.warning(message, result.run_id, ran.ending, output)
        elif output:
            with suppress(OSError):
                print(output, flush=True)
        return ran

    def _run_command(self, command: str, result: Result, view: StateView) -> CheckRun:
        review = review_of(view, self.location.repo)
        limit, stops = CancelScope().within(view.limits.check_seconds), self.stops()
        # A stop only sets a count, since it may come from a signal handler.
        scope = CancelScope(seconds_left=lambda: limit.seconds_left() * (self.stops() == stops))
        with TemporaryDirectory(prefix="handrail-report-") as folder:
            report = Path(folder, "report.md")
            report.write_text(markdown_report(review, Outcome.of_result(result)), encoding="utf-8")
            env = {
                "HANDRAIL_RUN_ID": result.run_id,
                "HANDRAIL_BRANCH": result.branch or "",
                "HANDRAIL_REPORT": str(report),
            }
            argv, cwd = strict_argv(command), self.location.folder
            ran = Launcher(new_mark()).run(argv, cwd, scope, keep=KEPT_BYTES, merged=True, env=env)
        if ran.exit_code is None and self.stops() > stops:
            raise Stopped("the run was told to stop")
        return CheckRun(command="on_finish", exit_code=ran.exit_code, output=ran.stdout)


def _asked(question_id: str, text: str) -> str:
    return f"Question {question_id}: {one_line(text)}"


def _last_notice(result: Result, on_finish: CheckRun | None) -> Notice:
    lines = [str(result)]
    if result.status == RunStatus.STOPPED:
        lines.append(one_line(Outcome.of_result(result).detail))
    if empty := nothing_landed(result):
        lines.append(empty)
    if on_finish:  # its output may have the address of a pull request
        lines += cause_lines(f"on_finish {on_finish.ending}.\n{on_finish.output}")
    lines += [_asked(question.id, question.text) for question in result.questions]
    failed = (item for item in result.tasks.items() if item[1].status == TaskStatus.FAILED)
    lines += [f"Failed {name}: {' '.join(cause(task))}" for name, task in failed]
    title, body = f"Run {result.run_id}: {result.status}", "\n".join(lines)
    if result.status == RunStatus.STOPPED or (on_finish and not on_finish.passed):
        return Notice(title, body, "failure")
    is_good = result.status == RunStatus.DONE and not empty
    return Notice(title, body, "success" if is_good else "warning")
