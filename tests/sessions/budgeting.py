"""Budgets for tests of other parts. With no ledger, any trip to the store is a fault."""

from outgate.base.capacity import Caps
from outgate.sessions.limits.limiter import Budgets


def default_budgets():
    return Budgets(None, lambda *_: None, Caps())
