"""No test here opens a socket: the addresses are only judged."""

import sys
from fnmatch import fnmatchcase
from ipaddress import ip_address

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from outgate.base.errors import OutgateError
from outgate.policy.address_guard import Guard
from outgate.policy.compiled import Policy
from outgate.policy.engine import check_address
from tests.policy.asking import connect, policy, query, request, seeded

HOSTS = policy("""
allow: [a.test, "*.w.test:8443", 11.0.0.0/24, "[2a00::1]:22", {host: p.test, ports: [1, 8000-8100]}]
deny: [bad.w.test, "*.bad.w.test", "p.test:8050", 11.0.0.7]
""")


def checked(rules, decision, address, port=443):
    refused = check_address(rules, decision, ip_address(address), port, Guard())
    return refused and refused.reason


@pytest.mark.parametrize(
    ("host", "port", "reason"),
    [
        ("A.test.", 80, "allowed"),
        ("a.test", 22, "port_not_allowed"),
        ("x.a.test", 443, "host_not_allowed"),
        ("x.y.w.test", 8443, "allowed"),
        ("x.w.test", 443, "port_not_allowed"),
        ("w.test", 8443, "host_not_allowed"),
        ("xw.test", 8443, "host_not_allowed"),
        ("BAD.w.test.", 8443, "denied_by_rule"),
        ("x.bad.w.test", 1, "denied_by_rule"),
        ("p.test", 8100, "allowed"),
        ("p.test", 8101, "port_not_allowed"),
        ("p.test", 8050, "denied_by_rule"),
        ("11.0.0.255", 443, "allowed"),
        ("11.0.1.0", 443, "host_not_allowed"),
        ("64:ff9b::11.0.0.1", 443, "allowed"),
        ("64:ff9b::11.0.0.7", 443, "denied_by_rule"),
        ("::ffff:11.0.0.7", 443, "denied_by_rule"),
        ("2a00::1", 22, "allowed"),
    ],
)
def test_hosts_and_ports(host, port, reason):
    assert connect(HOSTS, host, port).reason == request(HOSTS, host=host, port=port).reason == reason
    relaxed = {"allowed": "allow", "denied_by_rule": "deny"}.get(reason, "would_deny")
    assert connect(HOSTS, host, port, dry_run=True).verdict == relaxed


@pytest.mark.parametrize("text", ["", "allow: []", "allow:"])
def test_an_empty_policy_allows_nothing(text):
    rules = policy(text)
    assert not any(d.passes for d in (connect(rules, "a.test"), request(rules), query(rules, "a.test")))


def test_star_allows_only_public_names_but_denies_every_host():
    star = policy('allow: [{host: "*", dns_types: [PTR]}, 11.0.0.0/8]')
    assert connect(star, "any.example").passes and query(star, "any.example").passes
    for host in ("12.0.0.1", "intranet", "db.internal", "printer.local"):
        assert connect(star, host).reason == "host_not_allowed"
    assert connect(star, "localhost").reason == "private_address"
    for name in ("1.0.0.11.in-addr.arpa", "1.0.ip6.arpa", "11.0.0.1"):
        assert not query(star, name, "PTR").passes and not query(star, name).passes
    no_deletes = policy('allow: [11.0.0.1, db.internal]\ndeny: [{host: "*", methods: DELETE}]')
    for host in ("11.0.0.1", "db.internal"):
        assert request(no_deletes, host=host).passes
        assert request(no_deletes, method="DELETE", host=host).reason == "denied_by_rule"


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("host", ["169.254.169.254", "::ffff:168.63.129.16", "Metadata.Google.Internal."])
def test_metadata_is_refused_under_every_policy(host, dry_run):
    rules = policy("allow: [{host: 0.0.0.0/0, private: 0.0.0.0/0}, metadata.google.internal]")
    for ask in (connect, query):
        decision = ask(rules, host, dry_run=dry_run)
        assert (decision.verdict, decision.reason) == ("deny", "metadata_address")


def test_a_private_literal_needs_an_address_rule_and_private():
    for text in ("allow: [10.0.0.5]", 'allow: [{host: "*", private: 10.0.0.0/8}]', "mode: dry-run"):
        decision = connect(policy(text), "10.0.0.5")
        assert (decision.verdict, decision.reason) == ("deny", "private_address")
        assert "`private`" in decision.detail
    rules = policy("allow: [10.0.0.5, {host: 10.0.0.5, private: 10.0.0.5, methods: GET}]")
    assert connect(rules, "10.0.0.5").passes and request(rules, host="10.0.0.5").passes
    assert request(rules, method="POST", host="10.0.0.5").reason == "private_address"


def test_private_comes_only_from_rules_that_matched():
    rules = policy("allow: [b.test, {host: a.test, ports: 443, methods: GET, private: 10.20.0.0/16}]")
    for granted in (request(rules), connect(rules, "a.test"), query(rules, "a.test")):
        assert checked(rules, granted, "10.20.0.1") is None
        assert checked(rules, granted, "10.21.0.1") == "private_address"
    for other in (
        connect(rules, "b.test"),
        connect(rules, "a.test", 22, dry_run=True),
        connect(rules, "c.test", dry_run=True),
    ):
        assert other.passes and checked(rules, other, "10.20.0.1") == "private_address"


def test_dry_run_keeps_the_private_ranges_of_the_rules_for_that_host_and_port():
    rules = policy("allow: [{host: a.test, ports: 443, methods: GET, private: 10.20.0.0/16}]")
    for tried in (
        connect(rules, "a.test", opaque=True, dry_run=True),
        request(rules, method="POST", dry_run=True),
    ):
        assert tried.verdict == "would_deny"
        assert checked(rules, tried, "10.20.0.1") is None
        assert checked(rules, tried, "10.21.0.1") == "private_address"


def test_address_deny_rules_apply_to_what_names_resolve_to():
    rules = policy(
        "allow: [a.test, 13.0.0.1]\ndeny: [11.0.0.0/8, '12.0.0.0/8:80', {host: 13.0.0.0/8, methods: PUT}]"
    )
    named = request(rules)
    for address in ("11.1.1.1", "::ffff:11.1.1.1", "64:ff9b::11.1.1.1"):
        assert checked(rules, named, address) == checked(rules, named, address, None) == "denied_by_rule"
    assert [checked(rules, named, "12.0.0.1", port) for port in (80, 443, None)] == [
        "denied_by_rule",
        None,
        None,
    ]
    assert checked(rules, named, "13.0.0.1") == "denied_by_rule"
    assert checked(rules, request(rules, host="13.0.0.1"), "13.0.0.1") is None
    assert not request(rules, method="PUT", host="13.0.0.1").passes


def test_queries():
    rules = policy("""
allow: ["*.a.test:22", {host: mail.a.test, dns_types: [mx, TYPE16]}]
deny: [gone.a.test, "port.a.test:22", {host: path.a.test, paths: /x}]
""")
    for name in ("x.a.test", "port.a.test", "path.a.test"):
        assert query(rules, name).passes and query(rules, name, "AAAA").passes
    assert query(rules, "mail.a.test", "MX").passes and query(rules, "mail.a.test", "TXT").passes
    assert query(rules, "x.a.test", "TXT").reason == "request_not_allowed"
    assert query(rules, "b.test").reason == "host_not_allowed"
    assert query(rules, "b.test", dry_run=True).verdict == "would_deny"
    assert query(rules, "gone.a.test", dry_run=True).verdict == "deny"


@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("/", {"method_overrides": ("GET", " delete")}),
        ("/", {"method_overrides": ("GET,DELETE",)}),
        ("/", {"path_overrides": ("/?_method=DELETE",)}),
        *((f"/?{q}", {}) for q in ("_method=delete", "a=1;_METHOD=DELETE", "%5f%6dethod=%44ELETE")),
        *((f"/?{q}=DELETE", {}) for q in (".method", "_method[]", "_method=GET&_method", "$httpMethod")),
    ],
)
def test_method_overrides(target, more):
    allow = policy("allow: [{host: a.test, methods: [GET, POST]}]")
    deny = policy("allow: [a.test]\ndeny: [{host: a.test, methods: DELETE}]")
    for rules, reason in ((allow, "request_not_allowed"), (deny, "denied_by_rule")):
        assert request(rules, target, "POST", **more).reason == reason
        assert request(rules, "/?payment_method=DELETE&method=DELETE&_method=get", "POST").passes
        assert request(rules, "/", "delete").reason == reason


def test_a_deny_of_get_covers_head():
    assert not request(policy("allow: [a.test]\ndeny: [{host: a.test, methods: GET}]"), "/", "HEAD").passes


def test_one_rule_must_match_both_method_and_path():
    rules = policy(
        "allow: [{host: a.test, methods: GET, paths: /a}, {host: a.test, methods: PUT, paths: /b}]"
    )
    assert request(rules, "/a").passes and request(rules, "/b", "PUT").passes
    assert not request(rules, "/a", "PUT").passes


@pytest.mark.parametrize(
    ("keys", "websocket", "body"),
    [
        ("", True, True),
        ("paths: /**", True, True),
        ("methods: GET", False, False),
        ("methods: GET, websocket: true", True, False),
        ("websocket: false", False, True),
    ],
)
def test_upgrades_and_bodies(keys, websocket, body):
    rules = policy(f"allow: [{{host: a.test, {keys}}}]")
    assert request(rules, upgrade="websocket").passes == websocket
    assert request(rules, has_body=True).passes == body
    for upgrade in ("h2c", "websocket, h2c"):
        for host, dry_run in (("a.test", False), ("a.test", True), ("b.test", True)):
            decision = request(rules, host=host, upgrade=upgrade, dry_run=dry_run)
            assert (decision.verdict, decision.reason) == ("deny", "protocol_not_allowed")


def test_the_most_specific_host_on_the_port_sets_the_handling():
    rules = policy("""
handling: tunnel
allow:
  - "*"
  - {host: "*.a.test", handling: raw}
  - {host: "*.x.a.test", handling: inspect}
  - {host: y.x.a.test, ports: 443}
  - {host: 11.0.0.0/8, handling: raw}
  - 11.1.0.0/16
""")
    expected = {"b.test": "tunnel", "x.a.test": "raw", "z.x.a.test": "inspect", "y.x.a.test": "tunnel"}
    expected |= {"11.0.0.1": "raw", "11.1.0.1": "tunnel"}
    for host, handling in expected.items():
        assert connect(rules, host).handling == handling
        opaque = connect(rules, host, opaque=True)
        assert opaque.reason == ("allowed" if handling == "raw" else "protocol_not_allowed")
    assert connect(rules, "y.x.a.test", 80).handling == "inspect"


def test_dry_run_never_hides_requests_from_a_deny_rule():
    rules = policy("""
mode: dry-run
handling: tunnel
allow: [{host: c.test, private: 10.0.0.0/8}]
deny: [{host: a.test, ports: 443, paths: /x}]
""")
    assert (connect(rules, "b.test").verdict, connect(rules, "b.test").handling) == ("would_deny", "tunnel")
    assert (connect(rules, "a.test").verdict, connect(rules, "a.test").handling) == ("would_deny", "inspect")
    assert request(rules, "/x").verdict == connect(rules, "a.test", opaque=True).verdict == "deny"
    for host, port in (("b.test", 443), ("c.test", 443), ("a.test", 22)):
        decision = connect(rules, host, port, opaque=True)
        assert (decision.verdict, decision.handling) == ("would_deny", "raw")
        assert bool(decision.private) == (host == "c.test")


def test_a_deny_rule_binds_even_in_a_policy_that_skipped_the_loader():
    parts = policy("allow: [{host: a.test, handling: raw}]"), policy("deny: [{host: a.test, paths: /x}]")
    rules = Policy("joined", parts[0].rules + parts[1].rules)
    assert connect(rules, "a.test").handling == "inspect"
    assert not connect(rules, "a.test", opaque=True).passes


def test_the_work_of_a_decision_does_not_grow_with_the_rules():
    def calls(count):
        allow = "".join(
            f"- h{i}.test\n- '*.w{i}.test'\n- 11.{i // 256}.{i % 256}.0/24\n"
            f"- {{host: a.test, paths: /{i:05}/**}}\n"
            for i in range(count)
        )
        deny = "".join(f"- {{host: a.test, paths: /{i:05}/no}}\n" for i in range(count))
        rules = policy(f"allow:\n{allow}deny:\n{deny}")

        def ask():
            passed = [connect(rules, host).passes for host in ("h1.test", "x.w1.test", "11.0.1.1", "no.test")]
            return passed + [request(rules, path).passes for path in ("/00001/x", "/00001/NO", "/none/xxxx")]

        assert ask() == [True, True, True, False, True, False, False]
        events = []
        sys.setprofile(lambda frame, event, _: events.append("outgate/policy" in frame.f_code.co_filename))
        try:
            ask()
        finally:
            sys.setprofile(None)
        return sum(events)

    assert calls(2000) == calls(10) > 0


NAMES = ["a.test", "x.a.test", "y.x.a.test", "b.test"]
matching = {
    "ports": st.lists(st.sampled_from([22, 80, 443]), min_size=1, unique=True),
    "methods": st.lists(st.sampled_from(["PUT", "POST"]), min_size=1, unique=True),
    "paths": st.lists(st.sampled_from(["/a", "/a/b**", "/**", "/b**"]), min_size=1, unique=True),
}
hosts = {"host": st.sampled_from([*NAMES, "*", "*.a.test", "*.x.a.test"])}
narrowed = st.fixed_dictionaries(hosts, optional=matching)
blind = st.fixed_dictionaries(hosts | {"handling": st.just("tunnel")}, optional={"ports": matching["ports"]})


def covers(rule, default_ports, host, port, method, path):
    return (
        fnmatchcase(host, rule["host"])
        and port in rule.get("ports", default_ports)
        and method in rule.get("methods", [method])
        and any(fnmatchcase(path, pattern) for pattern in rule.get("paths", ["*"]))
    )


def compiled(allow, deny):
    try:
        return policy(yaml.safe_dump({"allow": allow, "deny": deny}))
    except OutgateError:
        return None


@seeded
@given(st.lists(narrowed | blind, max_size=6), st.lists(narrowed, max_size=2), st.randoms())
def test_rules_in_any_order_agree_with_a_plain_scan(allow, deny, random):
    first = compiled(allow, deny)
    second = compiled(random.sample(allow, len(allow)), deny[::-1])
    assert (first and first.digest) == (second and second.digest)
    if first is None:
        return
    for host in NAMES:
        for port in (22, 443):
            for method, path in (("PUT", "/a"), ("POST", "/a/b/c"), ("PUT", "/b")):
                asked = host, port, method, path
                expected = any(covers(rule, (80, 443), *asked) for rule in allow) and not any(
                    covers(rule, [port], *asked) for rule in deny
                )
                one, two = (request(rules, path, method, host=host, port=port) for rules in (first, second))
                assert (one.rule, one.detail, one.handling) == (two.rule, two.detail, two.handling)
                assert one.passes == two.passes == expected
                connection = connect(first, host, port)
                assert connection.passes or not expected
                assert expected or not connection.passes or connection.handling == "inspect"
