"""A turn and its handoff in a trace, by OpenTelemetry's GenAI conventions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail import tracing
from handrail.agents import Turn
from handrail.state import Failed, Return


@contextmanager
def turn_span(turn: Turn, context: object) -> Iterator[Callable[[Return], None]]:
    if context is None:
        yield lambda returned: None
        return
    tracing.carry_on(context)
    role, handoff = turn.role, turn.handoff
    where: tracing.Attributes = {
        "gen_ai.conversation.id": turn.run_id,
        "handrail.turn.id": turn.id,
        "handrail.task.id": handoff.task_id,
        "handrail.task.attempt": handoff.attempt,
    }
    ends = {"handrail.handoff.sender": handoff.sender, "handrail.handoff.receiver": role.id}
    with tracing.span(f"handoff {role.id}", where | ends):
        pass
    who: tracing.Attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": role.id,
        "gen_ai.agent.version": role.version,
        "gen_ai.request.model": role.signature().model,
        "handrail.lane": role.lane,
    }
    with tracing.span(f"invoke_agent {role.id}", where | who) as note:
        try:
            yield lambda returned: note(
                {
                    "handrail.return": returned.kind,
                    "error.type": "failed" if isinstance(returned, Failed) else None,
                }
            )
        finally:
            spent = turn.account.spent
            note({"handrail.spend.tokens": spent.tokens, "handrail.spend.usd": spent.usd})
