"""One budget for all lanes: tokens and dollars are reserved before they are spent."""

from handrail.budget.account import Account, Budget, OutOfBudget, Want
from handrail.budget.reservation import Reservation

__all__ = ["Account", "Budget", "OutOfBudget", "Reservation", "Want"]
