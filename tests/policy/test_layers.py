"""A child's traffic under its own policy and its parent's."""

from ipaddress import ip_address
from itertools import product
from pathlib import Path

import pytest

from outgate.audit.events import Kind
from outgate.audit.shadow import Shadow
from outgate.authoring.diff import diff
from outgate.authoring.policy_tests import run_tests
from outgate.policy.address_guard import Guard
from outgate.policy.baselines import Baseline, Origin
from outgate.policy.hosts import parse_host
from outgate.policy.layers import stack
from outgate.policy.model import Connection, Reason, Verdict
from outgate.policy.probes import Probe
from outgate.policy.simulation import judge_under
from outgate.sessions.session import Session
from tests.policy.asking import policy

ALLOWS, DRY_RUN = "allow: [a.test]", "mode: dry-run"
HANDLINGS = ["inspect", "tunnel", "raw"]


def child(own, above):
    return Session("child", policy(own), Guard(), parent=Session("parent", policy(above), Guard()))


def connect(session, opaque=False):
    return session.decide(Connection(parse_host("a.test"), 443, opaque))


@pytest.mark.parametrize(("own", "above"), list(product(HANDLINGS, repeat=2)))
def test_the_strictest_handling_wins(own, above):
    session = child(f"handling: {own}\n{ALLOWS}", f"handling: {above}\n{ALLOWS}")
    assert connect(session).handling == min(own, above, key=HANDLINGS.index)
    assert connect(session, opaque=True).reason == (
        "allowed" if own == above == "raw" else "protocol_not_allowed"
    )


@pytest.mark.parametrize(
    ("own", "above", "verdict", "inherited"),
    [
        (ALLOWS, ALLOWS, "allow", False),
        (ALLOWS, "", "deny", True),
        ("", ALLOWS, "deny", False),
        (DRY_RUN, "", "deny", True),
        ("", DRY_RUN, "deny", False),
        (DRY_RUN, ALLOWS, "would_deny", False),
        (ALLOWS, DRY_RUN, "would_deny", False),
    ],
)
def test_every_policy_must_let_it_pass(own, above, verdict, inherited):
    decision = connect(child(own, above))
    assert (decision.verdict, "above the session" in decision.detail) == (verdict, inherited)


@pytest.mark.parametrize(("own", "above"), list(product(["10.0.0.0/8", "10.9.0.0/16", ""], repeat=2)))
def test_a_private_address_needs_every_grant(own, above):
    session = child(*(f"allow: [{{host: a.test, private: [{grant}]}}]" for grant in (own, above)))
    refused = session.check_address(connect(session), ip_address("10.1.2.3"), 443)
    assert (refused and refused.reason) == (None if own == above == "10.0.0.0/8" else "private_address")


SCORED_TUNNEL = f"handling: tunnel\napproval: {{threshold: 2}}\n{ALLOWS}"
CONNECTED = {"host": "a.test", "port": 443, "verdict": Verdict.ALLOW, "reason": Reason.ALLOWED}


def baseline(text):
    return [Baseline(Origin.USER, Path("baseline.yaml"), policy(text))]


@pytest.mark.parametrize(
    ("url", "method", "above", "verdict"),
    [
        ("https://a.test/", "GET", "inspect", "allow"),
        ("a.test:443", None, "inspect", "allow"),
        ("https://a.test/", "DELETE", "inspect", "ask"),
        ("https://a.test/", "GET", "tunnel", "ask"),
    ],
)
def test_a_tunnel_that_a_baseline_inspects_is_scored_by_its_requests(url, method, above, verdict):
    baselines = baseline(f"handling: {above}\n{ALLOWS}")
    outcome = judge_under(baselines, policy(SCORED_TUNNEL), Probe.parse(url, method), Guard())
    assert outcome.decision.verdict == verdict


@pytest.mark.parametrize(("above", "asks"), [("inspect", False), ("tunnel", True)])
def test_policy_test_diff_and_the_shadow_agree_on_that_tunnel(above, asks):
    baselines = baseline(f"handling: {above}\n{ALLOWS}")
    old = policy(f"handling: tunnel\n{ALLOWS}")
    new = policy(SCORED_TUNNEL + "\ntests: [{url: 'https://a.test/', expect: ask}]")
    assert (run_tests(new, Guard(), baselines)[0].status == "passed") is asks
    assert diff(old, new, [{"kind": Kind.CONNECT, **CONNECTED}], Guard(), baselines).totals["asked"] == asks
    remark = Shadow(new, Guard()).remark(Kind.CONNECT, CONNECTED, stack(old, baselines=baselines))
    assert remark.get("shadow") == ("ask" if asks else None)


@pytest.mark.parametrize(("above", "remarked"), [("", None), (ALLOWS, "allow")])
def test_the_shadow_does_not_allow_what_a_baseline_refuses(above, remarked):
    refused = CONNECTED | {"verdict": Verdict.DENY, "reason": Reason.HOST_NOT_ALLOWED}
    layers = stack(policy(""), baselines=baseline(above))
    assert Shadow(policy(ALLOWS), Guard()).remark(Kind.CONNECT, refused, layers).get("shadow") == remarked


@pytest.mark.parametrize(
    ("own", "above", "known", "patterns"),
    [
        ("", "", "block", "report"),
        ("leaks: {known: off, patterns: off}", "", "block", "report"),
        ("leaks: {known: off, patterns: off}", DRY_RUN, "block", "report"),
        ("leaks: {known: off, patterns: off}", "leaks: {known: off, patterns: off}", "off", "off"),
        ("leaks: {known: off, patterns: block}", "leaks: {known: report}", "report", "block"),
        ("", f"{DRY_RUN}\nleaks: {{patterns: block}}", "block", "block"),
    ],
)
def test_the_strictest_leak_settings_hold(own, above, known, patterns):
    leaks = child(own, above).leaks
    assert (leaks.known, leaks.patterns) == (known, patterns)


def test_a_parents_new_leak_settings_reach_its_children():
    session = child("", "")
    session.parent.replace_policy(policy("leaks: {patterns: block}"))
    assert session.leaks.patterns == "block"


def test_the_shadow_claims_nothing_about_a_request_that_was_refused_for_its_own_credential():
    refused = CONNECTED | {
        "method": "GET",
        "path": "/",
        "verdict": Verdict.DENY,
        "reason": Reason.REQUEST_NOT_ALLOWED,
    }
    same = policy("allow: [{host: a.test, secret: S}]")
    assert Shadow(same, Guard()).remark(Kind.REQUEST, refused, stack(same)) == {}
    narrower = stack(policy("allow: [{host: a.test, methods: POST}]"))
    assert Shadow(same, Guard()).remark(Kind.REQUEST, refused, narrower)["shadow"] == "allow"
