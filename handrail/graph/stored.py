"""A stored run, for those who have no team: reading it runs none of the user's code."""

from collections.abc import Mapping
from typing import Any

from handrail.graph.checkpoints import config_for, load
from handrail.graph.resuming import answers_to
from handrail.graph.wiring import wire
from handrail.runtime import LocalExecutor
from handrail.state import Question, Role, Roster, StateView
from handrail.store import Store


def saved_state(store: Store, run_id: str) -> StateView:
    """As of its last checkpoint, even while it is being driven."""
    store.require_run(run_id)
    nobody = Roster([Role(id="nobody", agent=...)])
    graph = wire(nobody, LocalExecutor(nobody)).compile(store.saver)
    return StateView({"questions": {}, **load(graph, config_for(run_id)).values})


def unanswered(store: Store, run_id: str) -> list[Question]:
    view = saved_state(store, run_id)
    answered = store.journal(run_id).answers(view.state["questions"])
    return [question for question in view.questions() if question.id not in answered]


def give_answers(store: Store, run_id: str, answers: Mapping[str, Any]) -> list[Question]:
    """Store them for the run's driver, or its next one. Gives the questions that they answer."""
    view = saved_state(store, run_id)
    store.journal(run_id).answer(answers_to(view, answers))
    return [question for question in view.questions() if question.id in answers]
