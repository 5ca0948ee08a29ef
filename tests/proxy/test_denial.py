"""How a refusal reads on the wire."""

import pytest

from outgate.proxy.timeouts import Timeouts
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import head, reach, read_reply, refused
from tests.proxy.ways import either_way

POLICY = """
version: 1
handling: raw
allow: [origin.test, private.test, closed.test, silent.test, missing.test]
deny: [canary.test]
"""


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, POLICY, Timeouts(dial=1)) as running:
        yield running


@either_way
@pytest.mark.parametrize(
    ("authority", "status", "reason", "error", "retry"),
    [
        ("other.test:443", 403, "host_not_allowed", "http_request_denied", False),
        ("origin.test:22", 403, "port_not_allowed", "http_request_denied", False),
        ("canary.test:443", 403, "denied_by_rule", "http_request_denied", False),
        ("private.test:443", 403, "private_address", "destination_ip_prohibited", False),
        ("closed.test:443", 502, "upstream_error", "connection_refused", True),
        ("missing.test:443", 502, "upstream_error", "dns_error", True),
        ("silent.test:443", 504, "upstream_error", "connection_timeout", True),
    ],
)
def test_every_part_of_a_refusal(gate, lab, method, authority, status, reason, error, retry):
    reply = reach(gate, method, authority)
    assert reply.status == status
    assert reply.line.endswith(f"(outgate: {reason})")
    assert reply.headers["x-outgate-reason"] == reason
    assert reply.headers["proxy-status"] == f'outgate; error={error}; details="{reason}"'
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.headers["cache-control"] == "no-store"
    problem = reply.problem
    assert (problem["type"], problem["status"]) == (f"urn:outgate:reason:{reason}", status)
    assert (problem["reason"], problem["retry"]) == (reason, retry)
    assert f"{problem['host']}:{problem['port']}" == authority
    assert problem["title"] and problem["detail"].endswith(".")
    event = gate.wait_for_event(id=problem["event"], reason=reason)
    assert (event["session"], event["source"], event["status"]) == ("default", "127.0.0.1", status)
    assert (event["host"], event["detail"]) == (problem["host"], problem["detail"])


@either_way
@pytest.mark.parametrize(("name", "address"), [("private.test", at.PRIVATE), ("closed.test", at.CLOSED)])
def test_a_refusal_does_not_tell_what_a_name_resolves_to(gate, lab, method, name, address):
    reply = reach(gate, method, f"{name}:80")
    assert reply.status >= 400
    assert address not in repr(reply)


def test_a_clients_text_stays_in_the_json_body(gate):
    reply = reach(gate, "CONNECT", 'x"\rSet-Cookie\x1b[2J<b>\udcff.test:443')
    refused(gate, reply, "invalid_host")
    assert "Set-Cookie" in reply.problem["host"]
    assert "Set-Cookie" not in repr((reply.line, reply.headers))
    assert b"\x1b" not in reply.body


@either_way
def test_a_password_in_the_target_is_neither_echoed_nor_stored(gate, method):
    reply = reach(gate, method, "user:hunter2@origin.test:443")
    assert "hunter2" not in repr((reply, refused(gate, reply, "invalid_host")))


def test_a_refusal_survives_the_bytes_sent_after_its_connect(gate):
    with gate.connect() as sock:
        sock.sendall(head("CONNECT", "canary.test:443") + bytes(1 << 20))
        refused(gate, read_reply(sock), "denied_by_rule")
        assert sock.recv(1) == b""


@pytest.mark.needs("curl")
def test_curl_shows_the_reason_of_a_refused_connect(gate):
    result = gate.run("curl", "-sSv", "https://other.test/")
    assert result.returncode != 0
    assert "403 Forbidden (outgate: host_not_allowed)" in result.stderr
