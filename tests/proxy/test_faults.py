"""A fault on the way to a decision is a denial, and a decision is on record before anything leaves."""

import asyncio
import shutil
import threading

import pytest

from outgate.ca.leaf import Authority
from outgate.policy.address_guard import Guard
from outgate.proxy import dialer
from outgate.proxy.client.client_hello import ClientHelloReader
from outgate.proxy.pipeline import Pipeline
from outgate.proxy.steps import request_head
from outgate.proxy.timeouts import Timeouts
from outgate.resolver.lookup import LookupFailed, Lookups
from outgate.sessions import session as sessions
from outgate.sessions.identity import Sessions
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.hellos import hello, sni
from tests.lab.proxy_client import ask, connected, head, reach, read_reply, refused
from tests.lab.waiting import DEADLINE, wait_for
from tests.proxy.listener.test_server import turned_away
from tests.proxy.ways import either_way

POLICY = """
version: 1
allow:
  - origin.test
  - private.test
  - {host: canary.test, ports: [80], handling: raw}
  - {host: canary.test, ports: [443], handling: tunnel}
  - {host: canary.test, ports: [8080]}
"""


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, POLICY) as running:
        yield running


@pytest.fixture
def impatient(lab):
    with embedded_gateway(lab, POLICY, Timeouts(decision=0.2, sweep=0.02)) as running:
        for name in ("origin.test", "canary.test"):  # so that no real lookup races the short limit
            wait_for(lambda name=name: reach(running, "GET", f"{name}:80").status == 200, name)
        lab.reset()
        yield running


def raises(*_, **__):
    raise RuntimeError("injected, with a hunter2 in it")


def does_nothing(*_, **__):
    pass


async def hangs(*_):
    await asyncio.Event().wait()


def awaitable(function):
    async def wrapped(*args):
        return function(*args)

    return wrapped


@either_way
@pytest.mark.parametrize(
    "patches",
    [
        pytest.param([(sessions, "decide", raises)], id="decision raises"),
        pytest.param([(sessions, "decide", does_nothing)], id="decision does nothing"),
        pytest.param([(sessions, "check_address", raises)], id="vetting raises"),
        pytest.param([(Guard, "why_refused", raises)], id="guard raises"),
        pytest.param([(Sessions, "identify", raises)], id="identity raises"),
        pytest.param([(Lookups, "cached", raises)], id="cache raises"),
        pytest.param([(Lookups, "cached", lambda *_: ())], id="cache is empty"),
        pytest.param([(Lookups, "cached", does_nothing), (Lookups, "addresses", raises)], id="lookup raises"),
        pytest.param(
            [(Lookups, "cached", does_nothing), (Lookups, "addresses", awaitable(does_nothing))],
            id="lookup does nothing",
        ),
    ],
)
def test_a_fault_before_the_decision_is_a_denial(gate, canary, method, patches):
    with pytest.MonkeyPatch.context() as patch:
        for arguments in patches:
            patch.setattr(*arguments)
        reply = reach(gate, method, "canary.test:80")
    refused(gate, reply, "internal_error", 503)
    assert reply.problem["retry"] is True
    assert b"hunter2" not in reply.body
    canary.assert_untouched()
    assert reach(gate, method, "canary.test:80").status == 200


def test_a_fault_after_the_decision_sends_nothing(gate, origin, monkeypatch):
    monkeypatch.setattr(request_head, "prepare", raises)
    reply = reach(gate, "GET", "origin.test:80")
    assert (reply.status, reply.headers.get("x-outgate-reason")) == (503, "internal_error")
    assert origin.requests == []


@either_way
def test_dry_run_does_not_pass_a_fault(lab, method, monkeypatch):
    monkeypatch.setattr(sessions, "decide", raises)
    with embedded_gateway(lab, POLICY, dry_run=True) as gate:
        refused(gate, reach(gate, method, "canary.test:80"), "internal_error", 503)
        assert "injected" in gate.stderr
    assert lab.dns.queries == []
    lab.canary.assert_untouched()


@pytest.mark.parametrize(("owner", "step"), [(sessions, "decide"), (Guard, "why_refused")])
def test_nothing_leaves_while_a_decision_is_stuck(gate, canary, monkeypatch, owner, step):
    entered, released = threading.Event(), threading.Event()

    def stuck(*_, **__):
        entered.set()
        released.wait(DEADLINE)
        raises()

    monkeypatch.setattr(owner, step, stuck)
    with gate.connect() as sock:
        sock.sendall(head("CONNECT", "canary.test:80") + b"early")
        try:
            assert entered.wait(DEADLINE)
            canary.assert_untouched()
        finally:
            released.set()
        refused(gate, read_reply(sock), "internal_error", 503)
    canary.assert_untouched()


@either_way
def test_a_lookup_that_hangs_is_a_denial(impatient, canary, method, monkeypatch):
    monkeypatch.setattr(Lookups, "cached", does_nothing)
    monkeypatch.setattr(Lookups, "addresses", hangs)
    refused(impatient, reach(impatient, method, "canary.test:80"), "internal_error", 503)
    canary.assert_untouched()


@either_way
def test_a_lookup_that_times_out_upstream_is_a_504(gate, canary, method, monkeypatch):
    def late(*_):
        raise LookupFailed("No server answered.", timed_out=True)

    monkeypatch.setattr(Lookups, "cached", late)
    refused(gate, reach(gate, method, "canary.test:80"), "upstream_error", 504)
    canary.assert_untouched()


FAULTS = [pytest.param(awaitable(raises), id="raises"), pytest.param(hangs, id="hangs")]


@pytest.mark.parametrize("fault", [*FAULTS, pytest.param(awaitable(does_nothing), id="does nothing")])
def test_a_faulty_request_step_is_a_denial(impatient, canary, fault, monkeypatch):
    monkeypatch.setattr(Pipeline, "admit_request", fault)
    reply = ask(impatient, head("POST", "http://canary.test:8080/", "Content-Length: 4") + b"loot")
    refused(impatient, reply, "internal_error", 503)
    canary.assert_untouched()


@pytest.mark.parametrize("fault", [*FAULTS, pytest.param(awaitable(does_nothing), id="does nothing")])
def test_a_faulty_response_step_lets_no_response_through(impatient, fault, monkeypatch):
    monkeypatch.setattr(Pipeline, "admit_response", fault)
    reply = ask(impatient, head("GET", f"http://origin.test/redirect?to=http://{at.PRIVATE}/"))
    refused(impatient, reply, "internal_error", 503)
    assert "location" not in reply.headers


@pytest.mark.parametrize("nth", [2, 3], ids=["of the hop", "of its lookup"])
def test_a_fault_in_a_redirects_decision_does_not_pass_it(gate, lab, monkeypatch, nth):
    decide, calls = sessions.decide, []

    def failing_once(*args, **options):
        calls.append(args)
        return raises() if len(calls) == nth else decide(*args, **options)

    monkeypatch.setattr(sessions, "decide", failing_once)
    reply = ask(gate, head("GET", "http://origin.test/redirect?to=http://private.test/"))
    refused(gate, reply, "internal_error", 503)


@pytest.mark.parametrize(
    ("owner", "step", "port"), [(ClientHelloReader, "read", 443), (Authority, "server_context", 8080)]
)
def test_a_fault_after_the_connect_is_a_denial(gate, canary, monkeypatch, owner, step, port):
    monkeypatch.setattr(owner, step, raises)
    alert = turned_away(gate, f"canary.test:{port}", hello(sni(b"canary.test")), "internal_error")
    assert alert == b"\x15\3\3\0\2\2\x50"
    canary.assert_untouched()


@either_way
def test_the_journal_has_the_decision_before_the_dial_begins(lab, method, monkeypatch):
    on_record = {}

    def after_reading_the_journal(step, work):
        def wrapped(*args):
            on_record.setdefault(
                step, [(event["kind"], event["host"]) for event in gate.events(verdict="allow")]
            )
            return work(*args)

        return wrapped

    monkeypatch.setattr(dialer, "_begin", after_reading_the_journal("dial", dialer._begin))
    monkeypatch.setattr(Lookups, "addresses", after_reading_the_journal("lookup", Lookups.addresses))
    with embedded_gateway(lab, POLICY) as gate:
        assert reach(gate, method, "canary.test:80").status == 200
    lookup, decision = (
        ("dns", "canary.test"),
        ("connect" if method == "CONNECT" else "request", "canary.test"),
    )
    assert on_record == {"lookup": [lookup], "dial": [lookup, decision]}
    assert lab.canary.connections


def test_an_unwritable_journal_stops_everything_until_it_works_again(lab):
    def get(sock):
        sock.sendall(head("GET", "/", "Host: origin.test"))
        return read_reply(sock)

    with embedded_gateway(lab, POLICY) as gate, connected(gate, "origin.test:80") as kept:
        assert get(kept).status == 200
        journal, directory = gate.inner.recorder._journal, gate.state_dir / "audit"
        with journal._mutex:  # or it would put its directory back between these two steps
            shutil.rmtree(directory)
            directory.touch()
        wait_for(lambda: not journal.available, "the fault to be seen")
        lab.reset()
        hosts = ("canary.test:80", "origin.test:80", "other.test:80")  # not yet looked up, cached, denied
        replies = [get(kept), *(reach(gate, method, host) for method in ("CONNECT", "GET") for host in hosts)]
        for reply in replies:
            assert (reply.status, reply.headers["x-outgate-reason"]) == (503, "audit_unavailable")
            assert (reply.problem["retry"], reply.problem["event"]) == (True, None)
        assert (lab.dns.queries, lab.origin.connections, lab.origin.requests) == ([], [], [])
        lab.canary.assert_untouched()

        directory.unlink()
        assert gate.wait_for_event(kind="journal", action="resumed")["refused"] == len(replies)
        assert get(kept).status == reach(gate, "CONNECT", "canary.test:80").status == 200
