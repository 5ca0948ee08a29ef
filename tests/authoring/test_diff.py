from outgate.authoring import diff as diffing
from outgate.authoring.diff import Change, diff
from outgate.policy.address_guard import Guard
from outgate.policy.loader import parse_policy
from tests.authoring.recordings import ALLOWED, DRY, connect, denied, lookup, request


def compare(old, new, *events):
    return diff(*(parse_policy(f"version: 1\n{text}", "p") for text in (old, new)), events, Guard())


def test_changes_are_grouped_and_counted():
    found = compare(
        "allow: [a.example, c.example]",
        "allow: [{host: a.example, methods: GET}, b.example, {host: c.example, approval: always}]",
        request("a.example"),
        *(request("a.example", f"/{n}", "PUT") for n in range(5)),
        denied(request("b.example"), "host_not_allowed", count=40, summary="identical"),
        lookup("b.example"),
        lookup("b.example", by="dialer"),
        request("c.example", verdict="ask"),
        request("c.example", approval="1", **ALLOWED),
    )
    assert found.totals == {"refused": 5, "allowed": 41, "asked": 1}
    ((key, group),) = found.largest(Change.REFUSED)
    assert (key.host, key.method, key.new.reason) == ("a.example", "PUT", "request_not_allowed")
    assert (group.count, group.paths) == (5, ["/0", "/1", "/2"])


def test_recorded_addresses_meet_private_and_deny_rules():
    closed, opened = "allow: [a.example]", "allow: [{host: a.example, private: 10.0.0.0/8}]"
    refused = denied(connect("a.example"), "private_address", address="10.0.0.1")
    assert compare(closed, opened, refused).totals == {"allowed": 1}
    assert compare(opened, closed, connect("a.example", address="10.0.0.1", **ALLOWED)).totals == {
        "refused": 1
    }
    assert compare(closed, f"{closed}\ndeny: [203.0.113.0/24]", connect("a.example")).totals == {"refused": 1}


def test_dry_run_lets_through_unless_both_are():
    event, dry = request("a.example"), "mode: dry-run"
    assert compare(dry, "", event).totals == {"refused": 1}
    assert compare("", dry, event).totals == {"allowed": 1}
    assert compare(dry, f"{dry}\nallow: [a.example]", event).totals == {"allowed": 1}


def test_what_a_replay_cannot_know_is_counted():
    events = (
        connect("a.example", handling="tunnel", **ALLOWED),
        denied(connect("a.example"), "host_not_allowed"),
        denied(DRY | {"kind": "request"}, "host_not_allowed", count=9, summary="over_rate"),
        request("a.example", "/long...", cut=["path"]),
        request("a.example", overridden=True),
    )
    found = compare("allow: [a.example]", "allow: [{host: a.example, methods: GET}]", *events)
    assert found.blind == {"tunnelled": 1, "unsent": 1, "summarised": 9, "cut": 1, "overridden": 1}
    assert not compare("", "allow: [a.example]", *events[:2]).blind


def test_totals_stay_right_past_the_cap_on_groups(monkeypatch):
    monkeypatch.setattr(diffing, "MAX_GROUPS", 3)
    found = compare('allow: ["*"]', "", *(request(f"h{n}.example") for n in range(10)))
    assert (found.totals[Change.REFUSED], len(found.groups[Change.REFUSED])) == (10, 3)


def test_keys_whose_effect_a_replay_cannot_show_are_named():
    old = "allow: [{host: a.example, secret: S, api: openai}]"
    new = (
        old.replace("}", ", credentials: any, provider_tools: x, forward_headers: X-Host}")
        + "\nleaks: {known: off}"
    )
    assert compare(old, new).unjudged == ["provider_tools", "credentials", "forward_headers", "leaks"]
    assert compare(old, old.replace("]", ", b.example]")).unjudged == []
