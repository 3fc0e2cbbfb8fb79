"""Messages between roles. They stay with their task, so an answer finds the work that asked."""

from handrail.state import GOAL, Failed, Kind, Lease, Reason, Receipt, Starved
from handrail.state.draft import Draft
from handrail.state.messages import Posted


def inbox_for(draft: Draft, task_id: str, role: str) -> list[Posted]:
    """What the coordinator wrote belongs to no one task, so the role's next turn takes it too."""
    waiting = {*draft.mail(GOAL), *draft.mail(task_id)}
    return sorted(posted for posted in waiting if posted.to == role)


def take(draft: Draft, lease: Lease) -> None:
    for task_id in (GOAL, lease.task_id) if lease.inbox else ():
        draft.set_mail(task_id, [each for each in draft.mail(task_id) if each not in lease.inbox])


def post(draft: Draft, receipt: Receipt) -> None:
    """Deliver what the turn sent. A turn that will run again sends nothing, and reads again."""
    task_id, returned = receipt.task_id, receipt.returned
    if isinstance(returned, Starved) or (isinstance(returned, Failed) and returned.retry):
        draft.set_mail(task_id, [*draft.leases[receipt.lease_id].inbox, *draft.mail(task_id)])
        return
    sent = [Posted(draft.now, place, message.to) for place, message in enumerate(receipt.messages)]
    draft.set_mail(task_id, [*draft.mail(task_id), *sent])
    for posted in sent:
        draft.log(
            Kind.SENT, Reason("message", f"to {posted.to}", to=posted.to), task_id, receipt.role
        )
