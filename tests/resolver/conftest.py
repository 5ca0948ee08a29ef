"""A real resolver, policy and journal on loopback, in front of a recording upstream."""

import asyncio
import ipaddress
import json

import dns.asyncquery
import dns.message
import pytest
import uvloop

from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder
from outgate.base.net import Endpoint
from outgate.policy.address_guard import Guard
from outgate.policy.loader import parse_policy
from outgate.resolver.lookup import LookupLimits, Lookups
from outgate.resolver.server import Resolver
from outgate.sessions.identity import Sessions
from outgate.sessions.session import Session
from tests.resolver.recording import Clock, Upstream, bind_pair
from tests.sessions.budgeting import default_budgets

PUBLIC = [ipaddress.ip_network("203.0.113.0/24"), ipaddress.ip_network("2001:db8::/32")]
NO_RETRIES = LookupLimits(deadline=60, retry_interval=60)  # so that queries can be counted


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def start_upstream():
    started = []

    async def start():
        started.append(await Upstream().start())
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
async def upstream(start_upstream):
    server = await start_upstream()
    server.records = ["ok.test 60 A 203.0.113.1"]
    return server


class Rig:
    def __init__(self, directory, upstream, clock):
        self.directory = directory
        self.hosts = directory.with_name("hosts")
        self.journal = Journal(directory)
        self.recorder = Recorder(self.journal, bytes(32))
        self.guard = Guard(PUBLIC)
        self.resolver = None
        self._upstream = upstream
        self._clock = clock

    def start(
        self, rules="allow: [ok.test]", *, listen="127.0.0.1", dry_run=False, upstreams=None, **options
    ):
        udp, tcp = bind_pair(listen)
        self.port = udp.getsockname()[1]
        servers = upstreams(Endpoint.of(udp)) if upstreams else [self._upstream.endpoint]
        self.session = Session("default", self.policy(rules), self.guard, dry_run=dry_run)
        self.sessions = Sessions(self.session)
        self.lookups = Lookups(servers, self.hosts, limits=NO_RETRIES, clock=self._clock)
        self.resolver = Resolver(self.sessions, self.lookups, self.recorder, default_budgets(), **options)
        self.resolver.serve(udp, tcp)

    def policy(self, rules):
        return parse_policy(f"version: 1\n{rules}\n", "policy.yaml")

    async def ask(self, name, kind="A", *, tcp=False, at="127.0.0.1", **options):
        query = dns.message.make_query(name, kind, **{"use_edns": 0, **options})
        send = dns.asyncquery.tcp if tcp else dns.asyncquery.udp
        return await send(query, at, port=self.port, timeout=20)

    def events(self, *fields):
        lines = [
            line for path in sorted(self.directory.rglob("*.jsonl")) for line in path.read_text().splitlines()
        ]
        events = [event for event in map(json.loads, lines) if event["kind"] == "dns"]
        return [tuple(event.get(field) for field in fields) for event in events]


@pytest.fixture
async def rig(tmp_path, upstream, clock):
    rig = Rig(tmp_path / "audit", upstream, clock)
    escaped = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context))
    yield rig
    if rig.resolver:
        rig.resolver.close()
    await asyncio.sleep(0)
    rig.journal.close()
    assert not escaped


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}
