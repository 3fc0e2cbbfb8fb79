"""A program that is written against a release works with every later one."""

import handrail
from tests.surface.facts import RECORD, facts


def test_nothing_public_goes_or_changes_and_all_that_is_public_is_on_record():
    recorded, found = {*RECORD.read_text().splitlines()}, facts()
    assert sorted(recorded - found) == [], "programs lean on these; see docs/contributing.md"
    assert sorted(found - recorded) == [], "if these are for good: python -m tests.surface"


def test_the_root_stays_small():
    assert len(handrail.__all__) <= 32
