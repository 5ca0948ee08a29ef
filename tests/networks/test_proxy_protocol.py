import ipaddress
import socket

import pytest

from outgate.proxy.timeouts import Timeouts
from tests.lab import middleboxes
from tests.lab.proxy_client import ask, head, read_reply, read_rest, refused
from tests.lab.waiting import DEADLINE, wait_for

LISTED = "proxy_protocol_from: [127.0.0.1]"
GET = head("GET", "http://origin.test/")
CLIENTS = (ipaddress.ip_network("192.0.2.0/24"), ipaddress.ip_network("2001:db8:c::/48"))


def v1(source, family=4, target="192.0.2.200"):
    return f"PROXY TCP{family} {source} {target} 40000 8080\r\n".encode()


def v2(source="192.0.2.1", command=0x21, family=None, more=b""):
    packed = ipaddress.ip_address(source).packed
    body = packed * 2 + bytes(4) + more
    family = (0x11 if len(packed) == 4 else 0x21) if family is None else family
    return b"\r\n\r\n\x00\r\nQUIT\n" + bytes([command, family]) + len(body).to_bytes(2) + body


@pytest.mark.needs("haproxy", "curl")
@pytest.mark.parametrize(
    ("version", "tls"), [("send-proxy", False), ("send-proxy-v2", False), ("send-proxy-v2", True)]
)
def test_behind_haproxy(gate_with, ca, origin, version, tls):
    pem = ca.issue("127.0.0.5")
    listener = f"{{listen: '127.0.0.1:0', certificate: {pem}, key: {pem}}}"
    section = f"proxy_protocol_from: 127.0.0.9\nlisten_tls: {listener}"
    gate = gate_with(
        section, allow_from=(ipaddress.ip_network("127.0.0.7"), ipaddress.ip_network("127.0.0.9"))
    )
    server = f"server gate {gate.inner.tls_proxy if tls else gate.proxy} source 127.0.0.9 {version} check"
    with middleboxes.haproxy(f"listen front\n bind 127.0.0.5:8080\n {server}", "127.0.0.5", 8080):
        curl = ["curl", "-fsS", "--proxy-cacert", ca.path, "-x", f"http{'s' * tls}://127.0.0.5:8080"]
        assert gate.run(*curl, "--interface", "127.0.0.7", "https://origin.test/").stdout == "hello"
        assert "407" in gate.run(*curl, "--interface", "127.0.0.8", "https://origin.test/").stderr
    assert gate.events(kind="request", source="127.0.0.7", session="default")
    assert gate.events(reason="no_session", source="127.0.0.8")
    assert not gate.events(source="127.0.0.9")


def test_the_real_source_is_the_identity(gate_with, origin):
    gate = gate_with(LISTED, allow_from=CLIENTS)
    for header, source in [
        (v1("192.0.2.1"), "192.0.2.1"),
        (v1("2001:DB8:c:0::1", 6, "::1"), "2001:db8:c::1"),
        (v2("192.0.2.2", more=b"\x04\x00\x02ab"), "192.0.2.2"),
        (v2("::ffff:192.0.2.3"), "192.0.2.3"),
        (v2("2001:db8:c::2"), "2001:db8:c::2"),
    ]:
        assert ask(gate, header + GET).body == b"hello"
        assert gate.events(kind="request", source=source, session="default")
    secret_flag = {"policy": {"version": 1, "allow": []}, "sources": ["192.0.2.77"]}
    session = gate.api("POST", "/v1/sessions", json=secret_flag).json()
    assert refused(gate, ask(gate, v2("192.0.2.77") + GET), "host_not_allowed")["session"] == session["id"]


def test_a_listed_peer_must_send_a_good_header(gate_with, origin):
    gate = gate_with(LISTED, allow_from=(ipaddress.ip_network("0.0.0.0/0"),))
    for header in [
        b"",
        v1("192.0.2.01"),
        v1("::1"),
        v1("fe80::1%eth0", 6, "::1"),
        v1("192.0.2.1").replace(b"40000", b"70000"),
        v1("192.0.2.1").replace(b"\r", b""),
        b"PROXY UNKNOWN " + b"x" * 100,
        v2(command=0x22),
        v2(command=0x31),
        v2(family=0x12),
        v2(family=0x21),
        v2(family=0),
        v2(more=bytes(5000)),
    ]:
        reply = ask(gate, header + GET)
        assert (reply.status, "proxy_protocol_from" in reply.problem["detail"]) == (400, True), header
    assert gate.events(source="127.0.0.1", reason="invalid_request")
    assert not origin.connections


def test_nobody_else_may_send_one(gate_with, origin):
    gate = gate_with("proxy_protocol_from: [127.0.0.9]", allow_from=CLIENTS)
    for header in (v1("192.0.2.1"), v2()):
        assert refused(gate, ask(gate, header + GET), "invalid_request", 400)["source"] == "127.0.0.1"
    assert ask(gate, GET).status == 407
    assert not origin.connections


def test_a_health_check_carries_nothing_and_is_not_recorded(gate_with, origin):
    gate = gate_with(LISTED)
    for header in (v2(command=0x20), b"PROXY UNKNOWN\r\n"):
        with gate.connect() as sock:
            sock.sendall(header + GET)
            assert read_rest(sock) == b""
    assert not origin.connections and not gate.events(source="127.0.0.1")


def test_an_unfinished_header_runs_out_of_time(gate_with):
    with gate_with(LISTED, timeouts=Timeouts(opening=0.2)).connect() as sock:
        sock.sendall(v2()[:20])
        assert read_rest(sock) == b""


def test_unauthenticated_clients_are_counted_by_their_real_source(gate_with, origin):
    gate = gate_with(LISTED, allow_from=CLIENTS)
    slots = gate.inner._path.proxy_server.slots
    slots.share = 1
    with gate.connect() as first, socket.socket() as second:
        first.sendall(v2("192.0.2.1"))
        wait_for(lambda: "192.0.2.1" in slots.unauthenticated, "the first to take a slot")
        second.settimeout(DEADLINE)
        second.connect(first.getpeername())
        second.sendall(v2("192.0.2.2"))
        wait_for(lambda: "192.0.2.2" in slots.unauthenticated, "the second to take a slot")
        assert ask(gate, v2("192.0.2.1") + GET).status == 200
        assert read_rest(first) == b""
        second.sendall(GET)
        assert read_reply(second).status == 200
