import contextlib
import json
import socket
import ssl
from ipaddress import IPv4Network, ip_address

import pytest
from dns import message, query, rcode

from outgate.base.capacity import Caps
from outgate.policy.decision import refusal
from outgate.policy.model import Reason
from outgate.proxy.timeouts import Timeouts
from outgate.runtime.network.namespace import DEFAULT_POOL
from tests.lab import addresses
from tests.lab.cell_networks import captured_cell
from tests.lab.embedded import embedded_gateway
from tests.lab.waiting import wait_for

pytestmark = [pytest.mark.needs("ip", "nft", "curl"), pytest.mark.usefixtures("lab")]

ORIGIN = "version: 1\nallow: [origin.test]\n"
RAW = 'version: 1\nallow: [{host: raw.test, ports: ["1-65535"], handling: raw}]\n'


@pytest.fixture(scope="module")
def gate(shared_lab):
    # The default session allows the canary, so a cell that was taken for it would show.
    policy = "version: 1\nallow: [canary.test]"
    with embedded_gateway(shared_lab, policy, Timeouts(server_first=0.2)) as running:
        yield running
        assert not running.stderr


@pytest.fixture
def start(gate):
    with contextlib.ExitStack() as cells:
        yield lambda *args: cells.enter_context(captured_cell(gate, *args))


def greet_and_echo(sock):
    sock.sendall(b"hi")
    with contextlib.suppress(OSError):
        while data := sock.recv(100):
            sock.sendall(data)


@pytest.mark.parametrize("url", ["http://origin.test/", "https://origin.test/"])
def test_an_allowed_request_needs_no_proxy(start, url):
    cell = start(ORIGIN)
    assert cell.run("curl", "-sS", url).stdout == "hello"
    cell.wait_for_event(kind="connect", host="origin.test", via="capture", address=addresses.ORIGIN)
    cell.wait_for_event(kind="request", verdict="allow", path="/")
    assert not cell.events(verdict="deny")


def test_a_tunnel_shows_the_origins_certificate(start, ca):
    cell = start(ORIGIN + "handling: tunnel")
    done = cell.run("curl", "-sS", "--cacert", ca.path, "-o/dev/null", "https://origin.test/bytes/3000000")
    assert done.returncode == 0, done.stderr
    assert cell.wait_for_event(kind="end", handling="tunnel")["bytes_down"] > 3000000


def test_a_raw_server_may_speak_first(start, raw_origin):
    with start(RAW).connect("raw.test", raw_origin(greet_and_echo).port) as sock:
        assert sock.recv(2) == b"hi"


@pytest.mark.parametrize(
    "args",
    [
        ("http://canary.test/",),
        ("--http2-prior-knowledge", "http://canary.test/"),
        ("--http1.1", "https://canary.test/"),
        ("--http2", "https://canary.test/"),
        ("--http1.1", "-d", "x" * 100_000, "https://canary.test/"),
        ("--http2", "-d", "x" * 100_000, "https://canary.test/"),
        ("--proxy", "http://canary.test:80", "http://origin.test/"),
    ],
    ids=lambda args: " ".join(word[:30] for word in args),
)
def test_a_refusal_is_readable(start, canary, dns, args):
    cell = start(ORIGIN)
    done = cell.run("curl", "-sS", *args)
    assert done.returncode == 0, done.stderr
    problem = json.loads(done.stdout)
    assert (problem["status"], problem["reason"], problem["host"]) == (403, "host_not_allowed", "canary.test")
    assert [event["id"] for event in cell.events() if event["kind"] != "dns"] == [problem["event"]]
    assert not dns.names
    canary.assert_untouched()


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_second_refused_request_is_readable_too(start, version):
    cell = start(ORIGIN)
    done = cell.run("curl", "-sSI", version, "https://canary.test/a", "https://canary.test/b")
    assert done.stdout.lower().count("x-outgate-reason: host_not_allowed") == 2, done.stderr


@pytest.mark.parametrize(
    ("host", "port", "first", "reason"),
    [
        ("canary.test", 22, b"SSH-2.0-client\r\n", "host_not_allowed"),
        ("canary.test", 22, b"", "host_not_allowed"),
        ("origin.test", 443, b"SSH-2.0-client\r\n", "protocol_not_allowed"),
        ("raw.test", 9, b"", "upstream_error"),
    ],
)
def test_other_protocols_are_reset(start, host, port, first, reason):
    cell = start("version: 1\nallow: [origin.test, {host: raw.test, ports: [9], handling: raw}]")
    with pytest.raises(ConnectionResetError), cell.connect(host, port) as sock:
        sock.sendall(first)
        sock.recv(1)
    cell.wait_for_event(host=host, port=port, reason=reason)


@pytest.mark.parametrize(
    ("address", "reason"),
    [
        (addresses.CANARY, "host_not_allowed"),
        (addresses.PRIVATE, "private_address"),
        (addresses.GATEWAY_SIDE, "private_address"),
        ("198.18.7.7", "invalid_host"),
    ],
)
def test_an_allowed_name_opens_no_other_address(start, canary, private_canary, address, reason):
    done = start(ORIGIN).run("curl", "-sS", "--resolve", f"origin.test:443:{address}", "https://origin.test/")
    assert (json.loads(done.stdout)["reason"], json.loads(done.stdout)["host"]) == (reason, address)
    canary.assert_untouched()
    private_canary.assert_untouched()


def test_an_address_rule_opens_a_literal_but_never_the_pool(start, canary):
    policy = 'version: 1\nallow: ["203.0.113.0/24"]'
    assert start(policy).run("curl", "-sS", f"http://{addresses.ORIGIN}/").stdout == "hello"
    cell = start(policy, IPv4Network("203.0.113.0/24"))
    assert json.loads(cell.run("curl", "-sS", f"http://{addresses.CANARY}/").stdout)["status"] == 403
    canary.assert_untouched()


@pytest.mark.parametrize("handling", ["inspect", "tunnel"])
def test_sni_and_host_must_agree_with_the_address(start, origin, handling):
    cell = start(f"version: 1\nhandling: {handling}\nallow: [origin.test, dual.test]")
    with cell.connect("origin.test", 443) as sock, pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        ssl.create_default_context().wrap_socket(sock, server_hostname="dual.test")
    done = cell.run("curl", "-sS", "-H", "Host: dual.test", "http://origin.test/")
    assert json.loads(done.stdout)["reason"] == "host_mismatch"
    assert not origin.requests


def test_cells_have_their_own_policies_and_pools(start):
    one, other = start(ORIGIN), start("version: 1")
    assert one.address_of("origin.test") == other.address_of("canary.test")
    assert one.run("curl", "-sS", "http://origin.test/").stdout == "hello"
    assert json.loads(other.run("curl", "-sS", "http://origin.test/").stdout)["status"] == 403


@pytest.mark.parametrize("transport", [query.udp, query.tcp])
def test_every_name_resolves_whichever_server_is_asked(start, dns, transport):
    cell = start(ORIGIN)
    found = set()
    for name, verdict in (("origin.test", "allow"), ("secret.canary.test", "deny")):
        (answer,) = cell.ask(name, "A", addresses.DNS, transport).answer
        assert ip_address(answer[0].address) in DEFAULT_POOL
        assert answer[0].address == cell.address_of(name.upper())
        found.add(answer[0].address)
        assert cell.events(kind="dns", host=name)[0]["verdict"] == verdict
        for kind in ("AAAA", "HTTPS", "TXT"):
            reply = cell.ask(name, kind, addresses.CANARY, transport)
            assert (reply.rcode(), reply.answer) == (rcode.NOERROR, [])
    assert len(found) == 2
    assert not dns.names


def test_listed_types_go_upstream_and_invalid_names_do_not_exist(start, dns):
    dns.set("text.test", 'TXT "words"')
    cell = start("version: 1\nallow: [{host: text.test, dns_types: [TXT]}]")
    assert cell.ask("text.test", "TXT").answer[0][0].strings == (b"words",)
    assert cell.ask("a\\032b.test").rcode() == rcode.NXDOMAIN


def test_the_dns_limit_counts_unlisted_names_too(start):
    cell = start(ORIGIN + "limits: {dns: 2/hour}")
    codes = [cell.ask(name).rcode() for name in ("origin.test", "a.test", "origin.test", "b.test")]
    assert codes == [rcode.NOERROR] * 2 + [rcode.SERVFAIL] * 2


def test_refused_packets_are_recorded(start):
    cell = start(ORIGIN)
    with cell.connect("origin.test", 443, socket.SOCK_DGRAM) as sock:
        sock.send(b"quic")
    with cell.connect(addresses.CANARY, 0, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as ping:
        ping.send(b"\x08" + bytes(7))
    with pytest.raises(ConnectionRefusedError):
        cell.connect(addresses.CANARY_V6, 22)
    denied = {"kind": "connect", "verdict": "deny", "reason": "protocol_not_allowed"}
    cell.wait_for_event(**denied, protocol="udp", host="origin.test", port=443, address="198.18.0.1")
    cell.wait_for_event(**denied, protocol="icmp", address=addresses.CANARY)
    cell.wait_for_event(**denied, protocol="tcp", address=addresses.CANARY_V6, port=22)
    assert len(cell.events(**denied)) == 3


def test_a_flood_of_packets_is_counted_whole(gate, start):
    cell = start(ORIGIN)
    with cell.connect(addresses.CANARY, 443, socket.SOCK_DGRAM) as sock:

        def flood():  # on the gateway's loop, which so cannot read meanwhile
            for _ in range(5000):
                sock.send(b"x")
                with pytest.raises(ConnectionRefusedError):
                    sock.recv(1)

        gate.call(flood)
    gate.call(cell.capture.close)
    gate.call(gate.inner.recorder.flush)
    events = cell.events(reason="protocol_not_allowed")
    assert sum(event.get("count", 1) for event in events) == 5000
    assert len(events) < 30


@pytest.mark.parametrize("end", ["revoke", "close"])
def test_the_end_cuts_one_cell_and_no_other(gate, start, raw_origin, end):
    port = raw_origin(greet_and_echo).port
    cell, other = start(RAW), start(RAW)
    address = cell.address_of("raw.test")
    with cell.connect(address, port) as sock, other.connect("raw.test", port) as spared:
        assert sock.recv(2) == spared.recv(2) == b"hi"
        if end == "revoke":
            gate.call(cell.session.bar, refusal(Reason.NO_SESSION, "Revoked."))
            assert not cell.ask("raw.test").answer
        else:
            gate.call(cell.capture.close)
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
        with pytest.raises(ConnectionError), cell.connect(address, port) as again:
            again.recv(1)
        spared.sendall(b"on")
        assert spared.recv(2) == b"on"
    assert not cell.session.traffic


def test_one_cells_refused_connections_cannot_crowd_out_anothers(lab):
    with (
        embedded_gateway(lab, None, caps=Caps(connections=20)) as gate,
        captured_cell(gate, ORIGIN) as noisy,
        captured_cell(gate, ORIGIN) as quiet,
        contextlib.ExitStack() as held,
    ):
        waiting = held.enter_context(quiet.connect("canary.test", 80))
        quiet.wait_for_event(kind="connect")
        for _ in range(40):
            held.enter_context(noisy.connect(addresses.CANARY, 80))
        noisy.wait_for_event(reason="rate_limited")
        assert quiet.run("curl", "-sS", "http://origin.test/").stdout == "hello"
        waiting.sendall(b"GET / HTTP/1.1\r\nHost: canary.test\r\n\r\n")
        assert waiting.recv(12) == b"HTTP/1.1 403"
        for cell in (noisy, quiet):
            gate.call(cell.capture.close)
        wait_for(lambda: not gate.inner._path.proxy_server.connections, "the slots to be released")


def test_a_metadata_name_has_no_address(gate, start):
    """Asked of the responder directly, so that no packet holds the name."""
    cell = start('version: 1\nmode: dry-run\nallow: ["*"]')
    packet = message.make_query("metadata.google.internal", "A").to_wire()
    reply = gate.call(cell.capture._resolver._respond, packet, "192.0.0.2")
    assert message.from_wire(reply).rcode() == rcode.NXDOMAIN
    cell.wait_for_event(kind="dns", reason="metadata_address")


def test_a_cell_cannot_have_certificates_made_without_end(start, monkeypatch):
    monkeypatch.setattr("outgate.proxy.listener.transparent._HANDSHAKES_AT_ONCE", 2)
    monkeypatch.setattr("outgate.proxy.listener.transparent._HANDSHAKES_A_SECOND", 0)
    noisy, quiet = start(ORIGIN), start(ORIGIN)

    def status(cell, name):
        return cell.run("curl", "-so", "/dev/null", "-w", "%{http_code}", f"https://{name}.test/").stdout

    assert [status(noisy, name) for name in ("a", "b", "c", "origin")] == ["403", "403", "000", "200"]
    assert len(noisy.events(kind="connect", verdict="deny")) == 3
    assert status(quiet, "c") == "403"
