"""What `shadowed` promises, held against the decision function on seeded random policies."""

import itertools
import json
import random
from ipaddress import ip_address

from outgate.authoring.lint.shadowing import Shadows
from outgate.base.errors import OutgateError
from outgate.policy.address_guard import Guard
from outgate.policy.conflicts import check_overlaps
from outgate.policy.engine import check_address, decide
from outgate.policy.globs import Glob
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection, Query, Request

HOSTS = (
    ["*", "*.x.example", "*.b.x.example", "a.b.x.example"],
    ["*", "11.0.0.0/24", "11.0.0.1", "a.b.x.example"],
)
MATCHING = {
    "ports": [[443], [80], [443, 22], ["1-65535"]],
    "methods": [["GET"], ["GET", "POST"]],
    "paths": [["/**"], ["/a/**"], ["/a/*"], ["/a/b"], ["/a/**", "/a/b"]],
}
ADDING = {
    "handling": ["tunnel", "raw"],
    "private": [["10.0.0.0/8"], ["10.1.0.0/16"]],
    "websocket": [True, False],
    "dns_types": [["TXT"]],
    "limits": [{"upload": "1MiB"}],
    "secret": ["KEY"],
    "approval": ["always"],
    "tools": [["read"]],
    "impact": ["high"],
    "api": ["openai"],
    "credentials": ["any"],
    "forward_headers": [["X-Host"]],
}
ADDRESSES = [ip_address(text) for text in ("11.0.0.1", "11.0.0.2", "10.1.0.1", "10.2.0.1")]
GUARD = Guard()


def destinations():
    for host in map(parse_host, ("a.b.x.example", "c.b.x.example", "c.x.example", "11.0.0.1", "11.0.0.2")):
        yield from (Query(host), Query(host, "TXT"))
        for port in (22, 80, 443):
            yield from (Connection(host, port), Connection(host, port, opaque=True))
            for path in ("/a/b", "/a/b/c", "/a/../c"):
                yield from (Request(host, port, method, path) for method in ("GET", "POST", "PUT"))
            yield Request(host, port, "GET", "/a/b", has_body=True)
            yield Request(host, port, "GET", "/a/b", upgrade="websocket")


DESTINATIONS = list(destinations())


def outcome(policy, destination):
    decision = decide(policy, destination, GUARD)
    if decision.verdict == "deny":
        return None
    port = getattr(destination, "port", None)
    addresses = [destination.host.address] if destination.host.address else ADDRESSES
    reached = [check_address(policy, decision, address, port, GUARD) is None for address in addresses]
    limits = {rule.content for rule in decision.rules if rule.limits}
    return decision.verdict, decision.handling, decision.obligations, reached, limits


def random_policy(chance):
    hosts = chance.choice(HOSTS)

    def rule(*tables):
        keys = {
            key: chance.choice(each)
            for table, odds in tables
            for key, each in table.items()
            if chance.random() < odds
        }
        return {"host": chance.choice(hosts), **keys}

    document = {
        "version": 1,
        "mode": chance.choice(["enforce", "enforce", "dry-run"]),
        "unlisted": chance.choice(["deny", "deny", "ask"]),
        "approval": {"threshold": chance.choice([0, 2])} if chance.random() < 0.2 else {"timeout": "90s"},
        "allow": [rule((MATCHING, 0.25), (ADDING, 0.12)) for _ in range(chance.randint(2, 6))],
        "deny": [rule((MATCHING, 0.4)) for _ in range(chance.choice([0, 0, 1, 3]))],
    }
    try:
        return parse_policy(json.dumps(document), "p")
    except OutgateError:
        return random_policy(chance)


def test_removing_what_is_called_shadowed_changes_no_decision():
    chance, checked = random.Random(8), 0
    for _ in range(1500):
        policy = random_policy(chance)
        named = [each.rule for each in Shadows(policy).findings() if each.code == "shadowed"]
        if not (named := [rule for rule in named if rule in policy.rules]):
            continue
        checked += 1
        before = [outcome(policy, each) for each in DESTINATIONS]
        for removed in {frozenset(named), frozenset([chance.choice(named)])}:
            rest = policy.changed(rules=[rule for rule in policy.rules if rule not in removed])
            check_overlaps(rest)
            after = [outcome(rest, each) for each in DESTINATIONS]
            assert after == before, (
                [rule.content for rule in policy.rules],
                [rule.content for rule in removed],
            )
    assert checked > 200


def test_a_pattern_covers_another_only_if_it_matches_all_of_its_paths():
    def spellings(parts, most):
        return {b"/" + b"".join(each) for n in range(most + 1) for each in itertools.product(parts, repeat=n)}

    paths = spellings([b"a", b"b", b"/"], 5)
    globs = [Glob(text) for text in spellings([b"a", b"/", b"*", b"**"], 4) if b"***" not in text]
    matched = {glob: set(filter(glob.matches, paths)) for glob in globs}
    covered = [(wide, narrow) for wide in globs for narrow in globs if wide.covers(narrow)]
    assert all(matched[narrow] <= matched[wide] for wide, narrow in covered)
    assert len(covered) > 10 * len(globs)
    assert all(glob.covers(glob) for glob in globs)
