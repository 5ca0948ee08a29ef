"""Decision events as a gateway writes them, without a gateway."""

from urllib.parse import urlsplit

from outgate.authoring.learning.draft import learn
from outgate.policy.address_guard import Guard
from outgate.policy.loader import parse_policy
from outgate.policy.probes import Probe
from outgate.policy.simulation import judge

DRY = {
    "time": "2026-01-01T12:00:00.000Z",
    "session": "s",
    "verdict": "would_deny",
    "reason": "host_not_allowed",
}
PASSED = DRY | {"address": "203.0.113.10", "handling": "inspect"}
ALLOWED = {"verdict": "allow", "reason": "allowed"}


def request(host, path="/", method="GET", **fields):
    return PASSED | {"kind": "request", "host": host, "port": 443, "method": method, "path": path} | fields


def connect(host, port=443, **fields):
    return PASSED | {"kind": "connect", "host": host, "port": port} | fields


def lookup(host, record_type="A", **fields):
    return DRY | {"kind": "dns", "host": host, "record_type": record_type} | fields


def denied(event, reason, **fields):
    kept = {name: value for name, value in event.items() if name not in ("address", "handling")}
    return kept | {"verdict": "deny", "reason": reason} | fields


class PolicyLearner:
    def __init__(self, *events, **options):
        self.learned = learn(events, Guard(), **options)
        self.text = self.learned.text
        self.policy = parse_policy(self.text, "learned")
        self.labels = sorted(rule.label for rule in self.policy.rules if not rule.denies)

    def allows(self, url, method="GET"):
        parts = urlsplit(url if "://" in url else f"https://{url}")
        probe = Probe.parse(parts.geturl(), method)
        return judge(self.policy, probe, Guard()).decision.passes
