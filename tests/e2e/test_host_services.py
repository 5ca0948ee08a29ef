"""A rule's `loopback`: one service of the gateway's host, under a name."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from dns import message, query

from outgate.base.errors import OutgateError
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection
from outgate.policy.probes import Probe
from outgate.policy.rules import LOOPBACK
from outgate.policy.simulation import judge
from outgate.policy.snapshots import dump_policy
from outgate.sessions.session import Session
from tests.lab.waiting import DEADLINE, wait_for
from tests.policy.asking import policy

DATABASE = "allow: [{host: db.internal, loopback: 5432}]"


@pytest.fixture
def service():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nlocal")

    servers = []

    def start():
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_cell_reaches_that_port_alone_and_nothing_is_looked_up(cell, service, dns, flags):
    model, database, other = service(), service(), service()
    rules = f"""
version: 1
allow:
  - {{host: model.internal, loopback: {model.server_port}, methods: [GET]}}
  - {{host: db.internal, loopback: {database.server_port}, handling: raw}}
"""
    urls = [
        f"model.internal:{model.server_port}/a",
        f"db.internal:{database.server_port}/b",
        f"model.internal:{other.server_port}/c",
        f"model.internal:{database.server_port}/d",
    ]
    done = cell("curl", "-sf", *urls, policy=rules, flags=flags)
    assert done.stdout == "locallocal"
    assert (model.asked, database.asked, other.asked) == (["/a"], ["/b"], [])
    assert done.events(verdict="allow", host="db.internal", address="127.0.0.1", handling="raw")
    assert done.events(verdict="deny", port=other.server_port)
    assert dns.queries == []


def test_the_gateways_own_listener_stays_closed_and_its_resolver_asks_nobody(gateway, dns):
    gate = gateway("version: 1\nallow: [origin.test]")
    rule = f"{{host: own.internal, loopback: {gate.dns.port}}}"
    gate.policy_path.write_text(f"version: 1\nallow: [{rule}]")
    url = f"http://own.internal:{gate.dns.port}/"
    wait_for(lambda: "own listener" in gate.run("curl", "-s", url).stdout, "the new rule to meet the guard")
    answer = query.udp(message.make_query("own.internal", "A"), "127.0.0.1", DEADLINE, gate.dns.port)
    assert (answer.rcode(), answer.answer, dns.queries) == (0, [], [])


@pytest.mark.parametrize("above", ["ceiling", "parent"])
@pytest.mark.parametrize(
    ("rule", "opens"),
    [
        ("{host: db.internal, loopback: 5432}", True),
        ("{host: '*.internal', ports: [5432], private: [127.0.0.1]}", True),
        ("db.internal:5432", False),
        ("{host: db.internal, loopback: 5433}", False),
    ],
)
def test_each_policy_above_must_open_it(above, rule, opens):
    upper = policy(f"allow: [{rule}]")
    bound = {"ceiling": upper} if above == "ceiling" else {"parent": Session("parent", upper, Guard())}
    session = Session("child", policy(DATABASE), Guard(), **bound)
    decision = session.decide(Connection(parse_host("db.internal"), 5432))
    assert (decision.passes and session.check_address(decision, LOOPBACK, 5432) is None) is opens


def test_it_survives_a_snapshot_and_shows_offline():
    rules = policy(DATABASE)
    assert parse_policy(dump_policy(rules), "copy").digest == rules.digest
    assert policy("allow: [{host: 'db.internal:5432', private: [127.0.0.1]}]").digest != rules.digest
    outcome = judge(rules, Probe.parse("http://db.internal:5432/"), Guard())
    assert (outcome.goes_on, outcome.address) == (True, LOOPBACK)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("host: '*.internal', loopback: 80", "exact name"),
        ("host: 10.0.0.1, loopback: 80", "exact name"),
        ("host: db.localhost, loopback: 80", "own loopback"),
        ("host: 'db.internal:81', loopback: 80", "only port"),
        ("host: db.internal, loopback: 80, ports: [81]", "only port"),
        ("host: db.internal, loopback: 80, private: [10.0.0.0/8]", "only port"),
        ("host: db.internal, loopback: 80-90", "not one port"),
        ("host: db.internal, loopback: true", "not one port"),
        ("host: db.internal, loopback: 80, dns_types: [TXT]", "never looked up"),
    ],
)
def test_a_wider_rule_does_not_load(keys, words):
    with pytest.raises(OutgateError, match=words):
        policy(f"allow: [{{{keys}}}]")
