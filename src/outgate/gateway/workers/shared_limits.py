"""Counts limits and caps across workers.

The gateway's caps are counted in shared memory, where each worker writes only its own cell of a row. Limits
that one process would count in its own memory are replicated a moment after each charge, so that no request
waits for another process. What a policy states is also in the store's ledger, so it holds without that delay.
"""

import mmap
import time
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

from outgate.base.capacity import Caps
from outgate.policy.limits import Limit, Measure
from outgate.sessions.limits.ledger import Key
from outgate.sessions.limits.meters import Bucket, Cap, Gauge, Meter, OverLimit, PeriodTotal, Warn
from outgate.sessions.limits.selection import REQUEST_CAP_DETAIL

_CELL_BYTES = 8


class Row(IntEnum):
    CONNECTIONS = 0
    REQUESTS = 1
    BYTES = 2  # ever carried


class SharedCounters:
    def __init__(self, workers: int) -> None:
        """Create this before the fork, so that the workers share its memory."""
        cells = memoryview(mmap.mmap(-1, len(Row) * workers * _CELL_BYTES)).cast("q")
        self._rows = [cells[row * workers : (row + 1) * workers] for row in Row]

    def count(self, row: Row, index: int) -> "Count":
        return Count(self._rows[row], index)

    def release_worker(self, index: int) -> None:
        """Forget the connections and requests that a dead worker had open."""
        self._rows[Row.CONNECTIONS][index] = self._rows[Row.REQUESTS][index] = 0


class Count:
    def __init__(self, cells: memoryview, index: int) -> None:
        self._cells = cells
        self._place = index

    def add(self, amount: int) -> None:
        self._cells[self._place] += amount

    def elsewhere(self) -> int:
        return sum(self._cells) - self._cells[self._place]


class RequestCap(Cap):
    __slots__ = ("_count",)

    def __init__(self, amount: int, count: Count) -> None:
        super().__init__("", amount, REQUEST_CAP_DETAIL.format(amount))
        self._count = count

    def available(self, now: float) -> int:
        return super().available(now) - self._count.elsewhere()

    def take(self, amount: int) -> None:
        super().take(amount)
        self._count.add(amount)


class BandwidthCap(Bucket):
    """Ask for its `room` often even when idle, or others' bytes would seem older than they are."""

    __slots__ = ("_count", "_seen")

    def __init__(self, per_second: int, count: Count) -> None:
        super().__init__(Key("", False, "", Measure.BANDWIDTH), Limit(Measure.BANDWIDTH, per_second, 1))
        self._count = count
        self._seen = count.elsewhere()

    def available(self, now: float) -> int:
        seen, self._seen = self._seen, self._count.elsewhere()
        self.spent += self._seen - seen
        return super().available(now)

    def take(self, amount: int) -> None:
        super().take(amount)
        self._count.add(amount)


class MeterUpdate(NamedTuple):
    """The change in one meter since its last update."""

    taken: int  # since the last entry
    spent: float  # all that its worker knows of; of a gauge, what that worker has open
    reset_at: float  # when an operator last reset it
    ends: float = 0
    warned: bool = False
    names: tuple[bytes, ...] = ()


class Shared(Meter):
    def __init__(self, key: Key, limit: Limit, changed: set["Shared"]) -> None:
        Meter.__init__(self, key, limit)
        self._changed = changed
        self._taken = 0
        self._reset_at = 0.0

    def take(self, amount: int) -> None:
        self._taken += amount
        self._changed.add(self)
        super().take(amount)

    def operator_reset(self) -> None:
        self._start_afresh(time.monotonic())
        self._changed.add(self)

    def take_update(self) -> MeterUpdate:
        taken, self._taken = self._taken, 0
        return MeterUpdate(taken, self.spent, self._reset_at)

    def apply(self, index: int, entry: MeterUpdate, now: float) -> None:
        if entry.reset_at > self._reset_at:
            self._start_afresh(entry.reset_at)
        if entry.reset_at == self._reset_at:
            self._add(entry, now)

    def _add(self, entry: MeterUpdate, now: float) -> None:
        raise NotImplementedError

    def _start_afresh(self, when: float) -> None:
        self.reset()
        self._taken, self._reset_at = 0, when


class SharedBucket(Shared, Bucket):
    def __init__(self, key: Key, limit: Limit, changed: set[Shared]) -> None:
        super().__init__(key, limit, changed)
        Bucket.__init__(self, key, limit)

    def take_update(self) -> MeterUpdate:
        self.available(time.monotonic())
        return super().take_update()

    def _add(self, entry: MeterUpdate, now: float) -> None:
        if self._at:
            self.spent += entry.taken
            self.available(now)
        else:  # this worker has never counted it
            self.spent, self._at = entry.spent, now


class SharedTally(Shared, PeriodTotal):
    def __init__(self, key: Key, limit: Limit, changed: set[Shared]) -> None:
        super().__init__(key, limit, changed)
        PeriodTotal.__init__(self, key, limit, lambda *_: None)
        self._new_names: list[bytes] = []

    def take_name(self, name: bytes) -> None:
        self._new_names.append(name)
        super().take_name(name)

    def take_update(self) -> MeterUpdate:
        names, self._new_names = tuple(self._new_names), []
        return super().take_update()._replace(ends=self.ends, warned=self.warned, names=names)

    def _add(self, entry: MeterUpdate, now: float) -> None:
        if entry.ends <= now:
            return
        self.available(now)
        taken = entry.taken
        if self.names is not None:  # a name that two workers met is one name
            taken = len(set(entry.names) - self.names)
            self.names.update(entry.names)
        self.spent = max(self.spent + taken, entry.spent)
        self.ends = min(self.ends, entry.ends)
        self.warned |= entry.warned


class SharedGauge(Shared, Gauge):
    def __init__(self, key: Key, limit: Limit, changed: set[Shared]) -> None:
        super().__init__(key, limit, changed)
        self.elsewhere: dict[int, float] = {}  # by index
        self.cap: Meter | None = None  # the cap whose refusal it gives

    def available(self, now: float) -> int:
        return int(self.limit.amount - self.spent - sum(self.elsewhere.values()))

    def over_limit(self, now: float) -> OverLimit:
        return (self.cap and self.cap.over_limit(now)) or Gauge.over_limit(self, now)

    def apply(self, index: int, entry: MeterUpdate, now: float) -> None:
        self.elsewhere[index] = entry.spent


type Updates = list[tuple[type[Shared], Key, Limit, MeterUpdate]]

_KINDS: dict[type[Meter], type[Shared]] = {Bucket: SharedBucket, PeriodTotal: SharedTally, Gauge: SharedGauge}


class SharedLimits:
    def __init__(self, caps: Caps, counters: SharedCounters, index: int) -> None:
        self.requests: Meter = RequestCap(caps.requests, counters.count(Row.REQUESTS, index))
        self.bandwidth: tuple[Bucket, ...] = ()
        if caps.bandwidth:
            self.bandwidth = (BandwidthCap(caps.bandwidth, counters.count(Row.BYTES, index)),)
        self._meters: dict[str, dict[tuple[Key, type[Shared]], Shared]] = {}  # by owner
        self._changed: set[Shared] = set()
        self._unknown: set[str] = set()

    def meter(self, kind: type[Meter], key: Key, limit: Limit, warn: Warn) -> Meter:
        meter = self._find(_KINDS[kind], key, limit)
        if isinstance(meter, PeriodTotal):
            meter.warn = warn
        return meter

    def share(self, name: str, cap: Meter) -> Meter:
        meter = self._find(SharedGauge, cap.key._replace(rule=name), cap.limit)
        assert isinstance(meter, SharedGauge)
        meter.cap = cap
        return meter

    def meters(self, owner: str) -> Iterable[Meter]:
        return self._meters.get(owner, {}).values()

    def take_updates(self) -> Updates:
        for cap in self.bandwidth:
            cap.available(time.monotonic())
        updates = [(type(meter), meter.key, meter.limit, meter.take_update()) for meter in self._changed]
        self._changed.clear()
        return updates

    def apply(self, index: int, updates: Updates) -> None:
        now = time.monotonic()
        for kind, key, limit, entry in updates:
            self._find(kind, key, limit).apply(index, entry, now)

    def repeat(self) -> None:
        """Send every meter again, for a worker that has just started."""
        self._changed.update(meter for meter in self._all() if meter.spent)

    def release_worker(self, index: int) -> None:
        for meter in self._all():
            if isinstance(meter, SharedGauge):
                meter.elsewhere.pop(index, None)

    def forget_ended(self, lives: Callable[[str], object]) -> None:
        """Drop the meters of ended sessions.

        It takes two calls, since an update can arrive before its session does.
        """
        unknown = {owner for owner in self._meters if not lives(owner)}
        for owner in unknown & self._unknown:
            del self._meters[owner]
        self._unknown = unknown

    def _all(self) -> Iterable[Shared]:
        return (meter for owned in self._meters.values() for meter in owned.values())

    def _find(self, kind: type[Shared], key: Key, limit: Limit) -> Shared:
        owned = self._meters.setdefault(key.owner, {})
        if (meter := owned.get((key, kind))) is None:
            meter = owned[key, kind] = kind(key, limit, self._changed)
        return meter
