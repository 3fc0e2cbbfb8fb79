"""Tokens and dollars."""

from typing import Literal

from pydantic import Field

from handrail.errors import plural
from handrail.models.base import Record

BudgetCap = Literal["max_tokens", "max_usd", "max_task_usd", "max_role_usd"]
CHECKS = "(checks)"
"""In `spend.by_role`, the name for what guards and the checks of landings spent."""


def dollars(amount: float) -> float:
    """Round away float noise, so that three charges of $0.10 fit a cap of $0.30."""
    return round(amount, 12)


class Usage(Record):
    """An amount of tokens and dollars."""

    tokens: int = Field(default=0, ge=0)
    usd: float = Field(default=0.0, ge=0)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(tokens=self.tokens + other.tokens, usd=dollars(self.usd + other.usd))

    def beyond(self, other: "Usage") -> "Usage":
        """Give how much more this is than `other`, and zero where it is less."""
        tokens, usd = self.tokens - other.tokens, dollars(self.usd - other.usd)
        return Usage(tokens=max(tokens, 0), usd=max(usd, 0))

    def __str__(self) -> str:
        cost = f"{self.usd:.6f}".rstrip("0")
        return f"{self.tokens:,} tokens, ${cost.ljust(cost.index('.') + 3, '0')}"


NO_USAGE = Usage()


def uncertain_note(uncertain: Usage) -> str:
    """Return a sentence for a spend with this uncertain part. It is empty if there is none."""
    why = "it was only reserved when a process died, so the provider's bill may be lower"
    return f"Of the spend, {uncertain} is uncertain: {why}." if uncertain != NO_USAGE else ""


def uncertain_mark(uncertain: Usage) -> str:
    """Return the same in a few words, to follow an amount."""
    return f" ({uncertain} of it uncertain)" if uncertain != NO_USAGE else ""


class Spend(Usage):
    """All that a run has used."""

    steps: int = 0
    """Turns started, or the finished steps of a workflow."""
    seconds: float = 0.0
    """Time during which the run was being driven."""
    uncertain: Usage = NO_USAGE
    """In a result, the part of the total that was only reserved when a driver or a worker died."""
    by_role: dict[str, Usage] = Field(default_factory=dict)
    """In a result, what each role spent, including teams that ran inside its turns."""
    by_model: dict[str, Usage] = Field(default_factory=dict)
    """In a result, what the metered calls of each model cost."""
    unmeasured: list[str] = Field(default_factory=list)
    """In a result, the roles that may have spent more than is counted. The ledger says why."""

    def __str__(self) -> str:
        more = f" and unmeasured calls of {', '.join(self.unmeasured)}" if self.unmeasured else ""
        return self._described("turn", more)

    def _described(self, step: str, more: str) -> str:
        amount = Usage.__str__(self) + uncertain_mark(self.uncertain)
        return f"{plural(self.steps, step)}, {amount}{more}, {self.seconds:.1f} s"


class GraphSpend(Spend):
    """All that a run of a workflow has used. It differs only in its words."""

    def __str__(self) -> str:
        return self._described("step", " and unmeasured calls" if self.unmeasured else "")


class RoleUsage(Record):
    """What one role has used of the run."""

    steps: int = 0
    spent: Usage = NO_USAGE
    collected: int = 0
    """Its turns that have finished. It is counted only while the role has `max_steps`."""
    charges: int = 0
    starved: int = 0
    """How many turns have found the role's share of the dollars too small."""
    needs: float = 0.0
    """The fewest dollars that any of those turns needed."""

    @property
    def mean_charge(self) -> Usage:
        charges = self.charges or 1
        return Usage(tokens=self.spent.tokens // charges, usd=dollars(self.spent.usd / charges))


class Charge(Record):
    """One line of the bill."""

    number: int
    """Its number in the journal."""
    task_id: str
    role: str
    usage: Usage
    basis: Literal["settled", "estimated", "uncertain", "unmeasured"] = "settled"
    """`estimated` was never settled, and `uncertain` was open when its driver or worker died.
    `unmeasured` stands for calls whose cost handrail could not see."""
    model: str = ""
    note: str = ""
    """What went wrong with the call, if anything did."""
