"""Learns a traffic profile from the journal, in one pass and in bounded memory.

A session counts once it has ended, and only if it had no finding, so that an attack does not become usual.
The `default` session never ends, so each hour of it on each gateway counts as one session.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import accumulate

from outgate.audit.events import Event, Kind, awaits_end
from outgate.audit.findings.finding import FindingType
from outgate.audit.findings.traffic_profile import RATE_SECONDS, UPLOAD_SECONDS, PolicyProfile, is_transfer
from outgate.base.text import destination
from outgate.sessions.records import Ending

MAX_OPEN = 100_000  # the most sessions held at once, and separately the most destinations
MAX_POLICIES = 200
MAX_DESTINATIONS = 2000  # per policy

_PERCENTILE = 0.95  # the usual peak is this percentile of the sessions' peaks
_GRACE_SECONDS = 60  # a session's last `end` events and findings can come after it has ended
_HOUR = len("2026-01-31T09")

type _Key = tuple[str, str]  # a session id or, for `default`, a stream and an hour


class LeftOut(StrEnum):
    FINDINGS = "findings"
    RUNNING = "running"
    UNNAMED = "unnamed"
    OVERFLOW = "overflow"


@dataclass(slots=True)
class _Peak:
    """Tracks the highest total in any of the fixed periods that drift detection uses."""

    began: float = float("-inf")
    amount: int = 0
    most: int = 0

    def add(self, now: float, amount: int, seconds: int) -> None:
        if now >= self.began + seconds:
            self.began, self.amount = now, 0
        self.amount += amount
        self.most = max(self.most, self.amount)


@dataclass(slots=True)
class _SessionTraffic:
    policy: str | None
    suspect: bool = False
    destinations: set[str] = field(default_factory=set)
    requests: _Peak = field(default_factory=_Peak)
    upload: _Peak = field(default_factory=_Peak)


@dataclass(slots=True)
class _PolicyTraffic:
    destinations: set[str] | None = field(default_factory=set)
    requests: Counter[int] = field(default_factory=Counter)  # session counts, by rounded peak
    upload: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class Learned:
    policies: dict[str, PolicyProfile]
    too_few: dict[str, int]  # the session count of each policy that had too few
    left_out: Counter[LeftOut]  # session counts, by cause


def learn(events: Iterable[Event], since: str | None, min_sessions: int, accept_drift: bool) -> Learned:
    """Learn the usual traffic of each policy.

    Events before `since` still supply policy names, and still exclude a session that had a finding.
    """
    learner = _Learner(since or "", accept_drift)
    for event in events:
        if isinstance(event["session"], str):
            try:
                learner.take(event)
            except (ValueError, TypeError):  # the line was edited, which the reader reports
                continue
    learner.finish()
    policies, too_few = {}, {}
    for name, totals in sorted(learner.totals.items()):
        if (sessions := totals.requests.total()) < min_sessions:
            too_few[name] = sessions
        else:
            known = None if totals.destinations is None else frozenset(totals.destinations)
            policies[name] = PolicyProfile(sessions, _usual(totals.requests), _usual(totals.upload), known)
    return Learned(policies, too_few, learner.left_out)


class _Learner:
    def __init__(self, since: str, accept_drift: bool) -> None:
        self.totals: dict[str, _PolicyTraffic] = {}
        self.left_out: Counter[LeftOut] = Counter()
        self._since = since
        self._accept_drift = accept_drift
        self._open: OrderedDict[_Key, _SessionTraffic] = OrderedDict()
        self._closing: OrderedDict[_Key, float] = OrderedDict()  # the time at which each is closed
        self._defaults: OrderedDict[str, str] = OrderedDict()  # the name of `default`'s policy, by stream
        self._held = 0

    def take(self, event: Event) -> None:
        kind, now = event["kind"], datetime.fromisoformat(event["time"]).timestamp()
        while self._closing and next(iter(self._closing.values())) <= now:
            self._close(self._closing.popitem(last=False)[0])
        if kind == Kind.POLICY and "name" in event:
            self._defaults[event["stream"]] = str(event["name"])
            if len(self._defaults) > MAX_OPEN:
                self._defaults.popitem(last=False)
        elif kind == Kind.SESSION:
            self._session_event(event, now)
        elif kind == Kind.FINDING:
            # `large_upload` has a fixed threshold, and for some policies large uploads are usual.
            type = event.get("finding")
            if type != FindingType.LARGE_UPLOAD and not (self._accept_drift and type == FindingType.DRIFT):
                self._session_traffic(event, now).suspect = True
        elif event["time"] >= self._since:
            self._traffic_event(event, now)
        while len(self._open) > MAX_OPEN or self._held > MAX_OPEN:
            oldest = next(iter(self._open))
            self._close(oldest, None if oldest in self._closing else LeftOut.OVERFLOW)

    def finish(self) -> None:
        for key in list(self._open):
            self._close(key, None if key in self._closing else LeftOut.RUNNING)

    def _session_event(self, event: Event, now: float) -> None:
        key = event["session"], ""
        if "policy_name" in event:
            name, traffic = str(event["policy_name"]), self._session_traffic(event, now)
            if traffic.policy not in (None, name):  # traffic under one policy says nothing about another
                self._held -= len(traffic.destinations)
                self._open[key] = _SessionTraffic(name, traffic.suspect)
            elif not traffic.destinations:
                traffic.policy = name
        elif event.get("action") in Ending and key in self._open:
            self._closing[key] = now + _GRACE_SECONDS

    def _traffic_event(self, event: Event, now: float) -> None:
        if awaits_end(event["kind"], event):
            traffic = self._session_traffic(event, now)
            traffic.requests.add(now, is_transfer(event), RATE_SECONDS)
            if (before := len(traffic.destinations)) <= MAX_DESTINATIONS:
                traffic.destinations.add(destination(event.get("host"), event.get("port")))
                self._held += len(traffic.destinations) - before
        elif event["kind"] == Kind.END and is_transfer(event):
            self._session_traffic(event, now).upload.add(now, int(event.get("bytes_up", 0)), UPLOAD_SECONDS)

    def _session_traffic(self, event: Event, now: float) -> _SessionTraffic:
        key, policy = (event["session"], ""), None
        if default := event["session"] == "default":
            policy = self._defaults.get(event["stream"])
            key = event["stream"], f"{event['time'][:_HOUR]} {policy}"
        if (traffic := self._open.get(key)) is None:
            traffic = self._open[key] = _SessionTraffic(policy)
            if default:
                self._closing[key] = now + 3600 - now % 3600 + _GRACE_SECONDS
        return traffic

    def _close(self, key: _Key, cause: LeftOut | None = None) -> None:
        self._closing.pop(key, None)
        if (traffic := self._open.pop(key, None)) is None or not traffic.destinations:
            return  # counting idle sessions would make all others look busy
        self._held -= len(traffic.destinations)
        if traffic.suspect or cause or traffic.policy is None:
            self.left_out[LeftOut.FINDINGS if traffic.suspect else cause or LeftOut.UNNAMED] += 1
        elif traffic.policy not in self.totals and len(self.totals) >= MAX_POLICIES:
            self.left_out[LeftOut.OVERFLOW] += 1
        else:
            totals = self.totals.setdefault(traffic.policy, _PolicyTraffic())
            totals.requests[_rounded_up(traffic.requests.most)] += 1
            totals.upload[_rounded_up(traffic.upload.most)] += 1
            if totals.destinations is not None:
                totals.destinations |= traffic.destinations
                if len(totals.destinations) > MAX_DESTINATIONS:
                    totals.destinations = None


def _rounded_up(amount: int) -> int:
    """Round up to two significant digits, which bounds the number of distinct peaks."""
    step: int = 10 ** max(len(str(amount)) - 2, 0)
    return -(-amount // step) * step


def _usual(peaks: Counter[int]) -> int:
    ordered, wanted = sorted(peaks), _PERCENTILE * peaks.total()
    counts = accumulate(peaks[peak] for peak in ordered)
    return next(peak for peak, count in zip(ordered, counts, strict=True) if count >= wanted)
