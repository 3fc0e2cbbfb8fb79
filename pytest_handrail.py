"""The `recorded` fixture.

Every pytest run imports this module, so it is outside the package. Importing that would let a tool
that walks all loaded modules, such as freezegun, load LangGraph in a test that never uses handrail.
"""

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
        help="call the real agents of the selected tests, and write new recordings",
    )


@pytest.fixture
def recorded(request: pytest.FixtureRequest) -> "Recorded":
    """Return a `Recorded` for `recordings/<module>/<test>.jsonl`, beside the test's file."""
    from handrail.testing import Recorded

    should_record = request.config.getoption(_RECORD)
    if should_record and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{_RECORD} would call real agents, and CI is set", pytrace=False)
    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    if not re.fullmatch(r"[\w.]{1,100}", name):  # a hash keeps cleaned names distinct
        digest = blake2b(name.encode(), digest_size=3).hexdigest()
        name = re.sub(r"[^\w.]+", "-", name)[:100].rstrip("-") + f"-{digest}"
    folder = request.path.parent / "recordings" / request.path.stem
    return Recorded(folder / f"{name}.jsonl", record=should_record)
