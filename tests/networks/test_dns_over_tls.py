import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.rrset
import pytest

from outgate.resolver import upstream as over_tls
from outgate.resolver.name_servers import name_servers
from tests.lab import addresses as at
from tests.lab import middleboxes
from tests.lab.proxy_client import reach, read_exactly, read_rest
from tests.lab.waiting import DEADLINE

RULES = "[origin.test, dual.test, '*.many.test']"


def read_query(sock):
    length = read_exactly(sock, 2)
    if not length:
        raise ConnectionResetError
    return dns.message.from_wire(read_exactly(sock, int.from_bytes(length)))


def answer(sock, query):
    response = dns.message.make_response(query)
    if query.question[0].rdtype == 1:
        response.answer.append(dns.rrset.from_text(query.question[0].name, 60, "IN", "A", at.ORIGIN))
    sock.sendall(response.to_wire(prepend_length=True))


@pytest.fixture
def over(gate_with, raw_origin):
    """A gateway whose upstream is this handler. It is at the address of the lab's plain DNS server."""

    def start(handler, holds="dns.test", name="dns.test"):
        server = raw_origin(handler, tls=holds, address=at.DNS)
        servers = name_servers([f"tls://{at.DNS}:{server.port}#{name}"])
        return gate_with("", RULES, upstream_dns=servers), server

    return start


@pytest.mark.needs("haproxy")
def test_serve_asks_a_real_tls_server(gateway, ca, dns, origin):
    settings = f"listen dot\n bind 127.0.0.53:853 ssl crt {ca.issue('dns.test')}\n server dns {at.DNS}:53"
    with middleboxes.haproxy(settings, "127.0.0.53", 853):
        gate = gateway(f"version: 1\nallow: {RULES}", "--upstream-dns", "tls://127.0.0.53#dns.test")
        assert [reach(gate, "GET", host).body for host in ("origin.test", "dual.test")] == [b"hello"] * 2
    assert {query.transport for query in dns.queries} == {"tcp"}


def test_one_connection_carries_answers_in_any_order(over, origin, monkeypatch):
    def in_pairs_reversed(sock):
        while True:
            for query in reversed([read_query(sock), read_query(sock)]):
                answer(sock, query)

    monkeypatch.setattr(over_tls, "_STALL_SECONDS", 600)
    gate, server = over(in_pairs_reversed)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda number: reach(gate, "GET", f"n{number}.many.test"), range(12)))
    assert [reply.body for reply in replies] == [b"hello"] * 12
    assert len(server.connections) == 1


def test_a_kept_connection_that_ends_is_replaced(over, origin):
    def until_dual(sock):
        first = len(server.connections) == 1
        while (query := read_query(sock)).question[0].name.labels[0] != b"dual" or not first:
            answer(sock, query)
        sock.shutdown(socket.SHUT_RDWR)

    gate, server = over(until_dual)
    assert [reach(gate, "GET", host).body for host in ("origin.test", "dual.test")] == [b"hello"] * 2
    assert len(server.connections) > 1


@pytest.mark.parametrize("holds", ["untrusted.test", "expired.test", "wrong-name.test"])
def test_a_bad_certificate_gets_no_query_and_there_is_no_fall_back(over, dns, holds):
    heard = []
    gate, _ = over(lambda sock: heard.append(sock.recv(1)), holds, holds)
    assert "certificate is not trusted" in reach(gate, "GET", "origin.test").problem["detail"]
    assert not any(heard) and not dns.queries


def test_a_silent_connection_is_given_up(over, dns, monkeypatch):
    monkeypatch.setattr(over_tls, "_STALL_SECONDS", 0.2)
    gate, _ = over(read_rest)
    assert "could not be reached" in reach(gate, "GET", "origin.test").problem["detail"]
    assert not dns.queries


async def test_a_query_outlives_a_connection_that_another_name_has_stalled(raw_origin, ca, monkeypatch):
    def stalled_at_first(sock):
        query = read_query(sock)
        if query.question[0].name.labels[0] == b"slow":
            stalled.set()
            read_query(sock)
            sock.shutdown(socket.SHUT_RDWR)
        else:
            answer(sock, query)

    monkeypatch.setattr(over_tls, "_STALL_SECONDS", 600)
    stalled, server = threading.Event(), raw_origin(stalled_at_first, tls="dns.test", address=at.DNS)
    [upstream] = name_servers([f"tls://{at.DNS}:{server.port}#dns.test"])
    channel = over_tls.TlsChannel(upstream, ca.client_context())
    slow = asyncio.create_task(channel.exchange(dns.message.make_query("slow.test", "A").to_wire()))
    assert await asyncio.to_thread(stalled.wait, DEADLINE)
    try:
        reply = await channel.exchange(dns.message.make_query("origin.test", "A").to_wire())
    finally:
        channel.close()
        await asyncio.gather(slow, return_exceptions=True)
    assert dns.message.from_wire(reply).answer[0][0].address == at.ORIGIN
