"""A recorder with its watcher, a clock that the test moves, and no socket."""

import base64
import random

from outgate.audit.events import Kind
from outgate.audit.findings.settings import FindingSettings
from outgate.audit.findings.traffic_profile import TrafficProfileFile
from outgate.audit.findings.watcher import Watcher
from outgate.audit.recorder import Recorder
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection, Query, Request
from outgate.sessions.session import Session

POLICY = parse_policy('{version: 1, name: ci, allow: ["*.example.com", "*.example.co.uk"]}', "test")


def encoded_names(count, domain, size=35, seed=1):
    chance = random.Random(seed)
    return [f"{base64.b32encode(chance.randbytes(size)).decode().lower()}.{domain}" for _ in range(count)]


class Watching:
    def __init__(self, journal, directory, **settings):
        self.now = 1000.0
        self.found = []
        self.session = Session("s-1", POLICY, Guard())
        self.baseline = TrafficProfileFile(directory / "baseline.json")
        self.recorder = Recorder(journal, b"k" * 32, clock=lambda: self.now)
        self.watcher = self.recorder.watcher = Watcher(
            FindingSettings(**settings),
            self.baseline,
            lambda _, one: self.found.append(one),
            lambda: self.now,
        )

    def query(self, name):
        decision = self.session.decide(Query(parse_host(name)))
        return self.recorder.decision(Kind.DNS, self.session, decision, {"host": name})

    def connect(self, host, port=443):
        decision = self.session.decide(Connection(parse_host(host), port))
        fields = {"host": host, "port": port, "handling": "inspect"}
        return self.recorder.decision(Kind.CONNECT, self.session, decision, fields)

    def request(self, host, sent=0):
        decision = self.session.decide(Request(parse_host(host), 443, "GET", "/"))
        fields = {"host": host, "port": 443, "method": "GET", "handling": "inspect"}
        id = self.recorder.decision(Kind.REQUEST, self.session, decision, fields)
        self.recorder.end(id, self.session, fields | {"bytes_up": sent})
        return id

    def refuse(self, kind, decision, **fields):
        return self.recorder.refusal(kind, self.session, decision, fields).id
