import json
from typing import Annotated, Any
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    SecretStr,
    computed_field,
)
from typing_extensions import TypedDict

from handrail import Done, Role, Task, Team, Transfer
from handrail.reducers import append, merge_by_key, write_once
from handrail.testing import ScriptedModel, tool_call
from tests.kit import goal


class Renamed(BaseModel):
    count: int = Field(0, serialization_alias="N")


class ReadAs(BaseModel):
    count: int = Field(validation_alias="N")


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: 100 * dollars)]


class Tags(BaseModel):
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(","))]


class Doubled(BaseModel, extra="forbid"):
    count: int

    @computed_field
    def double(self) -> int:
        return 2 * self.count


class Packed(BaseModel):
    inner: Json


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    anything: Any = None


GIVEN = [
    (Renamed, Renamed(count=5), {"count": 5}),
    (ReadAs, ReadAs(N=5), {"count": 5}),
    (ReadAs, {"N": 5}, {"count": 5}),
    (Price, {"cents": 1}, {"cents": 100}),
    (Tags, {"tags": "a,b"}, {"tags": ["a", "b"]}),
    (Doubled, Doubled(count=2), {"count": 2}),
    (Packed, Packed(inner="[1]"), {"inner": [1]}),
]


def rows(hint):
    return TypedDict("Keys", {"rows": hint})


def run(agent, *, shared=None, **role):
    crew = Team([Role(id="worker", agent=agent, **role)], shared=shared)
    result = crew.run(goal())
    assert crew.replay(result.run_id) == result
    return result


@pytest.mark.parametrize(("model", "given", "fields"), GIVEN)
def test_an_output_is_validated_once_and_keeps_its_values(model, given, fields):
    output = run(lambda turn: given, output=model).tasks["t"].output
    assert (type(output), dict(output)) == (model, fields)


@pytest.mark.parametrize(("model", "given", "fields"), GIVEN)
def test_so_is_a_shared_value(model, given, fields):
    keys = rows(Annotated[list[model], append])
    [row] = run(lambda turn: Done("work", shared={"rows": [given]}), shared=keys).shared["rows"]
    assert (type(row), dict(row)) == (model, fields)


def test_so_are_a_models_reply_and_its_update():
    price = {"cents": 1}
    model = ScriptedModel([tool_call("update_shared", key="price", value=price), json.dumps(price)])
    result = run(model, output=Price, shared=TypedDict("Keys", {"price": Price}))
    assert result.tasks["t"].output.cents == result.shared["price"].cents == 100


def test_so_is_work_that_is_passed_on():
    passing = Transfer("second", output=Renamed(count=5))
    first = Role(id="first", agent=lambda turn: passing, output=Renamed, transfers_to="second")
    second = Role(id="second", agent=lambda turn: turn.handoff.output.count)
    assert Team([first, second]).run(goal()).tasks["t"].output == 5


def test_a_default_is_settled_when_the_value_is_stored():
    given, keys = {"anything": (1, 2)}, TypedDict("Keys", {"row": Stamped})
    result = run(lambda turn: Done(given, shared={"row": given}), output=Stamped, shared=keys)
    assert result.tasks["t"].output.anything == result.shared["row"].anything == [1, 2]


@pytest.mark.parametrize("reducer", [merge_by_key, write_once])
def test_a_models_update_may_leave_a_new_id_to_its_default(reducer):
    update = tool_call("update_shared", key="rows", value={"a": {"anything": 1}})
    keys = rows(Annotated[dict[str, Stamped], reducer])
    assert run(ScriptedModel([update, "work"]), shared=keys).shared["rows"]["a"].anything == 1


def test_a_model_is_told_of_an_update_that_would_not_read_back():
    marked = Annotated[str, AfterValidator(lambda mark: f"{mark} {uuid4()}")]
    model = ScriptedModel([tool_call("update_shared", key="rows", value=["a"]), "work"])
    result = run(model, shared=rows(Annotated[list[marked], append]))
    assert "would not read back" in model.calls[1].messages[-1].text
    assert (result.status, result.shared) == ("done", {"rows": []})


def test_a_check_reads_the_models_dump_and_not_the_reply(tmp_path):
    class Scored(BaseModel):
        score: int
        tags: list[str] = []
        why: str = Field("", exclude=True)

    model = ScriptedModel(['{"score": "1", "why": "private", "junk": 5}'])
    crew = Team([Role(id="worker", agent=model, output=Scored)])
    crew.run(goal(Task(id="t", check=f"cat > {tmp_path}/read")))
    assert json.loads((tmp_path / "read").read_text()) == {"score": 1, "tags": []}


def test_a_validator_that_gives_a_new_value_each_time_is_refused():
    class Marked(BaseModel):
        mark: Annotated[str, AfterValidator(lambda mark: f"{mark} {uuid4()}")]

    task = run(lambda turn: {"mark": "a"}, output=Marked).tasks["t"]
    assert task.status == "failed" and "Marked would not read back" in task.feedback[0]


def test_an_instance_that_would_read_back_as_another_is_refused():
    task = run(lambda turn: Price(cents=1), output=Price).tasks["t"]
    assert task.status == "failed" and "Price would not read back" in task.feedback[0]


class Login(BaseModel):
    token: SecretStr


@pytest.mark.parametrize("given", [Login(token="hunter2"), {"token": "hunter2"}])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_value_that_would_come_back_masked_is_refused_and_not_shown(given, is_shared):
    if is_shared:
        result = run(lambda turn: Done("work", shared={"rows": given}), shared=rows(Login))
    else:
        result = run(lambda turn: given, output=Login)
    assert "SecretStr would be stored as ***" in result.tasks["t"].feedback[0]
    assert result.tasks["t"].status == "failed" and "hunter2" not in repr(result.ledger)


def test_a_removal_outlasts_a_second_update_in_the_turn():
    keys = rows(Annotated[dict[str, int | None], merge_by_key])
    one, two, three = (
        tool_call("update_shared", key="rows", value=value)
        for value in ({"a": 1}, {"a": None}, {"b": 2})
    )
    model = ScriptedModel([one, "work", two, three, "more work"])
    result = Team([Role(id="worker", agent=model)], shared=keys).run(goal("first", "second"))
    assert result.shared == {"rows": {"b": 2}}
