"""Messages between roles. They wait in the state until the recipient's next turn takes them."""

from handrail.nodes.draft import Draft
from handrail.state import Kind, Receipt, Starved
from handrail.state.messages import INBOX_SIZE, Posted


def post(draft: Draft, receipt: Receipt) -> None:
    """Deliver what the turn sent. A turn that must run again sends nothing, and reads again."""
    lease = draft.leases[receipt.lease_id]
    if isinstance(receipt.returned, Starved):
        if lease.inbox:
            draft.set_inbox(lease.role, [*lease.inbox, *draft.inbox(lease.role)])
        return
    for place, message in enumerate(receipt.messages):
        waiting = draft.inbox(message.to)
        if len(waiting) >= INBOX_SIZE:
            reason = f"a message to {message.to}, whose inbox is full"
            draft.log(Kind.REFUSED, reason, receipt.task_id, receipt.role)
        else:
            draft.set_inbox(message.to, [*waiting, Posted(draft.now, place, receipt.task_id)])
            draft.log(Kind.SENT, f"to {message.to}", receipt.task_id, receipt.role)
