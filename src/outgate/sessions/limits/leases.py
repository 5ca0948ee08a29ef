"""Meters that share a limit between processes, by spending only what they have leased from the ledger.

A lease is a few percent of its limit and is renewed early, so traffic seldom waits for the store. A killed
process loses its leases, and so never gains by them.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable

from outgate.policy.decision import refusal
from outgate.policy.limits import Limit, Measure
from outgate.policy.model import Reason
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.limits.ledger import RATES, SHARE_SECONDS, Draw, Key, Lease, Ledger
from outgate.sessions.limits.meters import Meter, OverLimit, Wait, Warn

log = logging.getLogger(__name__)

NO_LEASE = refusal(Reason.STORE_UNAVAILABLE, "The gateway cannot reach the store that holds the budgets.")
_BATCHES = 50  # the batches in one limit; a process holds up to two
_MAX_BATCH = 32 * 1024 * 1024
_IDLE_SECONDS = 1
# How long a refusal stands before the ledger is asked again. It may have been reset, or got a lease back.
_MIN_BACKOFF, _MAX_BACKOFF = 0.01, 0.5
_NEVER = float("inf")

_KEEPS_ONE_FROM = 10  # a smaller limit has no slot to spare
_BACKOFF_SECONDS = 0.05


class Leased(Meter):
    """A meter that spends from a lease. `held` is the part of the lease that is left."""

    __slots__ = (
        "_backoff_until",
        "_ends",
        "_epoch",
        "_failed",
        "_fetcher",
        "_known",
        "_needed",
        "_new_names",
        "_refills",
        "_unused",
        "active",
        "batch",
        "drained",
        "held",
        "warn",
    )

    def __init__(self, key: Key, limit: Limit, fetcher: "LeaseFetcher", warn: Warn) -> None:
        super().__init__(key, limit)
        self.warn = warn
        self.active = False
        self.batch = min(limit.amount // _BATCHES, _MAX_BATCH)
        self._fetcher = fetcher
        self._needed = 0
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.held = 0  # below zero it is a debt
        self.drained = False  # the ledger's last answer was short
        self._unused = self._known = 0
        self._new_names: list[bytes] = []
        self._epoch = -1
        self._ends = _NEVER
        self._backoff_until = -_NEVER
        self._refills: float | None = None
        self._failed = False

    def available(self, now: float) -> int:
        if now >= self._ends:  # a lease is good only in its own period
            self.reset()
        return self.held

    def take(self, amount: int) -> None:
        self.held -= amount
        self.active = True
        self._fetcher.open.add(self)
        if self.held < self.batch and self._fetcher.ticks() >= self._backoff_until:
            self._fetcher.ask(self)

    def take_name(self, name: bytes) -> None:
        self._new_names.append(name)
        super().take_name(name)

    def over_limit(self, now: float) -> OverLimit | None:
        if now >= self._backoff_until:
            return None
        if self._failed:
            return OverLimit(NO_LEASE)
        return self.over(None if self._refills is None else self._refills - now)

    def fetch(self, amount: int) -> Wait:
        self._needed += amount
        self.active = True
        return self._fetcher.ask(self)

    def set_limit(self, limit: Limit, now: float) -> None:
        self.limit, self.batch = limit, min(limit.amount // _BATCHES, _MAX_BATCH)
        self._ends = _NEVER
        self.drained = False
        self.release()

    def release(self) -> None:
        """Stop spending the lease. The rest is returned with the next draw."""
        if self.held > 0:
            self._unused, self.held, self.drained = self._unused + self.held, 0, False
        self._backoff_until = -_NEVER

    def is_due(self, now: float) -> bool:
        """Return whether to settle with the ledger, though no traffic asks for it."""
        return not self.active

    def draw(self) -> Draw:
        holding, owed = max(self.held, 0), max(-self.held, 0)
        wanted = self._needed + 2 * self.batch if self.active or self._needed else 0
        want = max(wanted - holding, 0)
        names = tuple(self._new_names)
        draw = Draw(self.key, self.limit, want, self._epoch, self._unused, holding, owed, names, self._known)
        self.held, self._needed, self._unused, self._new_names = holding, 0, 0, []
        return draw

    def receive(self, draw: Draw, lease: Lease, now: float) -> None:
        if lease.epoch != self._epoch:
            debt = min(self.held, 0)
            self.reset()
            self.held, self._epoch = debt, lease.epoch
        self.held += lease.amount
        if self.names is not None:
            self.names.update(lease.names)
            self._known += len(lease.names)
        if draw.limit != self.limit:  # it was leased under the policy before
            self.release()
            return
        short = lease.amount < draw.want
        self._failed, self.drained = False, short if draw.want else self.drained
        self._refills = None if lease.wait is None else now + lease.wait
        if self._refills is not None and self.key.measure not in RATES:
            self._ends = self._refills
        backoff = _MAX_BACKOFF if lease.wait is None else min(max(lease.wait, _MIN_BACKOFF), _MAX_BACKOFF)
        self._backoff_until = now + backoff if short else -_NEVER

    def fail(self, draw: Draw, now: float) -> None:
        """Handle a failed draw.

        The amount that it was returning is forfeited, as the store may have taken it.
        """
        self.held -= draw.owed
        self._failed, self._backoff_until = True, now + _MAX_BACKOFF

    def fail_in_grace(self, draw: Draw, now: float) -> None:
        """Handle a failed draw in a grace period.

        Rates and connections fall back to this process's own count. A budget has no such count, so it stops
        when its lease is spent.
        """
        if self.key.measure in RATES or self.key.measure is Measure.CONNECTIONS:
            self.receive(draw, Lease(draw.want, -1, None), now)  # of no epoch, so none of it goes back
        else:
            self.fail(draw, now)


class LeaseFetcher:
    """Draws leases from the ledger. Everything that meters ask for meanwhile goes in one round trip."""

    def __init__(self, ledger: Ledger, clock: Callable[[], float], ticks: Callable[[], float]) -> None:
        self.open: set[Leased] = set()  # those with something to settle
        self.name = secrets.token_hex(8)
        self.store_is_away: Callable[[], bool] | None = None  # set if there is a grace period
        self.ticks = ticks
        self.lock = asyncio.Lock()  # held for each round trip to the ledger
        self._ledger = ledger
        self._clock = clock
        self._closed = False
        self._asking: set[Leased] = set()
        self._answered = asyncio.Event()
        self._trips: set[asyncio.Task[None]] = set()

    def ask(self, meter: Leased) -> Wait:
        if not (self._asking or self._closed):
            trip = asyncio.create_task(self._trip())
            self._trips.add(trip)
            trip.add_done_callback(self._trips.discard)
        self._asking.add(meter)
        self.open.add(meter)
        return self._answered.wait

    async def run(self) -> None:
        """Return idle leases to the ledger, so that other processes can use them. It runs until cancelled."""
        while True:
            await asyncio.sleep(_IDLE_SECONDS)
            now = self.ticks()
            idle = [meter for meter in self.open if meter.is_due(now) and meter not in self._asking]
            for meter in self.open - self._asking:
                meter.active = False
            await self.settle(idle)

    async def settle(self, meters: list[Leased]) -> None:
        """Return these meters' leases, and wait for the ledger's answer."""
        waits = set()
        for meter in meters:
            meter.active = False
            meter.release()
            waits.add(self.ask(meter))
        for wait in waits:
            await wait()

    async def close(self) -> None:
        if self._closed:
            return
        await asyncio.gather(*self._trips)
        await self.settle(list(self.open))
        self._closed = True  # the journal's last summaries are charged after the store has closed

    async def _trip(self) -> None:
        async with self.lock:
            meters, self._asking = list(self._asking), set()
            answered, self._answered = self._answered, asyncio.Event()
            draws = [meter.draw() for meter in meters]
            try:
                if self.store_is_away and self.store_is_away():
                    raise StoreUnavailable  # at once, and not after a deadline for each lease
                leases = await self._ledger.draw(draws, self._clock())
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    log.exception("The ledger failed, so what needs a lease is refused.")
                for meter, draw in zip(meters, draws, strict=True):
                    (meter.fail_in_grace if self.store_is_away else meter.fail)(draw, self.ticks())
            else:
                for meter, draw, lease in zip(meters, draws, leases, strict=True):
                    meter.receive(draw, lease, self.ticks())
                    if not (meter.active or meter.held or meter.spent or draw.want):
                        self.open.discard(meter)
                    if lease.warning is not None:
                        meter.warn(meter, lease.warning)
            finally:
                answered.set()


class LeasedConnections(Leased):
    """This process's share of a `connections` limit. `spent` counts open connections, and `held` spare slots.

    A few freed slots are kept for the next connections, and the rest are returned at once. The ledger drops a
    share that is not renewed, so a killed process blocks its slots only for a while.
    """

    __slots__ = ("_renewal",)

    def __init__(self, key: Key, limit: Limit, fetcher: LeaseFetcher, warn: Warn) -> None:
        super().__init__(key, limit, fetcher, warn)
        super().reset()
        self._renewal = 0.0

    def reset(self) -> None:
        """Report the open connections to the ledger again, since a reset closes none."""
        self._renewal = 0

    def take(self, amount: int) -> None:
        self.spent += amount
        super().take(amount)
        if self.held > self._most_spare():
            self._backoff_until = 0
            self._fetcher.ask(self)

    def over_limit(self, now: float) -> OverLimit | None:
        self._refills = now + 1
        return super().over_limit(now)

    def is_due(self, now: float) -> bool:
        return now >= self._renewal or not (self.active or (self.spent and not self.held))

    def draw(self) -> Draw:
        self.held = max(min(self.held, self._most_spare()), 0)
        wanted = self._needed + 2 * self.batch if self.active or self._needed else 0
        self._needed = self._unused = 0
        want, holding = max(wanted - self.held, 0), int(self.spent) + self.held
        return Draw(self.key, self.limit, want, holding=holding, holder=self._fetcher.name)

    def receive(self, draw: Draw, lease: Lease, now: float) -> None:
        self.held += lease.amount
        self._failed, self._renewal = False, now + SHARE_SECONDS / 3
        self._backoff_until = now + _BACKOFF_SECONDS if lease.amount < draw.want else 0
        if draw.limit != self.limit:
            self.release()

    def _most_spare(self) -> int:
        return max(3 * self.batch, int(self.limit.amount >= _KEEPS_ONE_FROM))
