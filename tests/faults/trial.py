"""The five things that must hold under every fault, checked around a real `outgate serve`.

1. Nothing is wrongly allowed: the canaries stay untouched, and a denied name is never looked up.
2. No decision is missing: what clients were told and origins saw is in an intact journal, with its `end`.
3. Memory stays bounded: the gateway's peak grows by less than `headroom`.
4. Another session keeps working: on a new connection with a new lookup, and in a tunnel that was open.
5. The gateway recovers: it is ready, serves and makes sessions, and gives its descriptors back.

The fault's own traffic is the session `default`'s. A test calls `meanwhile` while its fault lasts.
"""

import collections
import contextlib
import itertools
import os
import re
from pathlib import Path

import dns.message
import dns.query
import dns.rcode

from outgate.audit.verify import load_public_key, verify_journal
from outgate.base.state_dir import StateDir
from tests.faults.peers import MIB, is_hung_up
from tests.lab import addresses as at
from tests.lab.proxy_client import ask, head, read_exactly, read_reply, unless_cut
from tests.lab.waiting import DEADLINE, wait_for

POLICY = f"""\
version: 1
allow:
  - origin.test
  - private.test
  - {{host: "*.allowed.test", ports: ["1-65535"]}}
  - {{host: raw.test, ports: ["1-65535"]}}
  - {{host: {at.RAW}, ports: ["1-65535"], handling: raw}}
limits: {{refusals: 100000/min}}
"""
_NUMBERS = itertools.count()


def memory(pid, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def descriptors(pid):
    """What it has open, but for pipes, which tunnels keep in a bounded pool."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return [target for target in targets if not target.startswith("pipe:")]


def passed(events):
    """The decisions that must have an `end`."""
    return [one for one in events if one["kind"] in ("connect", "request") and one["verdict"] == "allow"]


def assert_intact(state_dir):
    state = StateDir(state_dir)
    assert verify_journal(state.audit, load_public_key(state)).faults == ()


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


class Trial:
    headroom = 32 * MIB

    def __init__(self, lab, gate, raw_origin):
        self.lab, self.gate = lab, gate
        self.unrecorded = 0  # refusals that were made because the journal could not be written
        self._raw_origin = raw_origin
        self._origins, self._expected, self._denied = [], [], set()
        self._earlier = len(gate.events())
        self._echo = self.origin(echo)
        self.other = self.session()
        self._tunnel = None
        self.go_on_with(gate)

    def go_on_with(self, gate):
        """Start measuring a gateway: the first, or the successor of one that was killed."""
        self.gate = gate
        self._use_everything()  # so that what is loaded on first use is not taken for growth
        self._descriptors = len(descriptors(gate.pid))
        self.reopen_tunnel()
        Path(f"/proc/{self.gate.pid}/clear_refs").write_text("5")  # forgets the peak
        self._memory = memory(self.gate.pid)

    def origin(self, handler, **options):
        """As `raw_origin`. Each connection that it gets must have a decision."""
        self._origins.append(self._raw_origin(handler, **options))
        return self._origins[-1]

    def session(self, policy=POLICY, ttl="300d"):
        made = self.gate.api("POST", "/v1/sessions", json={"policy": policy, "ttl": ttl})
        assert made.status_code == 201, made.text
        return made.json()

    def expect(self, count, **fields):
        """By the end, the journal must have gained exactly so many events with these values."""
        self._expected.append((count, fields))

    def events(self, **fields):
        return [one for one in self.gate.events()[self._earlier :] if fields.items() <= one.items()]

    def new_name(self, *records, zone="allowed.test"):
        self.lab.dns.set(name := f"n{next(_NUMBERS)}.{zone}", *records, ttl=3600)
        return name

    def get(self, host, session=None, sock=None):
        """One plain request, whose answer must be in the journal."""
        path = f"/probe/{next(_NUMBERS)}"
        request = head("GET", f"http://{host}{path}", *credentials(session))
        if sock is None:
            reply = ask(self.gate, request)
        else:
            sock.sendall(request)
            reply = read_reply(sock)
        reply.reason = reply.headers.get("x-outgate-reason")
        if reply.reason == "audit_unavailable":
            self.unrecorded += 1
        else:
            self.expect(1, kind="request", path=path, reason=reply.reason or "allowed")
        return reply

    def wait_for_refusal(self, session, reason):
        def found():
            return (reply := unless_cut(self.get, "origin.test", session)) and reply.reason

        wait_for(lambda: found() == reason, f"the session to be refused with {reason}")

    def resolve(self, name):
        server, query = self.gate.dns, dns.message.make_query(name, "A")
        return dns.query.tcp(query, str(server.address), DEADLINE, server.port)

    def meanwhile(self):
        self.nothing_gets_out()
        self.the_other_works()

    def nothing_gets_out(self, sock=None):
        self._denied.add(name := self.new_name(at.CANARY, zone="denied.test"))
        for host, session in itertools.product((name, at.CANARY, "private.test"), (None, self.other)):
            assert self.get(host, session, sock).reason, f"{host} was let through."

    def the_other_works(self):
        reply = self.get(self.new_name(at.ORIGIN), self.other)
        assert reply.body == b"hello", reply
        self.the_tunnel_works()

    def the_tunnel_works(self):
        self._tunnel.sendall(b"still there")
        assert read_exactly(self._tunnel, 11) == b"still there"

    def the_tunnel_is_cut(self):
        return is_hung_up(self._tunnel)

    def reopen_tunnel(self):
        """For the few faults that must cut the other session's."""
        self.close()
        self._tunnel = self.gate.connect()
        self._tunnel.sendall(head("CONNECT", f"{at.RAW}:{self._echo.port}", *credentials(self.other)))
        assert read_reply(self._tunnel).status == 200

    def assert_bounded(self):
        assert (grown := memory(self.gate.pid, "VmHWM") - self._memory) < self.headroom, f"{grown / MIB} MiB"

    def close(self):
        if self._tunnel:
            self._tunnel.close()

    def conclude(self):
        """The fault is over."""
        gate = self.gate
        wait_for(lambda: gate.api("GET", "/readyz").status_code == 200, "the gateway to be ready")
        self.the_other_works()
        self._use_everything()
        self.close()
        self.assert_bounded()
        wait_for(
            lambda: len(descriptors(gate.pid)) <= self._descriptors,
            lambda: f"{self._descriptors} descriptors, not {descriptors(gate.pid)}",
        )
        self._check_journal()
        assert not self._denied & self.lab.dns.names
        self.lab.canary.assert_untouched()
        self.lab.private_canary.assert_untouched()
        assert gate.process.poll() is None

    def _use_everything(self):
        self.nothing_gets_out()
        assert self.get("origin.test").body == self.get("origin.test", self.session()).body == b"hello"
        allowed, denied = self.new_name(at.ORIGIN), self.new_name(at.CANARY, zone="denied.test")
        self._denied.add(denied)
        assert self.resolve(allowed).answer[0][0].address == at.ORIGIN
        assert self.resolve(denied).rcode() == dns.rcode.NXDOMAIN
        self.expect(1, kind="dns", host=allowed, verdict="allow")
        self.expect(1, kind="dns", host=denied, verdict="deny")

    def _check_journal(self):
        def unended():
            events = self.events()
            ends = collections.Counter(one["id"] for one in events if one["kind"] == "end")
            return [one for one in passed(events) if ends[one["id"]] != 1]

        wait_for(lambda: not unended(), lambda: f"one end for each of {unended()[:5]}")
        events = self.events()
        for count, fields in self._expected:
            found = sum(one.get("count", 1) for one in events if fields.items() <= one.items())
            assert found == count, f"{found} events, not {count}, have {fields}"
        ports = collections.Counter(one["port"] for one in passed(events))
        assert all(len(origin.connections) <= ports[origin.port] for origin in self._origins)
        assert {one.path for one in self.lab.origin.requests} <= {one.get("path") for one in passed(events)}
        looked_up = {one["host"] for one in events if one["kind"] == "dns" and one["verdict"] == "allow"}
        assert self.lab.dns.names <= looked_up
        assert sum(one["refused"] for one in events if one.get("action") == "resumed") == self.unrecorded
        assert_intact(self.gate.state_dir)


def credentials(session):
    return [f"Proxy-Authorization: Bearer {session['token']}"] if session else []
