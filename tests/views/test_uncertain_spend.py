"""What was only reserved when a process died is never shown as if it were known to be spent."""

import pytest

from handrail import Limits, Workflow
from handrail.address import address_of
from handrail.models import Usage
from handrail.models.graphs import GRAPH
from handrail.store import Payer, StoreRef
from handrail.testing import ScriptedModel
from tests.kit import goal, team
from tests.workflow.kit import chain

LOST = "9,990 tokens, $0.00"


@pytest.mark.parametrize("is_workflow", [False, True])
def test_the_stop_and_the_views_say_how_much_is_uncertain(is_workflow, cli):
    def work(_):
        ScriptedModel(["Hi"]).invoke("Hello")

    runner = (
        Workflow(chain(a=work), Limits(max_tokens=1)) if is_workflow else team(work, max_tokens=1)
    )
    runner.run({} if is_workflow else goal(), "runs.db", "r")
    with StoreRef(address_of("runs.db")).open() as store:  # as a killed driver leaves it
        payer = Payer("dead", GRAPH, GRAPH) if is_workflow else Payer("dead", "t", "worker")
        store.journal("r").reserve(payer, Usage(tokens=9_990))
    result = runner.resume("r", "runs.db", Limits(max_tokens=10_000))
    assert result.reason == "max_tokens"
    assert f"Of the spend, {LOST} is uncertain" in result.ledger[-1].reason
    assert f"({LOST} of it uncertain)" in str(result.spend)
    assert f"\nOf the spend, {LOST} is uncertain" in cli("status", "r", "--db", "runs.db").stdout
    if not is_workflow:
        assert f"({LOST} of it uncertain)" in cli("show", "r", "t", "--db", "runs.db").stdout
