"""One budget for all lanes: tokens and dollars are reserved before they are spent."""

from handrail.budget.account import Account, OutOfBudget
from handrail.budget.reservation import Reservation, is_reserved
from handrail.budget.totals import Budget, Want

__all__ = ["Account", "Budget", "OutOfBudget", "Reservation", "Want", "is_reserved"]
