"""The `recorded` fixture. Every pytest run imports this, so it imports next to nothing."""

import os
import re
from hashlib import blake2b
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from handrail.testing import Recorded

_RECORD = "--handrail-record"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("handrail").addoption(
        _RECORD,
        action="store_true",
        help="call the real agents of the selected tests, and write their recordings afresh",
    )


@pytest.fixture
def recorded(request: pytest.FixtureRequest) -> "Recorded":
    """This test's run of a team, from `recordings/<module>/<test>.jsonl` beside its file."""
    from handrail.testing import Recorded

    is_asked = request.config.getoption(_RECORD)
    if is_asked and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{_RECORD} would call real agents, and CI is set", pytrace=False)
    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    if not re.fullmatch(r"[\w.]{1,100}", name):  # parameters can differ in what a file name lacks
        digest = blake2b(name.encode(), digest_size=3).hexdigest()
        name = re.sub(r"[^\w.]+", "-", name)[:100].rstrip("-") + f"-{digest}"
    folder = request.path.parent / "recordings" / request.path.stem
    return Recorded(folder / f"{name}.jsonl", record=is_asked)
