"""One budget for all the turns of a run: tokens and dollars are reserved before they are spent."""

from handrail.budget.budget import Account, Budget, OutOfBudget, Want
from handrail.budget.reservation import Reservation, enclosing_reservations, is_reserved

__all__ = [
    "Account",
    "Budget",
    "OutOfBudget",
    "Reservation",
    "Want",
    "enclosing_reservations",
    "is_reserved",
]
