"""Budgets for tests of other parts. With no ledger, any trip to the store is a fault."""

from outgate.base.capacity import Caps
from outgate.sessions.limits.limiter import Limiter


def default_budgets():
    return Limiter(None, lambda *_: None, Caps())
