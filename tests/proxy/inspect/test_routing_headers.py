"""Headers by which a front end would route a request, and its secret, to another host."""

import ssl

import httpx
import pytest

from tests.lab.embedded import embedded_gateway

POLICY = """
version: 1
allow:
  - origin.test
  - {host: origin.test, paths: [/listed], forward_headers: [X-Forwarded-For]}
"""
ROUTING = [
    "Forwarded",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "x-forwarded-proto",
    "X-FORWARDED-PREFIX",
    "X-Host",
    "X-Real-IP",
    "X-Original-Host",
    "X-HTTP-Host-Override",
    "True-Client-IP",
    "X-Original-URL",
    "X-Rewrite-URL",
    "X-Envoy-Original-Dst-Host",
    "Proxy",
    "X_Forwarded_For",
    "x_host",
    "X.Forwarded.Host",
]
ORDINARY = ["X-Request-Id", "X-Hostname-Hint", "X-Forwardedly", "Origin"]


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, POLICY) as running:
        yield running


def arriving(gate, origin, url, proxy=None, *, http2=False):
    trust = ssl.create_default_context(cafile=gate.ca_path)
    with httpx.Client(proxy=proxy or gate.proxy_url, verify=trust, trust_env=False, http2=http2) as client:
        client.get(url, headers=dict.fromkeys(ROUTING + ORDINARY, "/listed"), timeout=60)
    return [name for name in ROUTING + ORDINARY if origin.requests[-1].header(name.lower())]


@pytest.mark.parametrize(("scheme", "http2"), [("http", False), ("https", False), ("https", True)])
def test_they_are_dropped_unless_the_rule_lists_them(gate, origin, scheme, http2):
    assert arriving(gate, origin, f"{scheme}://origin.test/", http2=http2) == ORDINARY
    listed = arriving(gate, origin, f"{scheme}://origin.test/listed", http2=http2)
    assert listed == ["X-Forwarded-For", *ORDINARY]


@pytest.mark.parametrize(("above", "kept"), [(POLICY, True), ("version: 1\nallow: [origin.test]", False)])
def test_a_child_cannot_forward_what_its_parent_drops(gate, origin, above, kept):
    parent = gate.api("POST", "/v1/sessions", json={"policy": above}).json()
    child = gate.api("POST", "/v1/sessions", json={"policy": POLICY, "parent": parent["id"]}).json()
    names = arriving(gate, origin, "https://origin.test/listed", child["proxy_url"])
    assert ("X-Forwarded-For" in names) is kept
