"""What belongs to one turn of a chat model. Its graph is compiled once, and serves all turns."""

import threading
from typing import cast

from langgraph.config import get_config

from handrail.agents import prompts
from handrail.agents.team_tools import TeamTools
from handrail.agents.turn import Turn
from handrail.state import Ask, Split, Transfer

SITTING = "handrail_sitting"
"""Its key in the config. LangGraph's `context` would pass to graphs that the user's tools call."""


class Sitting:
    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.system_prompt = prompts.system_prompt(turn)
        self.team_tools = TeamTools(turn)
        self.ending: Transfer | Split | Ask | None = None
        self.bad_replies = 0
        self.files_lock = threading.Lock()


def current_sitting() -> Sitting:
    return cast(Sitting, get_config()["configurable"][SITTING])
