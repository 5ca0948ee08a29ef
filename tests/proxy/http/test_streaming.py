"""Bodies flow as they come, and silence is borne up to its limit."""

import socket
import threading
import time

import pytest

from outgate.proxy.timeouts import Timeouts
from tests.lab.http1_peer import (
    answering_once,
    ask,
    chunk,
    inspecting,
    read_exactly,
    read_message,
    read_to_end,
    request,
    tunnel,
)
from tests.lab.http2_peer import http2_client, http2_origin
from tests.lab.pages import content
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for

FIRST, LAST = b"data: first\n\n", b"data: last\n\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
def gate(lab):
    with inspecting(lab) as running:
        yield running


def test_events_are_not_buffered(gate, origin):
    with tunnel(gate, "origin.test", 443, tls=True) as sock, http2_client(gate) as client:
        sock.sendall(request("GET", "/sse", host="origin.test"))
        read_head(sock)
        assert read_exactly(sock, len(chunk(FIRST))) == chunk(FIRST)
        id = client.request("GET", "/sse")
        client.until(lambda: client.streams[id].body == FIRST)
        origin.release()
        assert read_exactly(sock, len(chunk(LAST)) + 5) == chunk(LAST) + chunk(b"")
        assert client.outcome(id).body == FIRST + LAST


def test_http1_bodies_flow_both_ways_at_once(gate, raw_origin):
    def echo(sock):
        answering_once(CHUNKED)(sock)
        while data := sock.recv(100):
            sock.sendall(data)

    with tunnel(gate, "raw.test", raw_origin(echo).port) as sock:
        sock.sendall(request("POST", "/", "Transfer-Encoding: chunked"))
        read_head(sock)
        for piece in (b"a", b"b", b""):
            sock.sendall(chunk(piece))
            assert read_exactly(sock, len(chunk(piece))) == chunk(piece)


def test_http2_bodies_flow_both_ways_at_once(gate, raw_origin):
    def echo(peer):
        peer.head_of(1)
        peer.head(1, (":status", "200"))
        peer.until(lambda: peer.streams[1].body)
        peer.data(1, b"pong")
        peer.data(1, peer.outcome(1).body, end=True)

    with http2_client(gate, "raw.test", http2_origin(raw_origin, echo).port) as client:
        client.head_of(id := client.request("POST", end=False))
        client.data(id, b"ping")
        client.until(lambda: client.streams[id].body == b"pong")
        client.data(id, b"!", end=True)
        assert client.outcome(id).body == b"pongping!"


def test_a_last_response_is_whole_though_the_client_sends_more(gate):
    with tunnel(gate, "origin.test", 80) as sock:
        sock.sendall(request("GET", "/bytes/300000", "Connection: close", host="origin.test"))
        gate.end_of(gate.wait_for_event(kind="request"))
        sock.sendall(b"\r\n")
        assert read_message(sock).body == content(300_000)


def test_silence_may_outlast_every_other_limit(lab, origin):
    short = Timeouts(opening=2, decision=2, dial=2, idle=0.2, half_closed=0.2, sweep=0.02)
    with (
        inspecting(lab, timeouts=short) as gate,
        gate.connect() as sock,
        http2_client(gate) as client,
    ):
        sock.sendall(request("GET", "http://origin.test/hold", host=None))
        id = client.request("GET", "/sse")
        with gate.connect() as silent:  # its end shows that the limits have passed
            read_to_end(silent)
        origin.release()
        assert read_message(sock).body == b"released"
        assert client.outcome(id).body == FIRST + LAST


def test_silence_is_cut_at_its_limit(lab, origin):
    with inspecting(lab, timeouts=Timeouts(silence=1, sweep=0.02)) as gate, gate.connect() as sock:
        sock.sendall(request("GET", "http://origin.test/hold", host=None))
        with http2_client(gate) as client:
            assert not client.ask("GET", "/sse").ended
        response = read_message(sock)
        assert (response.status, response.reason) == (504, "upstream_error")
        assert gate.end_of(gate.wait_for_event(kind="request", path="/hold"))["status"] == 504


def test_a_trickle_is_not_silence(lab, raw_origin):
    def trickle(sock):
        answering_once(CHUNKED)(sock)
        for _ in range(75):
            sock.sendall(chunk(b"."))
            time.sleep(0.02)
        sock.sendall(chunk(b""))

    with (
        inspecting(lab, timeouts=Timeouts(silence=1, sweep=0.02)) as gate,
        tunnel(gate, "raw.test", raw_origin(trickle).port) as sock,
    ):
        assert ask(sock, request()).body == b"." * 75


def test_a_client_that_may_have_left_frees_its_origin_sooner(lab, raw_origin):
    freed = threading.Event()

    def handler(sock):
        read_to_end(sock)
        freed.set()

    origin = raw_origin(handler)
    with (
        inspecting(lab, timeouts=Timeouts(half_closed=0.1, sweep=0.02)) as gate,
        tunnel(gate, "raw.test", origin.port) as sock,
    ):
        sock.sendall(request())
        wait_for(lambda: origin.connections, "the request to set out")
        sock.shutdown(socket.SHUT_WR)
        assert freed.wait(DEADLINE)


def test_idle_and_unfinished_connections_are_closed(lab, origin):
    with (
        inspecting(lab, timeouts=Timeouts(idle=0.2, sweep=0.02)) as gate,
        gate.connect() as sock,
        http2_client(gate) as client,
    ):
        assert client.ask().status == 200
        assert ask(sock, request("GET", "http://origin.test/", host=None) + b"GET /never").status == 200
        assert read_to_end(sock) == b""
        client.until_closed()
        assert client.goaway == 0
