"""A meter tracks how much of one limit a process may still spend. The meters here count in one process.

They use the monotonic clock. Checking and taking are separate steps, so that traffic takes from all of its
limits or from none.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from outgate.policy.decision import Decision, refusal
from outgate.policy.limits import Limit, Measure
from outgate.policy.model import Reason, Verdict
from outgate.sessions.limits.ledger import RATES, WARNING_SHARE, Key, refill_seconds

type Warn = Callable[[Meter, int], None]  # gets the amount used
type Wait = Callable[[], Awaitable[object]]


class OverLimit(Exception):
    """A limit refuses the traffic. `wait` is the seconds until a retry may succeed, or None for never."""

    def __init__(self, decision: Decision, wait: float | None = None) -> None:
        super().__init__(decision.detail)
        self.decision = decision
        self.wait = wait


class Meter:
    """Tracks one limit. Subclasses define how it refills."""

    __slots__ = ("key", "limit", "names", "spent")

    def __init__(self, key: Key, limit: Limit) -> None:
        self.key = key
        self.limit = limit
        self.spent: float = 0
        self.names: set[bytes] | None = set() if key.measure is Measure.NAMES else None  # already counted

    def available(self, now: float) -> int:
        return int(self.limit.amount - self.spent)

    def take(self, amount: int) -> None:
        """Spend the amount, even if that is more than is left. A negative amount is a refund."""
        self.spent += amount

    def take_name(self, name: bytes) -> None:
        assert self.names is not None
        self.names.add(name)
        self.take(1)

    def over_limit(self, now: float) -> OverLimit | None:
        """Return the refusal for an exhausted meter, or None if the ledger may still have more."""
        raise NotImplementedError

    def fetch(self, amount: int) -> Wait:
        """Ask the ledger for more, and return a function that waits for its answer."""
        raise NotImplementedError

    def set_limit(self, limit: Limit, now: float) -> None:
        self.limit = limit

    def reset(self) -> None:
        self.spent = 0
        if self.names:
            self.names.clear()

    def operator_reset(self) -> None:
        """Reset the meter at an operator's request."""
        self.reset()

    def over(self, wait: float | None) -> OverLimit:
        key = self.key
        holder = f"{'the ceiling of ' if key.ceiling else ''}the session {key.owner}"
        rule = key.rule
        if key.baseline:
            holder, rule = f"the {key.baseline} baseline for {holder}", rule.partition(": ")[2]
        limit = f"`{key.measure}: {self.limit}` of {f'the rule {rule} in ' if rule else ''}{holder}"
        if key.measure in RATES or key.measure is Measure.CONNECTIONS:
            reason, detail = Reason.RATE_LIMITED, f"The limit {limit} is reached; slow down."
        else:
            reason, detail = Reason.BUDGET_EXHAUSTED, f"The budget {limit} is used up."
        return OverLimit(Decision(Verdict.DENY, reason, rule or None, detail, baseline=key.baseline), wait)


class Charge(NamedTuple):
    """A meter that some traffic must pass, with the index of its layer and whether that is in dry-run."""

    meter: Meter
    dry_run: bool = False
    layer: int = 0


class Gauge(Meter):
    """Counts what is open at once."""

    __slots__ = ()

    def over_limit(self, now: float) -> OverLimit:
        return self.over(1)

    def reset(self) -> None:
        """Do nothing, since a reset closes no connection."""


class Cap(Gauge):
    """Caps what the gateway, or one of its sessions, may have open at once."""

    __slots__ = ("_detail",)

    def __init__(self, owner: str, amount: int, detail: str) -> None:
        super().__init__(Key(owner, False, "", Measure.CONNECTIONS), Limit(Measure.CONNECTIONS, amount, None))
        self._detail = detail

    def over_limit(self, now: float) -> OverLimit:
        return OverLimit(refusal(Reason.RATE_LIMITED, self._detail), 1)


class Bucket(Meter):
    """A token bucket for a rate. Its burst is one period's worth."""

    __slots__ = ("_at", "per_second")

    def __init__(self, key: Key, limit: Limit) -> None:
        super().__init__(key, limit)
        self._at = 0.0
        self.per_second = limit.amount / (limit.period or 1)

    def available(self, now: float) -> int:
        spent = self.spent - (now - self._at) * self.per_second
        self.spent, self._at = (spent if spent > 0 else 0), now
        return int(self.limit.amount - self.spent)

    def over_limit(self, now: float) -> OverLimit:
        return self.over(refill_seconds(self.limit, self.spent + 1))

    def set_limit(self, limit: Limit, now: float) -> None:
        self.available(now)
        self.limit, self.per_second = limit, limit.amount / (limit.period or 1)
        self.spent = min(self.spent, limit.amount)


class PeriodTotal(Meter):
    """Counts a budget, which is a total for each period."""

    __slots__ = ("ends", "warn", "warned")

    def __init__(self, key: Key, limit: Limit, warn: Warn) -> None:
        super().__init__(key, limit)
        self.ends = float("-inf")
        self.warned = False
        self.warn = warn

    def available(self, now: float) -> int:
        if now >= self.ends:
            self.reset()
            self.ends = now + (self.limit.period or float("inf"))
        return int(self.limit.amount - self.spent)

    def take(self, amount: int) -> None:
        self.spent += amount
        if not self.warned and self.spent >= WARNING_SHARE * self.limit.amount:
            self.warned = True  # first, since the warning is charged to the journal's total
            self.warn(self, int(self.spent))

    def over_limit(self, now: float) -> OverLimit:
        return self.over(self.ends - now)

    def reset(self) -> None:
        super().reset()
        self.warned = False
