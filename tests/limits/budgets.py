"""What a session may spend where its policy states nothing, on a clock that stands still."""

from outgate.audit import flood_control
from outgate.base.capacity import Caps
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import parse_host
from outgate.policy.limits import Limit, Measure
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.limits.meters import OverLimit
from outgate.sessions.limits.selection import DEFAULTS, TrafficKind
from outgate.sessions.session import Session
from tests.limits.rows import Refused, kept, tried

POLICY = parse_policy("version: 1\nallow: [a.test, '*.a.test']", "policy.yaml")


def default(measure):
    limit = DEFAULTS[measure]
    return (limit.amount, limit.period) if limit.period else (limit.amount,)


def still(**caps):
    return Limiter(None, lambda *_: None, Caps(**caps), lambda: 1e9, lambda: 100.0)


def admit(limiter, count, use, *, name="a.test", close=True, sessions=1):
    everyone = [Session(f"s{number}", POLICY, Guard(())) for number in range(sessions)]
    host = parse_host(name.format(0))
    decision = everyone[0].decide(Connection(host, 443))
    for number in range(count):
        host = parse_host(name.format(number)) if "{}" in name else host
        try:
            permit = limiter.admit(everyone[number % sessions], use, decision, host)
        except OverLimit as over:
            raise Refused(over.decision.detail) from None
        if close:
            permit.close()


@tried("a session's requests", *default(Measure.REQUESTS), scaled=1200, says="{}/min")
def _(count, monkeypatch):
    monkeypatch.setitem(DEFAULTS, Measure.REQUESTS, Limit(Measure.REQUESTS, 1200, 60))
    admit(still(), count, TrafficKind.REQUEST)


@tried("a session's DNS queries", *default(Measure.DNS), scaled=1200, says="{}/min")
def _(count, monkeypatch):
    monkeypatch.setitem(DEFAULTS, Measure.DNS, Limit(Measure.DNS, 1200, 60))
    admit(still(), count, TrafficKind.QUERY)


@tried("a session's connections", *default(Measure.CONNECTIONS), says="{}")
def _(count):
    admit(still(), count, TrafficKind.TUNNEL, close=False)


@tried("a session's names under wildcards", *default(Measure.NAMES), scaled=500, says="{}/hour")
def _(count, monkeypatch):
    monkeypatch.setitem(DEFAULTS, Measure.NAMES, Limit(Measure.NAMES, 500, 3600))
    admit(still(), count, TrafficKind.TUNNEL, name="n{}.a.test")


@tried("a session's events", *default(Measure.JOURNAL), says="1GiB/day")
def _(size):
    limiter, session = still(), Session("s", POLICY, Guard(()))
    limiter.charge(session, Measure.JOURNAL, size - 1)
    if refusal := limiter.exhausted(session, Measure.JOURNAL):
        raise Refused(refusal.detail)


@tried("inspected requests under way", Caps.requests, says="{}")
def _(count):
    admit(still(), count, TrafficKind.REQUEST, close=False, sessions=4)


@tried("one session's part of those requests", Caps.requests // 2, says="{}")
def _(count):
    admit(still(), count, TrafficKind.REQUEST, close=False)


@tried("one session's part of those connections", Caps.connections // 2, scaled=500, says="{}")
def _(count):
    admit(still(connections=1000), count, TrafficKind.TUNNEL, close=False)


@tried("a session's refusals", *flood_control._DEFAULT)
def _(count):
    rates, session = flood_control.RefusalRates(), Session("s", POLICY, Guard(()))
    kept([rates.take(session, "s", 0.0) for _ in range(count)].count(None), count)
