"""The cap on clients' connections, and the share of those that have shown no session."""

import contextlib
import resource

import pytest

from outgate.base.capacity import Caps
from outgate.base.net import reset_on_close
from outgate.proxy.client.slots import within_descriptor_limit
from outgate.proxy.timeouts import Timeouts
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import head, reach, read_reply, read_rest
from tests.lab.waiting import wait_for
from tests.proxy.listener.test_socks import ANONYMOUS, new_session, reply, request, told

POLICY = "version: 1\nallow: [origin.test, {host: dual.test, handling: raw}]"
GET = head("GET", "http://origin.test/", "Host: origin.test")


@pytest.fixture
def gate(lab):
    with embedded_gateway(lab, POLICY, Timeouts(opening=3600), caps=Caps(connections=4)) as running:
        yield running


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def settles_at(gate, count):
    wait_for(lambda: gate.inner._path.proxy_server.connections == count, f"{count} connections")


def test_a_full_gateway_refuses_and_counts_without_flooding(gate, keep, monkeypatch):
    proxy_server, held = gate.inner._path.proxy_server, []
    for host in ("origin.test:80", "dual.test:80") * 2:  # no one session may fill the gateway
        _, token = new_session(gate, POLICY)
        held.append(keep(gate.connect()))
        held[-1].sendall(head("CONNECT", host, f"Proxy-Authorization: Bearer {token}"))
        assert read_reply(held[-1]).status == 200
    assert proxy_server.capacity == proxy_server.connections == 4
    # A client is answered in its own protocol only if it speaks in time and gets an overflow slot.
    monkeypatch.setattr("outgate.proxy.listener.server._FIRST_BYTE_SECONDS", 3600)
    for method in ("CONNECT", "GET") * 20:
        answer = reach(gate, method, "origin.test:80")
        assert (answer.status, answer.problem["reason"], answer.problem["retry"]) == (
            503,
            "rate_limited",
            True,
        )
        assert answer.headers["retry-after"] == "1"
        wait_for(lambda: not proxy_server._overflow_slots.slots, "the overflow slots to clear")
    assert told(gate, ANONYMOUS + request(b"origin.test")) == b"\5\0" + reply(1)
    monkeypatch.setattr("outgate.proxy.listener.server._FIRST_BYTE_SECONDS", 0.05)
    for silent in [keep(gate.connect()) for _ in range(50)]:
        assert read_reply(silent).status == 503
    for sock in held:
        reset_on_close(sock)  # a tunnel outlives a mere half-close
        sock.close()
    settles_at(gate, 0)
    assert reach(gate, "GET", "origin.test").status == 200
    gate.stop()
    counts = [event["count"] for event in gate.events(reason="rate_limited")]
    assert sum(counts) == 91 and len(counts) < 6


def test_refused_clients_that_linger_cannot_fill_the_slots(gate, keep):
    for _ in range(12):
        refused = keep(gate.connect())
        refused.sendall(head("CONNECT", "canary.test:443"))
        assert read_reply(refused).status == 403
    assert reach(gate, "GET", "origin.test").status == 200


@pytest.mark.parametrize("sniffed", [b"", b"CONNECT ", b"\5", b"GET http://origin.test/ HTTP/1.1\r\n"])
def test_unauthenticated_clients_are_evicted_and_those_with_a_session_stay(gate, keep, sniffed):
    known = keep(gate.connect())
    known.sendall(GET)
    assert read_reply(known).status == 200
    unauthenticated = []
    for _ in range(10):
        unauthenticated.append(keep(gate.connect()))
        unauthenticated[-1].sendall(sniffed)
    for evicted in unauthenticated[:-2]:
        read_rest(evicted)  # returns once the gateway has closed it
    settles_at(gate, 3)
    assert reach(gate, "CONNECT", "origin.test:80").status == 200
    known.sendall(GET)
    assert read_reply(known).status == 200
    assert "oldest was closed" in gate.wait_for_event(reason="rate_limited")["detail"]


@pytest.mark.parametrize(("descriptors", "capacity"), [(256, 64), (1024, 256), (1 << 20, 20_000)])
def test_the_cap_fits_the_descriptors(monkeypatch, descriptors, capacity):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (descriptors, descriptors))
    assert within_descriptor_limit(20_000) == capacity
