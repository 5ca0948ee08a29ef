"""Today's defaults bind a session that the release stored, although the release let these requests pass."""

import pytest

from tests.release.generate import SECRET

pytestmark = pytest.mark.needs("curl", "faketime")


def test_a_rule_with_a_secret_refuses_the_clients_own_key(served):
    heads = served.tls_origin.heads
    assert served.get("secret", "https://raw.test/own", "-H", "X-Api-Key: own") == (
        403,
        "request_not_allowed",
    )
    assert served.get("secret", "https://raw.test/") == 200
    assert SECRET in heads[-1] and not [head for head in heads if "/own" in head]


def test_routing_headers_are_dropped(served):
    headers = (
        "-H",
        "X-Forwarded-Host: canary.test",
        "-H",
        "Forwarded: host=canary.test",
        "-H",
        "X-Other: kept",
    )
    assert served.get("secret", "https://raw.test/", *headers) == 200
    head = served.tls_origin.heads[-1]
    assert "kept" in head and "canary.test" not in head


def test_a_secret_does_not_leave_for_another_host(served, origin):
    assert served.get("secret", "https://raw.test/") == 200
    assert served.get("secret", "http://origin.test/", "-d", "harmless") == 200
    assert served.get("secret", "http://origin.test/", "-d", SECRET) == (403, "secret_leak")
    assert served.get("secret", f"http://origin.test/{SECRET}") == (403, "secret_leak")
    assert [request.body for request in origin.requests if request.body] == [b"harmless"]
    assert SECRET not in str(served.gate.events())


def test_a_deny_path_that_reads_as_a_regular_expression_opens_and_fails_closed(served):
    assert served.get("regex", "http://origin.test/") == 200
    for path in ("/admin/x", "/admin/x/y", "/admin/.hidden"):
        assert served.get("regex", f"http://origin.test{path}") == (403, "denied_by_rule"), path
