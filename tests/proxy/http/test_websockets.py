"""Only a true WebSocket handshake turns an inspected connection into a stream of bytes."""

import queue
import socket
import ssl

import pytest
from websockets.exceptions import ConnectionClosedError

from outgate.proxy.timeouts import Timeouts
from tests.lab.http1_peer import (
    OK,
    SWITCHING,
    UPGRADE,
    answering,
    answering_once,
    ask,
    inspecting,
    read_exactly,
    read_message,
    read_to_end,
    request,
    reset,
    tunnel,
)
from tests.lab.http2_peer import http2_client
from tests.lab.pages import content
from tests.lab.waiting import DEADLINE
from tests.lab.websocket_peer import connect


@pytest.fixture
def gate(lab):
    with inspecting(lab) as running:
        yield running


@pytest.fixture
def websocket(gate):
    def open(scheme):
        context = ssl.create_default_context(cafile=gate.ca_path) if scheme == "wss" else None
        url = f"{scheme}://origin.test/ws"
        return connect(url, proxy=gate.proxy_url, ssl=context, max_size=None, compression=None)

    return open


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_messages_and_the_close_pass(gate, websocket, scheme):
    with websocket(scheme) as peer:
        for message in ("text", content(5_000_000), b""):
            peer.send(message)
            assert peer.recv(DEADLINE) == message
    assert peer.close_code == 1000
    end = gate.end_of(gate.wait_for_event(kind="request"))
    assert end["status"] == 101
    assert 5_000_000 < end["bytes_up"] < 5_001_000 and 5_000_000 < end["bytes_down"] < 5_001_000


def test_a_policy_change_cuts_it(gate, websocket):
    with websocket("wss") as peer:
        gate.policy_path.write_text("version: 1\nallow: [{host: origin.test, methods: [GET]}]")
        gate.call(gate.inner.reload)
        with pytest.raises(ConnectionClosedError):
            peer.recv(DEADLINE)
    assert gate.end_of(gate.wait_for_event(kind="request", verdict="allow"))["reason"]


def test_bytes_right_behind_both_heads_and_half_close_pass(gate, raw_origin):
    def handler(sock):
        answering_once(SWITCHING + b"first")(sock)
        sock.sendall(read_to_end(sock))

    with tunnel(gate, "raw.test", raw_origin(handler).port) as sock:
        assert ask(sock, UPGRADE + b"early").status == 101
        assert read_exactly(sock, 5) == b"first"
        sock.sendall(b" late")
        sock.shutdown(socket.SHUT_WR)
        assert read_to_end(sock) == b"early late"


def test_the_last_message_survives_the_origins_reset(gate, raw_origin):
    def handler(sock):
        answering_once(SWITCHING)(sock)
        sock.recv(1)
        sock.sendall(b"goodbye")
        reset(sock)

    with tunnel(gate, "raw.test", raw_origin(handler).port) as sock:
        ask(sock, UPGRADE)
        sock.sendall(b"x")
        assert read_to_end(sock) == b"goodbye"


def test_a_client_cannot_keep_one_that_the_origin_has_closed(lab, raw_origin):
    with (
        inspecting(lab, timeouts=Timeouts(half_closed=0.1, sweep=0.02)) as gate,
        tunnel(gate, "raw.test", raw_origin(answering_once(SWITCHING)).port) as sock,
    ):
        ask(sock, UPGRADE)
        assert gate.end_of(gate.wait_for_event(kind="request"))["status"] == 101


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        (request(), SWITCHING),
        (UPGRADE, SWITCHING.replace(b"websocket", b"h2c")),
        (UPGRADE, SWITCHING.replace(b"s3pP", b"AAAA")),
        (UPGRADE, b"HTTP/1.1 101 Switching\r\n\r\n"),
    ],
)
def test_any_other_101_is_refused(gate, raw_origin, asked, answered):
    after = queue.Queue()

    def handler(sock):
        answering_once(answered + b"inside")(sock)
        after.put(read_to_end(sock))

    with tunnel(gate, "raw.test", raw_origin(handler).port) as sock:
        assert ask(sock, asked + b"SSH-2.0-client\r\n\r\n").reason == "protocol_not_allowed"
        assert b"inside" not in read_to_end(sock)
    assert after.get(timeout=DEADLINE) == b""


def test_a_101_for_an_http2_client_is_refused(gate, raw_origin):
    with http2_client(gate, "raw.test", raw_origin(answering(SWITCHING), tls=True).port) as client:
        assert client.ask().reason == "protocol_not_allowed"
        assert client.ask("GET", "/", ("upgrade", "websocket")).reason == "invalid_request"


def test_after_a_declined_upgrade_requests_are_still_judged(gate, raw_origin):
    seen = []
    with tunnel(gate, "raw.test", raw_origin(answering(OK, seen)).port) as sock:
        assert ask(sock, UPGRADE + request(host="canary.test")).status == 200
        assert read_message(sock).reason == "host_mismatch"
    assert len(seen) == 1
