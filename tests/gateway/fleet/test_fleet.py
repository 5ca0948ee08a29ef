"""Three gateways, each with a state directory and a wall clock of its own, around one real store."""

import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import dns.message
import dns.query
import pytest

from tests.gateway.fleet.members import OPEN, answer_of, asking, create, patient, revoke, status, write_config
from tests.lab import addresses
from tests.lab.gateway import OUTGATE
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE, wait_for

pytestmark = pytest.mark.needs("valkey-server")

ASKS = "version: 1\nunlisted: ask"
DEFAULT = "version: 1\nunlisted: ask\nallow: [{host: origin.test, limits: {requests: 6/day}}]"
MOST_REQUESTS = 20_000  # of one client


@pytest.fixture(scope="module")
def store(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    with Valkey(directory, host=addresses.PRIVATE, world=shared_lab.world) as server:
        yield server


@pytest.fixture(scope="module")
def pair(shared_lab, store):
    """One's clock is two hours behind, and the other's two hours ahead and it listens on every address."""
    config = ("--config", write_config(store.directory, store.url))
    wide = ("--listen", "0.0.0.0:0", "--allow-from", f"127.0.0.1,{addresses.GATEWAY_SIDE}")
    with ExitStack() as started:
        gates = []
        for seconds, flags in ((-7200, ()), (7200, wide)):
            gates.append(shared_lab.gateway(DEFAULT, *config, *flags, env=patient(store.directory, seconds)))
            started.callback(gates[-1].stop)
        yield gates


@pytest.fixture
def gates(lab, pair):
    return pair


def outgate(gate, *argv):
    argv = [*OUTGATE, *argv, "--state-dir", gate.state_dir]
    return subprocess.run(argv, capture_output=True, text=True, timeout=3 * DEADLINE, check=True).stdout


def waiting(gate, session):
    return gate.api("GET", "/v1/approvals", params={"session": session["id"]}).json()["approvals"]


def resolves(gate, name):
    query = dns.message.make_query(name, "A")
    return bool(dns.query.udp(query, str(gate.dns.address), DEADLINE, gate.dns.port).answer)


def test_a_new_session_works_everywhere_at_once_whatever_the_clocks_say(gates):
    for maker, other in [gates, gates[::-1]] * 3:
        assert status(other, create(maker, ttl="10m")) == 200
    brief = create(gates[1], ttl="2s")
    wait_for(lambda: status(gates[0], brief) == 407, "it to expire")


def changes_cut_traffic_elsewhere(gates):
    for method, path, body in (("PUT", "/policy", {"policy": "version: 1"}), ("DELETE", "", None)):
        session = create(gates[0])
        with (
            asking(gates[1], session, "origin.test:80", "CONNECT") as client,
            client.sock.makefile("rb") as stream,
        ):
            assert b" 200 " in stream.readline()
            client.sock.sendall(b"GET /hold HTTP/1.1\r\nHost: origin.test\r\n\r\n")
            gates[1].wait_for_event(kind="request", session=session["id"])
            assert gates[0].api(method, f"/v1/sessions/{session['id']}{path}", json=body).is_success
            with suppress(ConnectionError):
                stream.read()
        assert status(gates[1], session) in (403, 407)


def test_rates_totals_and_connections_are_the_fleets(gates, origin):
    turns = itertools.cycle(gates)
    assert [status(next(turns), None) for _ in range(8)] == [200] * 6 + [429] * 2
    session = create(gates[0], OPEN + "\nlimits: {download: 100000B}")
    received = []

    def download():
        code, body = answer_of(next(turns), session, "http://origin.test/bytes/2500")
        received.append(len(body) if code == 200 else 0)
        return sum(received)

    wait_for(lambda: download() >= 90_000, "nine tenths of the total")
    assert max(download() for _ in range(10)) <= 100_000
    session = create(gates[0], OPEN + "\nlimits: {connections: 1}")
    with asking(gates[0], session, "http://origin.test/hold"):
        gates[0].wait_for_event(kind="request", session=session["id"])
        assert status(gates[1], session) == 429
        origin.release()  # a client that only hangs up is taken to await its reply
    wait_for(lambda: status(gates[1], session) == 200, "the place to come free")


def test_requests_do_not_each_cost_a_trip_to_the_store(gates, store):
    def reads():  # of accounts, two for each lease, and of sessions
        with store.world.inside():
            return store.command("INFO", "commandstats")["cmdstat_hget"]["calls"]

    session = create(gates[0], OPEN + "\nlimits: {requests: 5000/day}")
    before = reads()
    assert [status(gate, session) for gate in gates * 75] == [200] * 150
    assert 0 < reads() - before < 150


def test_an_approval_given_elsewhere_releases_the_request_and_stands_everywhere(gates, dns):
    dns.set("asked.test", addresses.ORIGIN)
    session = create(gates[0], ASKS, sources=["127.0.0.1"])
    try:
        with asking(gates[0], None, "http://asked.test/") as client:
            (held,) = wait_for(lambda: waiting(gates[1], session), "the request to wait")
            assert not resolves(gates[1], "asked.test")
            assert held["id"] in outgate(gates[1], "approvals", "list", "--json")
            outgate(gates[1], "approvals", "approve", held["id"], "--for", "10m")
            with client.getresponse() as response:
                assert response.status == 200
        wait_for(lambda: resolves(gates[1], "asked.test"), "the other resolver to hear of it")
        assert status(gates[1], None, "http://asked.test/") == 200
    finally:
        outgate(gates[1], "session", "revoke", session["id"])
        wait_for(lambda: status(gates[0], session) == 407, "the revocation")
        assert gates[0].api("DELETE", f"/v1/sessions/{session['id']}/sources").status_code == 204


def private_opens_neither_the_store_nor_another_gateway(gates, store, private_canary):
    wide, admin = gates[1].proxy.port, int(gates[1].admin_url.rpartition(":")[2])
    shut = [
        (store.host, store.port),
        (addresses.GATEWAY_SIDE, wide),
        ("127.0.0.1", wide),
        ("127.0.0.1", admin),
    ]
    rules = [
        {"host": host, "ports": [port], "private": [host]} for host, port in (*shut, (addresses.PRIVATE, 80))
    ]
    session = create(gates[0], {"version": 1, "allow": rules})

    def refusal(host, port):  # by `check` first, which dials nothing
        body = {"url": f"http://{host}:{port}/", "session": session["id"]}
        return "no policy can open" in gates[0].api("POST", "/v1/check", json=body).text

    for host, port in shut:
        wait_for(lambda host=host, port=port: refusal(host, port), f"{host}:{port} to be forbidden")
        code, body = answer_of(gates[0], session, f"http://{host}:{port}/")
        assert code == 403 and "private_address" in body
    with asking(gates[0], session, f"http://{addresses.PRIVATE}/"):
        wait_for(lambda: private_canary.connections, "the control to arrive")


def test_under_load_a_gateway_is_killed_and_the_store_restarted(
    gates, gateway, store, origin, canary, private_canary
):
    victim = gateway(
        DEFAULT, "--config", write_config(store.directory, store.url), env=patient(store.directory)
    )
    everyone = [*gates, victim]
    good, revoked = create(victim), create(victim, "version: 1\nallow: [canary.test]")
    limited = create(gates[0], OPEN + "\nlimits: {requests: 50/day}")
    asker = create(gates[1], ASKS)
    revoke(gates[0], revoked)
    for gate in everyone:
        wait_for(lambda g=gate: revoked["id"] not in g.api("GET", "/v1/sessions").text, "the revocation")
    done, served = threading.Event(), [0, 0, 0]
    mix = [(good, "origin"), (limited, "origin"), (good, "canary"), (revoked, "canary")]

    def load(number):
        for turn, (session, host) in zip(range(MOST_REQUESTS), itertools.cycle(mix), strict=False):
            if done.wait(0.03):
                return
            with suppress(OSError):
                url = f"http://{host}.test/echo/{session['id']}/{number}/{turn}"
                served[number] += status(everyone[number], session, url) in (200, 404)

    def all_serve(*numbers):
        before = list(served)
        wait_for(lambda: all(served[n] >= before[n] + 10 for n in numbers), "traffic to pass")

    with ThreadPoolExecutor(3) as threads, closing(ExitStack()) as stack:
        stack.callback(done.set)
        loads = [threads.submit(load, number) for number in range(3)]
        stack.enter_context(asking(victim, asker, "http://canary.test/"))
        (held,) = wait_for(lambda: waiting(gates[0], asker), "the request to wait")
        all_serve(0, 1, 2)
        changes_cut_traffic_elsewhere([gates[0], victim])
        victim.kill()
        all_serve(0, 1)
        store.kill()
        stack.callback(lambda: store.process.poll() is None or store.start())
        for gate in gates:
            wait_for(lambda g=gate: "store_unavailable" in answer_of(g, good)[1], "traffic to be refused")
            assert status(gate, None) == gate.api("GET", "/readyz").status_code == 503
        store.start()
        all_serve(0, 1)
        changes_cut_traffic_elsewhere(gates)
        private_opens_neither_the_store_nor_another_gateway(gates, store, private_canary)

        def swept():
            return [one for gate in gates for one in gate.events(approval=held["id"], action="withdrawn")]

        wait_for(swept, "the dead gateway's request to be withdrawn", 3 * DEADLINE)
        assert gates[0].api("POST", f"/v1/approvals/{held['id']}/approve", json={}).status_code == 409
        assert status(gates[1], create(gates[0])) == 200
        with asking(gates[1], asker) as client:
            (other,) = wait_for(lambda: waiting(gates[0], asker), "another request to wait")
            assert gates[0].api("POST", f"/v1/approvals/{other['id']}/approve", json={}).is_success
            with client.getresponse() as response:
                assert response.status == 200
        wait_for(
            lambda: sum(limited["id"] in one.target for one in origin.requests) >= 35, "most of the limit"
        )
    for each in loads:
        each.result()
    canary.assert_untouched()
    seen = {request.target for request in origin.requests if request.target.startswith("/echo/")}
    journalled = {
        event["path"] for gate in everyone for event in gate.events(kind="request", verdict="allow")
    }
    assert seen <= journalled
    for gate in everyone:  # each has one stream
        numbers = [event["seq"] for event in gate.events()]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert sum(limited["id"] in target for target in seen) <= 50
