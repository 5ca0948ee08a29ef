"""Rate limits and budgets: which apply to a request, and how they are counted."""
