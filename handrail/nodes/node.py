"""What a node factory returns."""

from typing import Protocol

from handrail.state import TeamState, Update


class Node(Protocol):
    def __call__(self, state: TeamState) -> Update: ...
