"""How long the proxy and the API wait for a peer."""

import asyncio
import contextlib
import ipaddress
import socket
import threading
from http.client import IncompleteRead

from outgate.config.loader import load_config
from outgate.control import connections
from outgate.proxy.listener import preamble
from outgate.proxy.timeouts import Timeouts
from outgate.resolver.lookup import Lookups
from tests.lab import addresses as at
from tests.lab.http1_peer import OK, POLICY, answering, ask, read_message, read_to_end, request, tunnel
from tests.lab.proxy_client import head
from tests.lab.waiting import DEADLINE, wait_for
from tests.limits.clock import held_gateway
from tests.limits.proxy import answer_to
from tests.limits.rows import Refused, timed

GET = head("GET", "http://origin.test/")
MCP = "version: 1\nallow: [{host: raw.test, ports: ['1-65535'], tools: [search]}]"


def answer_or_end(sock, data=b""):
    try:
        answer_to(sock, data)
    except (IncompleteRead, ConnectionError):
        raise Refused("closed") from None


def seated(gate):
    sock = gate.connect()
    wait_for(lambda: gate.inner._path.proxy_server.connections, "the proxy to take it")
    return sock


class SlowOrigin:
    """A handler that reads a request, and answers when it is let."""

    def __init__(self):
        self.asked, self.may_answer = threading.Event(), threading.Event()

    def __call__(self, sock):
        read_message(sock)
        self.asked.set()
        self.may_answer.wait(DEADLINE)
        sock.sendall(OK)

    def answer_after(self, seconds, gate, sock):
        assert self.asked.wait(DEADLINE)
        gate.let_pass(seconds)
        self.may_answer.set()
        answer_or_end(sock)


@timed("each of a client's CONNECT, hello, handshake and first request", Timeouts.opening, says="closed")
def _(seconds, lab, origin):
    with held_gateway(lab, POLICY) as gate, seated(gate) as sock:
        sock.sendall(b"C")
        gate.let_pass(seconds)
        with contextlib.suppress(ConnectionError):
            sock.sendall(head("CONNECT", "origin.test:80")[1:])
        try:
            assert read_message(sock, body=False).status == 200
        except (IncompleteRead, ConnectionError):
            raise Refused("closed") from None


@timed("the arrival of a PROXY header", preamble._HEADER_SECONDS, says="closed")
def _(seconds, lab, origin, tmp_path):
    (tmp_path / "config.yaml").write_text("version: 1\nproxy_protocol_from: [127.0.0.1]")
    with held_gateway(lab, POLICY, config=load_config(tmp_path / "config.yaml")) as gate:
        sock = seated(gate)
        gate.let_pass(seconds)
        answer_or_end(sock, b"PROXY TCP4 127.0.0.1 127.0.0.1 40000 8080\r\n" + GET)


@timed("a decision, with its lookup", Timeouts.decision, says="^503 .*too long")
def _(seconds, lab, origin, monkeypatch):
    asked, found = threading.Event(), asyncio.Event()

    async def addresses(*_):
        asked.set()
        await found.wait()
        return (ipaddress.ip_address(at.ORIGIN),)

    monkeypatch.setattr(Lookups, "addresses", addresses)
    with held_gateway(lab, POLICY) as gate, gate.connect() as sock:
        sock.sendall(GET)
        assert asked.wait(DEADLINE)
        gate.let_pass(seconds)
        gate.call(found.set)
        answer_or_end(sock)


@timed("each of an origin's TCP connection and TLS handshake", Timeouts.dial, says="^504 .*in time")
def _(seconds, lab, raw_origin, ca):
    greeted, may_answer = threading.Event(), threading.Event()

    def handler(sock):
        sock.recv(1, socket.MSG_PEEK)
        greeted.set()
        may_answer.wait(DEADLINE)
        with ca.server_context("raw.test").wrap_socket(sock, server_side=True) as secured:
            answering()(secured)

    with held_gateway(lab, POLICY) as gate, gate.connect() as sock:
        sock.sendall(head("GET", f"https://raw.test:{raw_origin(handler).port}/"))
        assert greeted.wait(DEADLINE)
        gate.let_pass(seconds)
        may_answer.set()
        answer_or_end(sock)


@timed("the wait between requests", Timeouts.idle, says="closed")
def _(seconds, lab, origin):
    with held_gateway(lab, POLICY) as gate, gate.connect() as sock:
        assert ask(sock, GET).status == 200
        gate.let_pass(seconds)
        answer_or_end(sock, GET)


@timed("idle time in a tunnel, request or WebSocket", Timeouts.silence, says="^504 .*for 3600 s")
def _(seconds, lab, raw_origin):
    port = raw_origin(slow := SlowOrigin()).port
    with held_gateway(lab, POLICY) as gate, tunnel(gate, "raw.test", port) as sock:
        sock.sendall(request())
        slow.answer_after(seconds, gate, sock)


@timed("idle time after a half-close", Timeouts.half_closed, says="closed")
def _(seconds, lab, raw_origin):
    finished, may_answer = threading.Event(), threading.Event()

    def handler(sock):
        read_to_end(sock)
        finished.set()
        may_answer.wait(DEADLINE)
        sock.sendall(OK)

    policy = "version: 1\nallow: [{host: raw.test, ports: ['1-65535'], handling: raw}]"
    with held_gateway(lab, policy) as gate, tunnel(gate, "raw.test", raw_origin(handler).port) as sock:
        sock.shutdown(socket.SHUT_WR)
        assert finished.wait(DEADLINE)
        gate.let_pass(seconds)
        may_answer.set()
        answer_or_end(sock)


@timed("the arrival of a held body", Timeouts.body, says="^408 ")
def _(seconds, lab, raw_origin):
    body = b'{"jsonrpc": "2.0", "method": "ping"}'
    fields = "Content-Type: application/json", f"Content-Length: {len(body)}", "Expect: 100-continue"
    with held_gateway(lab, MCP) as gate, tunnel(gate, "raw.test", raw_origin(answering()).port) as sock:
        assert ask(sock, request("POST", "/", *fields)).status == 100
        gate.let_pass(seconds)
        answer_or_end(sock, body)


@timed("the time for a call", connections.IDLE_SECONDS, connections.CALL_SECONDS, says="closed")
def _(seconds, lab):
    call = request("GET", "/healthz", host="127.0.0.1")
    with held_gateway(lab, POLICY) as gate:
        sock = socket.create_connection(("127.0.0.1", gate.inner.admin.port), DEADLINE)
        assert ask(sock, call).status == 200
        gate.let_pass(seconds)
        answer_or_end(sock, call)
