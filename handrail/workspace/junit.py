"""Judge the guard by its JUnit report, so that tests which failed before the run do not count."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from handrail.errors import first_few
from handrail.models import CheckRun
from handrail.secrets import Secrets
from handrail.workspace.shell import Shell

Outcomes = dict[str, Literal["passed", "failed", "skipped"]]
"""By the name of each test."""

_NTH_FAILURE = " subtests fail]"


class BadReport(Exception):
    """The guard's run says nothing about its tests."""


@dataclass(frozen=True)
class ReportingGuard:
    """A guard that writes a report."""

    command: str
    report: str
    """The report's path, or a glob for several, from the top of the clone."""
    at_start: Outcomes = field(default_factory=dict, compare=False)

    on_report: Callable[[Outcomes], None] = field(default=lambda outcomes: None, compare=False)

    def run(self, shell: Shell, folder: Path) -> CheckRun:
        """Run the guard. It passes unless a test has begun to fail, or has stopped running."""
        for stale in self._files(folder):
            stale.unlink()
        ran = shell.run(self.command, folder)
        try:
            self.on_report(outcomes := self._outcomes(ran, folder))
        except BadReport as error:
            return _failed(ran, [str(error)], [])
        broken, gone = self._broken(outcomes), self._gone(outcomes)
        lists = (("fail, and did not before the run", broken), ("no longer run", gone))
        faults = [f"these tests {what}: {first_few(names)}" for what, names in lists if names]
        return _failed(ran, faults, broken) if faults else ran.model_copy(update={"exit_code": 0})

    def _outcomes(self, ran: CheckRun, folder: Path) -> Outcomes:
        """Read the report of a run. Raise `BadReport` unless it accounts for the exit code."""
        if ran.exit_code is None or not (files := self._files(folder)):
            raise BadReport(f"it did not finish, or wrote no report at {self.report}")
        outcomes: Outcomes = {}
        has_run_a_test = False
        for file in files:
            try:
                cases = list(ElementTree.parse(file).iter("testcase"))
            except ElementTree.ParseError as error:
                raise BadReport(f"its report {file.name} is not XML: {error}") from None
            for case in cases:
                name = ".".join(filter(None, map(case.get, ("classname", "name"))))
                marks = {child.tag for child in case}
                has_run_a_test |= marks.isdisjoint({"error", "skipped"})
                if marks & {"failure", "error"}:
                    outcomes[name] = "failed"
                    # Each subtest that fails adds a mark, so one that is red exempts no other.
                    more = range(2, len(case.findall("failure")) + 1)
                    outcomes |= {f"{name}[{number}{_NTH_FAILURE}": "failed" for number in more}
                else:
                    outcomes.setdefault(name, "skipped" if "skipped" in marks else "passed")
        if not (ran.passed or "failed" in outcomes.values()):
            raise BadReport("it failed, though no test in its report did")
        # Exempting such an error would let every later run pass with no test at all.
        if "failed" in outcomes.values() and not has_run_a_test:
            raise BadReport(
                f"no test ran, after an error in {first_few(failed_in(outcomes))}. A clone has "
                "no ignored files, so a generated one needs the workspace's `setup` or `copy`. To "
                "run the other tests, pytest needs --continue-on-collection-errors"
            )
        hidden: Outcomes = Secrets().redact(outcomes)  # a test's parameters are part of its name
        return hidden

    def _broken(self, now: Outcomes) -> list[str]:
        before = self.at_start
        more_failures = _count(now, "failed") - _count(before, "failed")
        return [
            name
            for name in now
            if now[name] == "failed" != before.get(name)
            and (name in before or _test_of(name) in more_failures)
        ]

    def _gone(self, now: Outcomes) -> list[str]:
        before, now = _without_nth_failures(self.at_start), _without_nth_failures(now)
        fewer = _count(before) - _count(now)
        fewer_passes = _count(before, "passed") - _count(now, "passed")
        more_skips = _count(now, "skipped") - _count(before, "skipped")
        return [*(fewer | (fewer_passes & more_skips))]

    def _files(self, folder: Path) -> list[Path]:
        found = (each for each in folder.glob(self.report) if each.is_file())
        return sorted(each for each in found if each.resolve().is_relative_to(folder.resolve()))


def failed_in(outcomes: Outcomes) -> list[str]:
    return [name for name, outcome in outcomes.items() if outcome == "failed"]


def best_of(reports: list[Outcomes]) -> Outcomes:
    """Combine runs on the same files. A test counts as failed only if it never did better."""
    better = {name: to for each in reports for name, to in each.items() if to != "failed"}
    return {name: better.get(name, "failed") for name in max(reports, key=len)}


def _failed(ran: CheckRun, faults: list[str], tests: list[str]) -> CheckRun:
    # They come last, since a short view of a failure shows its last line.
    output = "\n".join([ran.output.rstrip("\n"), *(f"[{fault}]" for fault in faults)]).lstrip("\n")
    exit_code = 1 if ran.passed else ran.exit_code
    return ran.model_copy(update={"exit_code": exit_code, "output": output, "failed_tests": tests})


def _without_nth_failures(outcomes: Outcomes) -> Outcomes:
    return {name: each for name, each in outcomes.items() if not name.endswith(_NTH_FAILURE)}


def _test_of(case: str) -> str:
    """Drop the parameters from a name. They are often numbered, so a new case renames others."""
    return re.sub(r"\[.*\]\Z", "", case, flags=re.DOTALL)


def _count(outcomes: Outcomes, *only: str) -> Counter[str]:
    """Count the cases of each test, or only those with these outcomes."""
    return Counter(_test_of(name) for name in outcomes if not only or outcomes[name] in only)
