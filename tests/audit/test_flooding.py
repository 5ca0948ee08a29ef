"""Floods of refusals through a whole gateway."""

import asyncio
from collections import Counter

import dns.message
import dns.query
import dns.rcode

from outgate.audit.flood_control import SINGLES
from outgate.policy.loader import parse_policy
from outgate.sessions.lifecycle import NewSession
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import reach
from tests.lab.waiting import DEADLINE
from tests.proxy.ways import either_way

POLICY = "version: 1\nallow: [origin.test, missing.test]\n"


def new_session(gate, policy_text):
    """Its id, and the header that a client of it sends."""
    creating = gate.inner.lifecycle.create(NewSession(parse_policy(policy_text, "test"), 600), "test")
    live, token = asyncio.run_coroutine_threadsafe(creating, gate._loop).result(DEADLINE)
    return live.record.id, f"Proxy-Authorization: Bearer {token}"


def counted(gate, **fields):
    return Counter({event["id"]: event.get("count", 1) for event in gate.events(verdict="deny", **fields)})


def test_a_summary_is_written_when_its_window_ends(lab, monkeypatch):
    monkeypatch.setattr("outgate.audit.flood_control.WINDOW_SECONDS", 0.5)
    with embedded_gateway(lab, POLICY + "limits: {refusals: 1/hour}") as gate:
        _, reply = (reach(gate, "GET", "other.test") for _ in range(2))
        assert gate.wait_for_event(id=reply.problem["event"])["count"] == 1


def test_shutdown_writes_the_summaries(lab, monkeypatch):
    monkeypatch.setattr("outgate.audit.flood_control.WINDOW_SECONDS", 3600)
    with embedded_gateway(lab, POLICY) as gate:
        told = Counter(reach(gate, "GET", "other.test").problem["event"] for _ in range(40))
        assert len(counted(gate)) == SINGLES
    assert counted(gate) == told


@either_way
def test_beyond_the_limit_refusals_are_429_and_nothing_else_changes(lab, method):
    with embedded_gateway(lab, POLICY + "limits: {refusals: 3/hour}") as gate:
        replies = [reach(gate, method, f"h{n}.test:80") for n in range(30)]
        assert [reply.status for reply in replies] == [403] * 3 + [429] * 27
        assert replies[-1].headers["x-outgate-reason"] == "rate_limited"
        assert 1000 < int(replies[-1].headers["retry-after"]) <= 1200
        assert reach(gate, method, "origin.test:80").status == 200
        assert reach(gate, "GET", "missing.test").status == 502
        query = dns.message.make_query("other.test", "A")
        assert (
            dns.query.udp(query, str(gate.dns.address), DEADLINE, gate.dns.port).rcode() == dns.rcode.NXDOMAIN
        )
        assert reach(gate, method, "h0.test:80", new_session(gate, POLICY)[1]).status == 403
    kind = "connect" if method == "CONNECT" else "request"
    told = Counter(reply.problem["event"] for reply in replies)
    assert counted(gate, session="default", kind=kind, reason="host_not_allowed") == told
    assert counted(gate, kind="dns").total() == 1


def test_wrong_credentials_are_limited_but_a_client_is_still_asked_for_its_own(lab, monkeypatch):
    monkeypatch.setattr("outgate.audit.flood_control._DEFAULT", (2, 3600))
    with embedded_gateway(lab, None) as gate:
        statuses = [
            reach(gate, "GET", "origin.test", "Proxy-Authorization: Bearer x").status for _ in range(3)
        ]
        assert statuses == [407, 407, 429]
        assert reach(gate, "GET", "origin.test").status == 407
        assert reach(gate, "GET", "origin.test", new_session(gate, POLICY)[1]).status == 200


def test_one_session_cannot_fill_the_disk_while_another_keeps_working(lab, monkeypatch):
    monkeypatch.setattr("outgate.audit.flood_control.WINDOW_SECONDS", 3600)
    with embedded_gateway(lab, None) as gate:
        id, noisy = new_session(gate, POLICY + "limits: {journal: 20KiB, refusals: 10000/s}")
        _, quiet = new_session(gate, POLICY)
        hosts = [host for n in range(200) for host in (f"h{n}.test", "origin.test")]
        replies = [reach(gate, "GET", host, noisy) for host in hosts]
        assert replies[1].status == 200
        assert replies[-1].headers["x-outgate-reason"] == "budget_exhausted"
        assert reach(gate, "GET", "origin.test", quiet).status == 200
    assert counted(gate, session=id) == Counter(one.problem["event"] for one in replies if one.status != 200)
    lines = [line for path in gate.state_dir.glob("audit/*.jsonl") for line in path.read_bytes().splitlines()]
    assert 20 << 10 < sum(len(line) + 1 for line in lines if id.encode() in line) < 24 << 10
