"""Plain proxy connections between their requests."""

import contextlib

import pytest

from outgate.base.capacity import Caps
from tests.control.calling import POLICY, create
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import head, read_reply, read_rest
from tests.lab.waiting import wait_for

SHARE = 4


@pytest.fixture
def gate(lab):
    with embedded_gateway(lab, None, caps=Caps(connections=2 * SHARE)) as running:
        yield running


@pytest.fixture
def connect(gate):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(gate.connect())


def get(sock, session, host="origin.test"):
    credentials = f"Proxy-Authorization: Bearer {session['token']}"
    sock.sendall(head("GET", f"http://{host}/", f"Host: {host}", credentials))
    return read_reply(sock).status


@pytest.mark.parametrize(("host", "status"), [("origin.test", 200), ("other.test", 403)])
def test_idle_connections_take_at_most_their_familys_share(gate, connect, host, status):
    noisy = create(gate)
    child = create(gate, parent=noisy["id"])
    kept = [connect() for _ in range(SHARE)]
    assert [get(sock, noisy, host) for sock in kept] == [status] * SHARE
    for session in (noisy, child) * SHARE:
        assert get(extra := connect(), session) == 429
        assert read_rest(extra) == b""
    assert get(connect(), create(gate)) == 200
    assert [get(sock, noisy) for sock in kept] == [200] * SHARE

    for sock in kept:
        sock.close()
    wait_for(lambda: gate.inner._path.proxy_server.connections == 1, "them to close")
    assert [get(connect(), noisy) for _ in range(SHARE)] == [200] * SHARE


def test_a_wrong_token_does_not_free_a_connection_from_its_share(gate, connect):
    session = create(gate)
    for _ in range(SHARE):
        assert [get(sock := connect(), session), get(sock, {"token": "wrong"})] == [200, 407]
    assert get(connect(), session) == 429


def test_an_idle_connection_is_no_request_under_way(gate, connect):
    session = create(gate, policy=POLICY + "limits: {connections: 1}")
    assert [get(connect(), session) for _ in range(2)] == [200, 200]


def test_a_revocation_closes_idle_connections_and_an_update_does_not(gate, connect):
    parent, other = create(gate), create(gate)
    child = create(gate, parent=parent["id"])
    socks = [connect() for _ in range(3)]
    for _ in range(2):
        assert list(map(get, socks, (parent, child, other))) == [200] * 3
        assert gate.api("PUT", f"/v1/sessions/{parent['id']}/policy", json={"policy": POLICY}).is_success
    assert gate.api("DELETE", f"/v1/sessions/{parent['id']}").is_success
    assert [read_rest(sock) for sock in socks[:2]] == [b"", b""]
    assert get(socks[2], other) == 200
