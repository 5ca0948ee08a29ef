"""Learns a baseline from the journal, in one pass and in bounded memory.

A session counts once it has ended, and only if it had no finding, so that an attack does not become usual.
`default` never ends, so each hour of it on each gateway counts as a session.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import accumulate

from outgate.audit.events import Event, Kind, awaits_end
from outgate.audit.findings.finding import FindingType
from outgate.audit.findings.traffic_profile import RATE_SECONDS, UPLOAD_SECONDS, Usual, carries
from outgate.base.text import destination
from outgate.sessions.records import Ending

MAX_OPEN = 100_000  # sessions, and apart from those their destinations, held at once
MAX_POLICIES = 200
MAX_DESTINATIONS = 2000  # of one policy

_SHARE = 0.95  # of sessions, whose peak is at most the usual one
_GRACE_SECONDS = 60  # a session's last `end` events and findings follow its own end
_HOUR = len("2026-01-31T09")

type _Key = tuple[str, str]  # a session; or a stream and an hour, for `default`


class LeftOut(StrEnum):
    FINDINGS = "findings"
    RUNNING = "running"
    UNNAMED = "unnamed"
    OVERFLOW = "overflow"


@dataclass(slots=True)
class _Peak:
    """The most in one of the fixed periods in which drift is judged."""

    began: float = float("-inf")
    amount: int = 0
    most: int = 0

    def add(self, now: float, amount: int, seconds: int) -> None:
        if now >= self.began + seconds:
            self.began, self.amount = now, 0
        self.amount += amount
        self.most = max(self.most, self.amount)


@dataclass(slots=True)
class _Conduct:
    policy: str | None
    suspect: bool = False
    destinations: set[str] = field(default_factory=set)
    requests: _Peak = field(default_factory=_Peak)
    upload: _Peak = field(default_factory=_Peak)


@dataclass(slots=True)
class _Habits:
    destinations: set[str] | None = field(default_factory=set)
    requests: Counter[int] = field(default_factory=Counter)  # sessions, by their rounded peak
    upload: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class Learned:
    policies: dict[str, Usual]
    too_few: dict[str, int]  # policies, with the sessions that they had
    left_out: Counter[LeftOut]  # sessions


def learn(events: Iterable[Event], since: str | None, min_sessions: int, accept_drift: bool) -> Learned:
    """Events before `since` still give policies' names, and still rule out a session with a finding."""
    learner = _Learner(since or "", accept_drift)
    for event in events:
        if isinstance(event["session"], str):
            try:
                learner.take(event)
            except (ValueError, TypeError):  # an edited line, which the reader reports
                continue
    learner.finish()
    policies, too_few = {}, {}
    for name, habits in sorted(learner.habits.items()):
        if (sessions := habits.requests.total()) < min_sessions:
            too_few[name] = sessions
        else:
            known = None if habits.destinations is None else frozenset(habits.destinations)
            policies[name] = Usual(sessions, _usual(habits.requests), _usual(habits.upload), known)
    return Learned(policies, too_few, learner.left_out)


class _Learner:
    def __init__(self, since: str, accept_drift: bool) -> None:
        self.habits: dict[str, _Habits] = {}
        self.left_out: Counter[LeftOut] = Counter()
        self._since = since
        self._accept_drift = accept_drift
        self._open: OrderedDict[_Key, _Conduct] = OrderedDict()
        self._closing: OrderedDict[_Key, float] = OrderedDict()  # when each is over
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
            # A fixed threshold says nothing of what is usual: for some policies, large uploads are.
            type = event.get("finding")
            if type != FindingType.LARGE_UPLOAD and not (self._accept_drift and type == FindingType.DRIFT):
                self._conduct(event, now).suspect = True
        elif event["time"] >= self._since:
            self._traffic(event, now)
        while len(self._open) > MAX_OPEN or self._held > MAX_OPEN:
            oldest = next(iter(self._open))
            self._close(oldest, None if oldest in self._closing else LeftOut.OVERFLOW)

    def finish(self) -> None:
        for key in list(self._open):
            self._close(key, None if key in self._closing else LeftOut.RUNNING)

    def _session_event(self, event: Event, now: float) -> None:
        key = event["session"], ""
        if "policy_name" in event:
            name, conduct = str(event["policy_name"]), self._conduct(event, now)
            if conduct.policy not in (None, name):  # what it did under one policy says nothing of another
                self._held -= len(conduct.destinations)
                self._open[key] = _Conduct(name, conduct.suspect)
            elif not conduct.destinations:
                conduct.policy = name
        elif event.get("action") in Ending and key in self._open:
            self._closing[key] = now + _GRACE_SECONDS

    def _traffic(self, event: Event, now: float) -> None:
        if awaits_end(event["kind"], event):
            conduct = self._conduct(event, now)
            conduct.requests.add(now, carries(event), RATE_SECONDS)
            if (before := len(conduct.destinations)) <= MAX_DESTINATIONS:
                conduct.destinations.add(destination(event.get("host"), event.get("port")))
                self._held += len(conduct.destinations) - before
        elif event["kind"] == Kind.END and carries(event):
            self._conduct(event, now).upload.add(now, int(event.get("bytes_up", 0)), UPLOAD_SECONDS)

    def _conduct(self, event: Event, now: float) -> _Conduct:
        key, policy = (event["session"], ""), None
        if default := event["session"] == "default":
            policy = self._defaults.get(event["stream"])
            key = event["stream"], f"{event['time'][:_HOUR]} {policy}"
        if (conduct := self._open.get(key)) is None:
            conduct = self._open[key] = _Conduct(policy)
            if default:
                self._closing[key] = now + 3600 - now % 3600 + _GRACE_SECONDS
        return conduct

    def _close(self, key: _Key, cause: LeftOut | None = None) -> None:
        self._closing.pop(key, None)
        if (conduct := self._open.pop(key, None)) is None or not conduct.destinations:
            return  # an idle session would only make every other look busy
        self._held -= len(conduct.destinations)
        if conduct.suspect or cause or conduct.policy is None:
            self.left_out[LeftOut.FINDINGS if conduct.suspect else cause or LeftOut.UNNAMED] += 1
        elif conduct.policy not in self.habits and len(self.habits) >= MAX_POLICIES:
            self.left_out[LeftOut.OVERFLOW] += 1
        else:
            habits = self.habits.setdefault(conduct.policy, _Habits())
            habits.requests[_rounded_up(conduct.requests.most)] += 1
            habits.upload[_rounded_up(conduct.upload.most)] += 1
            if habits.destinations is not None:
                habits.destinations |= conduct.destinations
                if len(habits.destinations) > MAX_DESTINATIONS:
                    habits.destinations = None


def _rounded_up(amount: int) -> int:
    """To two digits, so that there are few different peaks however many sessions there are."""
    step: int = 10 ** max(len(str(amount)) - 2, 0)
    return -(-amount // step) * step


def _usual(peaks: Counter[int]) -> int:
    ordered, wanted = sorted(peaks), _SHARE * peaks.total()
    counts = accumulate(peaks[peak] for peak in ordered)
    return next(peak for peak, count in zip(ordered, counts, strict=True) if count >= wanted)
