"""Edits that did not land stay in the repository, each turn's as a commit under a ref."""

from collections.abc import Iterator

from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.repository import Repository
from handrail.runtime.repo.trees import Trees
from handrail.state import Done, Receipt, StateView
from handrail.state.frontier import PASSED

_UNSAVED = "Edits that turn {} left in its clone"
_UNLANDED = "Work of turn {} that did not land"


def keep_unsaved(clone: Clone, repository: Repository) -> None:
    """What is in the clone and in no receipt: its turn failed, strayed or was cut short."""
    if turn := clone.unsaved_turn():
        if tree := clone.snapshot():
            subject = _UNSAVED.format(turn.lease_id)
            commit = Trees(clone.gitdir).commit(tree, turn.base, subject, turn.role)
            repository.keep(clone.gitdir, commit, turn.lease_id, tree)
        clone.end_turn()


def keep_unlanded(view: StateView, trees: Trees, repository: Repository) -> None:
    """What is in a receipt. Only once the driving ends is it known what has not landed."""
    unlanded = {_UNLANDED.format(each.lease_id): each for each in _unlanded(view)}
    for subject in repository.kept().values() if unlanded else ():
        unlanded.pop(subject, None)
    for receipt in unlanded.values():
        keep_receipt(receipt, trees, repository)


def keep_receipt(receipt: Receipt, trees: Trees, repository: Repository) -> None:
    change = receipt.change
    if change and (tree := trees.tree(change.base, change)) and tree != change.base:
        commit = trees.commit(tree, change.base, _UNLANDED.format(receipt.lease_id), receipt.role)
        repository.keep(trees.gitdir, commit, receipt.lease_id, tree)


def _unlanded(view: StateView) -> Iterator[Receipt]:
    for index, stored in enumerate(view.state["arrivals"]):
        if not stored.get("change", {}).get("files"):
            continue
        receipt = view.receipt(index)
        progress = view.progress(receipt.task_id)
        if index == progress.edits:
            is_unlanded = progress.status not in PASSED
        else:  # the edits of any other return were carried on, unless they no longer applied
            latest = view.edits(receipt.task_id)
            is_carried = latest and {*stored["change"]["files"]} <= {*latest.files}
            is_unlanded = isinstance(receipt.returned, Done) or not is_carried
        if is_unlanded:
            yield receipt
