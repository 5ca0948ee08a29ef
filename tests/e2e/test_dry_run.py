import re

import pytest

from outgate.proxy.timeouts import Timeouts
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.hellos import hello, sni
from tests.lab.proxy_client import ask, connected, head, reach, read_rest, refused
from tests.proxy.listener.test_server import turned_away
from tests.proxy.ways import either_way

POLICY = """
version: 1
allow: [{host: origin.test, methods: [GET]}]
deny: [denied.test, {host: canary.test, paths: ["/admin/**"]}]
"""


@pytest.mark.needs("curl")
@pytest.mark.parametrize(
    ("mode", "flags"), [("", ["--dry-run"]), ("mode: dry-run", [])], ids=["flag", "policy"]
)
def test_what_no_rule_covers_passes_and_is_summed_up(gateway, mode, flags):
    gate = gateway(POLICY + mode, *flags)
    gate.wait_for_stderr("Dry-run: what no allow rule covers is let through")
    assert gate.run("curl", "-fsS", "https://origin.test/", "https://dual.test/").stdout == "hellohello"
    assert ask(gate, head("DELETE", "http://origin.test/")).body == b"hello"
    refused(gate, reach(gate, "CONNECT", "denied.test:443"), "denied_by_rule")
    assert [
        (event["method"], event["host"], event["verdict"], event["reason"])
        for event in gate.events(kind="request")
    ] == [
        ("GET", "origin.test", "allow", "allowed"),
        ("GET", "dual.test", "would_deny", "host_not_allowed"),
        ("DELETE", "origin.test", "would_deny", "request_not_allowed"),
    ]
    gate.stop()
    summary = gate.stderr.partition("would have been refused.")[2]
    assert re.search(r"dual\.test:443 +host_not_allowed +1 connection, 1 request\n", summary)
    assert re.search(r"origin\.test:80 +request_not_allowed +1 request\n", summary)
    assert "denied.test" not in summary


def test_a_quiet_dry_run_says_so(gateway):
    gate = gateway(POLICY, env={"OUTGATE_DRY_RUN": "1"})
    assert reach(gate, "GET", "origin.test:80").status == 200
    gate.stop()
    assert gate.stderr.endswith("Dry-run: nothing would have been refused.\n")


@pytest.fixture(scope="module")
def dry(shared_lab):
    with embedded_gateway(shared_lab, POLICY, dry_run=True) as running:
        yield running


@either_way
@pytest.mark.parametrize(
    ("host", "reason"),
    [
        ("denied.test", "denied_by_rule"),
        ("private.test", "private_address"),
        (at.PRIVATE, "private_address"),
        ("link-local.test", "private_address"),
        ("0xa.77.0.7", "invalid_host"),
    ],
)
def test_deny_rules_the_guard_and_host_validation_still_bind(dry, lab, method, host, reason):
    lab.dns.set("denied.test", at.CANARY)
    refused(dry, reach(dry, method, f"{host}:80"), reason)
    assert "denied.test" not in lab.dns.names
    for canary in (lab.canary, lab.private_canary, lab.link_local_canary):
        canary.assert_untouched()


@either_way
def test_identity_and_the_gateways_listeners_still_bind(dry, canary, method):
    refused(dry, reach(dry, method, "canary.test:80", "Proxy-Authorization: Bearer x"), "no_session", 407)
    refused(dry, reach(dry, method, str(dry.proxy)), "private_address")
    canary.assert_untouched()


def test_a_deny_rule_on_paths_cannot_be_passed_under_another_name_or_protocol(dry, canary):
    refused(dry, ask(dry, head("GET", "http://canary.test/admin/x")), "denied_by_rule")
    turned_away(dry, "canary.test:80", b"\r\n" + head("GET", "/admin/x"), "protocol_not_allowed")
    turned_away(dry, f"{at.CANARY}:443", hello(sni(b"denied.test")), "host_mismatch")
    canary.assert_untouched()


def test_a_redirect_to_a_guarded_address_is_still_blocked(dry, lab):
    reply = ask(dry, head("GET", "http://origin.test/redirect?to=http://private.test/"))
    refused(dry, reply, "redirect_blocked")


@pytest.mark.parametrize("first", [b"SSH-2.0-client\r\n", b""], ids=["client first", "server first"])
def test_another_protocol_passes_and_is_recorded_as_raw(lab, raw_origin, first):
    def greet(sock):
        sock.sendall(b"SSH-2.0-lab\r\n" + (sock.recv(100) if first else b""))

    server = raw_origin(greet)
    with embedded_gateway(lab, POLICY, Timeouts(server_first=30 if first else 0.05), dry_run=True) as gate:
        with connected(gate, f"raw.test:{server.port}") as sock:
            sock.sendall(first)
            assert read_rest(sock) == b"SSH-2.0-lab\r\n" + first
        event = gate.wait_for_event(kind="connect", handling="raw")
        assert (event["verdict"], gate.end_of(event)["bytes_up"]) == ("would_deny", len(first))
