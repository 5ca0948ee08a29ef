"""One gateway of two workers acts as one. The cases share it, and each has a session of its own."""

import base64
import contextlib
import os
import socket
import ssl
from pathlib import Path

import dns.message
import dns.query
import pytest

from outgate.base.gateway_registry import running_gateways
from outgate.base.state_dir import StateDir
from tests.gateway.workers.processes import metric, new_session, only, pids, status
from tests.lab import addresses
from tests.lab.proxy_client import head, reach, read_reply
from tests.lab.waiting import wait_for

POLICY = "version: 1\nallow: [origin.test]\n"
RESOLVER = "127.0.0.1:20953"
CONFIG = """\
version: 1
workers: 2
caps: {{connections: 8}}
findings: {{denial_burst: {{denials: 6}}, dns_tunnelling: {{names: 4, characters: 100}}}}
listen_tls: {{listen: "127.0.0.1:0", certificate: {pem}, key: {pem}}}
"""


@pytest.fixture(scope="module")
def shared(shared_lab, tmp_path_factory):
    config = tmp_path_factory.mktemp("workers") / "config.yaml"
    config.write_text(CONFIG.format(pem=shared_lab.ca.issue("127.0.0.1")))
    upstreams = "--upstream-dns", RESOLVER, "--upstream-dns", addresses.DNS  # itself first
    running = shared_lab.gateway(POLICY, "--config", config, "--dns", RESOLVER, *upstreams)
    yield running
    running.stop()


@pytest.fixture
def gate(shared, lab):
    wait_for_open(shared, 0)
    return shared


def tunnel(gate, index, *headers):
    """An open connection, and the status that its CONNECT got."""
    with only(gate, index):
        sock = gate.connect()
        sock.sendall(head("CONNECT", "origin.test:443", *headers))
        if (code := read_reply(sock).status) == 200:  # or the gateway would soon tire of its silence
            trust = ssl.create_default_context(cafile=gate.ca_path)
            sock = trust.wrap_socket(sock, server_hostname="origin.test")
            sock.sendall(head("GET", "/", "Host: origin.test"))
            read_reply(sock)
        return sock, code


def wait_for_open(gate, count):
    """A worker that is slow to answer a scrape is given with its last figures."""
    wait_for(lambda: metric(gate, "outgate_open_connections") == count, f"{count} open connections")


def test_each_worker_serves_every_listener_and_writes_its_own_stream(gate, ca):
    earlier = len(gate.events(kind="dns", by=None))
    (listed,) = running_gateways(StateDir(gate.state_dir))
    for index in (0, 1):
        with only(gate, index):
            query = dns.message.make_query("origin.test", "A")
            for ask in (dns.query.udp, dns.query.tcp):
                assert ask(query, "127.0.0.1", 30, gate.dns.port).answer[0][0].address == addresses.ORIGIN
            plain = socket.create_connection(("127.0.0.1", listed.tls_proxy.port), 30)
            trust = ssl.create_default_context(cafile=ca.path)
            with trust.wrap_socket(plain, server_hostname="127.0.0.1") as sock:
                sock.sendall(head("GET", "http://origin.test/echo"))
                assert read_reply(sock).status == 200
    assert len({event["stream"] for event in gate.events(kind="request", path="/echo")}) == 2
    assert len(gate.events(kind="dns", by=None)) == earlier + 4  # none was a worker's own


@pytest.mark.needs("curl")
def test_a_client_set_up_by_outgate_env_gets_through(gate):
    assert gate.run("curl", "-fsS", "https://origin.test/").returncode == 0


def test_no_process_keeps_a_capability(gate):
    for pid in (gate.pid, *pids(gate)):
        text = Path(f"/proc/{pid}/status").read_text()
        assert "CapPrm:\t0000000000000000" in text
        assert "NoNewPrivs:\t1" in text


def test_a_session_works_on_both_until_it_is_revoked(gate):
    id, token = new_session(gate, POLICY)
    assert [status(gate, index, token) for index in (1, 0)] == [200, 200]
    sock, _ = tunnel(gate, 1, token)
    with sock:
        wait_for(lambda: gate.api("GET", f"/v1/sessions/{id}").json()["connections"] == 1, "it to be counted")
        gate.api("DELETE", f"/v1/sessions/{id}")
        with contextlib.suppress(ConnectionResetError, ssl.SSLError):
            assert sock.recv(1) == b""
    assert [status(gate, index, token) for index in (1, 0)] == [407, 407]


def test_a_stated_rate_is_one_rate_and_a_reset_reaches_both(gate):
    id, token = new_session(gate, POLICY + "limits: {requests: 3/day}")
    assert [status(gate, index, token) for index in (1, 0, 1, 0, 1)] == [200, 200, 200, 429, 429]
    assert gate.api("POST", f"/v1/sessions/{id}/reset", json={}).is_success
    wait_for(lambda: status(gate, 1, token) == 200, "the other worker to hear of the reset")


def test_the_cap_and_a_sessions_half_of_it_count_both_workers(gate):
    first, second = (new_session(gate, POLICY)[1] for _ in range(2))
    with contextlib.ExitStack() as held:

        def hold(index, token):
            sock, code = tunnel(gate, index, token)
            held.enter_context(sock)
            return code

        def tried():
            sock, code = tunnel(gate, 0, first)
            sock.close()
            wait_for_open(gate, 4)
            return code

        assert [hold(1, first) for _ in range(4)] == [200] * 4
        wait_for(lambda: tried() == 429, "the session's half to be used up on both")
        assert [hold(0, second) for _ in range(4)] == [200] * 4
        wait_for_open(gate, 8)
        assert metric(gate, "outgate_max_connections") == 8
        with only(gate, 1):
            assert "reached its cap" in reach(gate, "GET", "origin.test").body.decode()
    wait_for(lambda: status(gate, 0, first) == 200, "room again")


def test_a_request_held_on_one_worker_is_approved_through_the_other(gate):
    _, token = new_session(gate, "version: 1\nunlisted: ask")
    with only(gate, 1):
        sock = gate.connect()
        sock.sendall(head("GET", "http://origin.test/", token))
        gate.wait_for_event(verdict="ask")
    with sock:
        (waiting,) = wait_for(lambda: gate.api("GET", "/v1/approvals").json()["approvals"], "the question")
        assert gate.api("POST", f"/v1/approvals/{waiting['id']}/approve", json={}).is_success
        assert read_reply(sock).status == 200


def test_metrics_are_the_sum(gate):
    def denied():
        return metric(gate, "outgate_decisions_total", reason="host_not_allowed")

    before = denied()
    assert [status(gate, index, host="canary.test") for index in (0, 1, 1)] == [403] * 3
    wait_for(lambda: denied() == before + 3, "both workers' denials")
    assert (metric(gate, "outgate_workers"), metric(gate, "outgate_build_info")) == (2, 1)


def test_findings_count_what_was_spread_over_the_workers(gate):
    id, token = new_session(gate, POLICY)
    for index in (0, 1) * 3:
        name = base64.b16encode(os.urandom(20)).decode().lower()
        assert status(gate, index, token, host=f"0x9{name}.canary.test") == 403
    for finding in ("denial_burst", "dns_tunnelling"):
        gate.wait_for_event(kind="finding", finding=finding, session=id)


def test_no_session_reaches_the_api_through_a_worker_that_does_not_serve_it(gate):
    authority = gate.admin_url.removeprefix("http://")
    _, token = new_session(gate, f"version: 1\nallow: [{{host: '{authority}', private: [127.0.0.1]}}]")
    assert status(gate, 1, token, host=authority) == 403


@pytest.mark.needs("curl", root=True)
def test_a_cell_attaches(gate, cell):
    flags = ["--gateway", "--state-dir", gate.state_dir]
    with only(gate, 1):  # no longer than it must be: a worker that stays stopped is taken for hung
        started = cell.start("curl", "-fsS", "https://origin.test/", policy=POLICY, flags=flags)
        gate.wait_for_event(kind="cell", action="started")
    done = cell.finish(started)
    assert done.returncode == 0, done.stderr
    gate.wait_for_event(kind="cell", action="ended")
