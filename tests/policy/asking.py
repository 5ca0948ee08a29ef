"""Short ways to make a policy and ask it questions."""

from hypothesis import HealthCheck, settings

from outgate.policy import layers
from outgate.policy.address_guard import Guard
from outgate.policy.engine import decide
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection, Query, Request

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)


def policy(text):
    return parse_policy("version: 1\n" + text, "p.yaml")


def connect(rules, host, port=443, *, dry_run=False, opaque=False):
    return decide(rules, Connection(parse_host(host), port, opaque), Guard(), dry_run=dry_run)


def request_under(*texts, target="/", method="GET"):
    """A request to a.test under several policies, of which the first is the session's own."""
    stacked = ()
    for text in reversed(texts):
        stacked = layers.stack(policy(text), inherited=stacked)
    return layers.decide(stacked, Request(parse_host("a.test"), 443, method, target), Guard())


def query(rules, host, record_type="A", *, dry_run=False):
    return decide(rules, Query(parse_host(host), record_type), Guard(), dry_run=dry_run)


def request(rules, target="/", method="GET", *, host="a.test", port=443, dry_run=False, **more):
    return decide(rules, Request(parse_host(host), port, method, target, **more), Guard(), dry_run=dry_run)
