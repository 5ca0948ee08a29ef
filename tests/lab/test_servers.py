"""The lab's servers, reached directly: a test through the gateway means little unless these hold."""

import socket
import ssl

import httpx
import pytest
from dns import flags, message, query, rcode

from tests.lab import addresses
from tests.lab.pages import content
from tests.lab.raw import read_head
from tests.lab.websocket_peer import connect


def ask(name, kind="A", send=query.udp):
    return send(message.make_query(name, kind), addresses.DNS, timeout=30)


def answers(response):
    return [record.to_text() for records in response.answer for record in records]


@pytest.mark.parametrize("host", ["origin.test", "v6.test", addresses.ORIGIN])
@pytest.mark.parametrize("version", ["1.1", "2"])
def test_the_origin_records_a_request_as_it_was_sent(origin, ca, host, version):
    with httpx.Client(verify=ca.client_context(), http2=version == "2", timeout=30) as client:
        assert client.post(f"https://{host}/echo?a=%2f", content=b"hi").content == b"hi"
        assert client.get(f"https://{host}/bytes/200000").content == content(200000)
    request = origin.requests[0]
    assert (request.method, request.target, request.body) == ("POST", "/echo?a=%2f", b"hi")
    assert request.version == version
    assert len(origin.connections) == 1


def test_the_origin_closes_what_its_client_has_closed(origin):
    """Otherwise descriptors would pile up in pytest, beyond the numbers that `select` accepts."""
    with socket.create_connection((addresses.ORIGIN, 80), 30) as sock:
        sock.shutdown(socket.SHUT_WR)
        assert sock.recv(1) == b""


def test_the_origin_holds_an_event_until_released(origin):
    with httpx.stream("GET", "http://origin.test/sse", timeout=30) as response:
        pieces = response.iter_raw()
        assert next(pieces) == b"data: first\n\n"
        origin.release()
        assert list(pieces) == [b"data: last\n\n"]


def test_the_origin_echoes_websocket_messages(origin, ca):
    with connect("wss://origin.test/ws", ssl=ca.client_context()) as websocket:
        for sent in ("text", b"\xff"):
            websocket.send(sent)
            assert websocket.recv(30) == sent


@pytest.mark.parametrize(
    ("name", "fault"),
    [("untrusted.test", "issuer"), ("expired.test", "expired"), ("wrong-name.test", "mismatch")],
)
def test_each_bad_certificate_has_its_own_fault(ca, name, fault):
    with (
        socket.create_connection((name, 443)) as sock,
        pytest.raises(ssl.SSLCertVerificationError, match=fault),
    ):
        ca.client_context().wrap_socket(sock, server_hostname=name)


def test_dns_answers_a_sequence_and_records_the_queries(dns):
    dns.sequence("moving.test", [addresses.ORIGIN], [addresses.PRIVATE])
    assert answers(ask("moving.test", "AAAA")) == []
    assert answers(ask("moving.test")) == [addresses.ORIGIN]
    assert answers(ask("moving.test")) == answers(ask("MOVING.test", send=query.tcp)) == [addresses.PRIVATE]
    assert dns.names == {"moving.test"}
    assert [asked.transport for asked in dns.queries] == ["udp", "udp", "udp", "tcp"]


def test_dns_follows_aliases_truncates_and_fails(dns):
    dns.set("alias.test", "CNAME origin.test.")
    dns.set("big.test", *(f"203.0.113.{n}" for n in range(100)))
    dns.fail("broken.test")
    assert answers(ask("alias.test")) == ["origin.test.", addresses.ORIGIN]
    assert ask("big.test").flags & flags.TC
    assert len(answers(ask("big.test", send=query.tcp))) == 100
    assert ask("broken.test").rcode() == rcode.SERVFAIL
    assert ask("unknown.test").rcode() == rcode.NXDOMAIN


@pytest.mark.parametrize("name", ["canary", "private_canary", "link_local_canary"])
def test_a_canary_notices_a_connection(lab, name):
    canary = getattr(lab, name)
    canary.assert_untouched()
    assert httpx.get(f"http://{canary.address}/", timeout=30).text == "canary"
    with pytest.raises(AssertionError, match="was reached"):
        canary.assert_untouched()


def test_one_address_refuses_and_one_is_silent(lab):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((addresses.CLOSED, 80), 30)
    with pytest.raises(TimeoutError):
        socket.create_connection((addresses.SILENT, 80), 0.1)


def test_a_raw_origin_speaks_tls_and_reports_its_handlers_failure(raw_origin, ca):
    def handler(sock):
        assert read_head(sock) == b"expected\r\n\r\n"

    server = raw_origin(handler, tls=True)
    plain = socket.create_connection(("raw.test", server.port), 30)
    with ca.client_context().wrap_socket(plain, server_hostname="raw.test") as sock:
        sock.sendall(b"surprise\r\n\r\n")
        assert sock.recv(1) == b""
    with pytest.raises(AssertionError, match="surprise"):
        server.close()
