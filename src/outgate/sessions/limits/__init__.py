"""Enforces rate limits and budgets.

`limiter` is the entry point. `selection` finds the `meters` that apply to some traffic, `permit` and
`throttle` hold them while it lasts, and `leases` shares them between processes through the `ledger`.
"""
