"""Detects bulk exfiltration: the bytes that a session sent to each host in a sliding window.

This detector needs no traffic profile.
"""

from collections import deque
from dataclasses import dataclass, field

from outgate.audit.findings.finding import Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import UploadSettings, in_domains

MAX_HOSTS = 256  # further hosts share one counter, so that decoy hosts cannot evict a real one

_BUCKETS = 12  # per window

type Upload = tuple[int, str, str]  # bytes, the id of the decision, and the host


class UploadMeter:
    """Turns the running totals of transfers into the bytes sent to each host since the last `take`."""

    __slots__ = ("_counted", "_new")

    def __init__(self) -> None:
        self._counted: dict[str, int] = {}  # bytes already counted, by open transfer's id
        self._new: dict[str, Upload] = {}  # by host

    def ended(self, size: int, id: str, host: str) -> None:
        self._add(size - self._counted.pop(id, 0), id, host)

    def take(self, under_way: list[Upload]) -> list[Upload]:
        for size, id, host in under_way:
            self._add(size - self._counted.get(id, 0), id, host)
        self._counted = {id: size for size, id, _ in under_way}
        new, self._new = self._new, {}
        return list(new.values())

    def _add(self, size: int, id: str, host: str) -> None:
        if size > 0:
            earlier = self._new.get(host)
            self._new[host] = size + earlier[0] if earlier else size, id, host


@dataclass(slots=True)
class _Window:
    buckets: deque[tuple[float, int]] = field(default_factory=deque)  # (start time, bytes)
    quiet_until: float = float("-inf")
    expires: float = 0


class LargeUploads:
    __slots__ = ("_clock", "_settings", "_windows")

    def __init__(self, settings: UploadSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._windows: dict[str | None, _Window] = {}  # None stands for the hosts beyond MAX_HOSTS

    def sent(self, size: int, id: str, host: str) -> Finding | None:
        settings, now = self._settings, self._clock()
        if in_domains(host, settings.ignore):
            return None
        key = self._key(host, now)
        window = self._windows.setdefault(key, _Window())
        window.expires, buckets = now + settings.window, window.buckets
        while buckets and buckets[0][0] <= now - settings.window:
            buckets.popleft()
        if buckets and now - buckets[-1][0] < settings.window / _BUCKETS:
            buckets[-1] = buckets[-1][0], buckets[-1][1] + size
        else:
            buckets.append((now, size))
        total = sum(amount for _, amount in buckets)
        if total <= settings.size or now < window.quiet_until:
            return None
        window.quiet_until = now + settings.window
        evidence: Evidence = {
            "observed": total,
            "threshold": settings.size,
            "window_seconds": settings.window,
            "events": [id],
        }
        where = host if key else f"{host} and other hosts"
        detail = f"The session sent {total:,} bytes to {where} within {settings.window:g} s."
        return Finding(FindingType.LARGE_UPLOAD, Severity.MEDIUM, detail, evidence, host)

    def _key(self, host: str, now: float) -> str | None:
        if host in self._windows:
            return host
        if len(self._windows) >= MAX_HOSTS:
            self._windows = {key: window for key, window in self._windows.items() if window.expires > now}
        return host if len(self._windows) < MAX_HOSTS else None
