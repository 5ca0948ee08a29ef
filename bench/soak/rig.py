"""The gateway under soak, its origins, and the tally of the decisions that clients were told."""

import collections
import ssl
import threading

from tests.faults.trial import credentials, echo
from tests.lab import addresses as at
from tests.lab.http1_peer import answering_once, reset
from tests.lab.lab import Lab
from tests.lab.proxy_client import ask, head

POLICY = f"""\
version: 1
allow:
  - "*.soak.test"
  - private.test
  - {{host: tunnel.soak.test, handling: tunnel}}
  - {{host: raw.test, ports: ["1-65535"]}}
  - {{host: {at.RAW}, ports: ["1-65535"], handling: raw}}
limits: {{refusals: 1000000/min, download: 1TiB}}
"""
FAULTY = "faulty.soak.test"  # whose clients leave before they learn the decision, so it has no tally
NAMES = [f"n{number}.soak.test" for number in range(50)]
_HOSTS = [FAULTY, *(f"{name}.soak.test" for name in ("tunnel", "h1", "h2", "ws", "session", "reload"))]


class Rig:
    def __init__(self):
        self.lab = lab = Lab()
        for name in (*_HOSTS, *NAMES):
            lab.dns.set(name, at.ORIGIN, ttl=2)
        lab.dns.fail("failing.soak.test")
        self.echo = lab.raw_origin(echo)
        half = answering_once(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
        self.resetting = lab.raw_origin(lambda sock: (half(sock), reset(sock)))
        self.gate = lab.gateway(POLICY)
        self.trust = ssl.create_default_context(cafile=self.gate.ca_path)
        self.tunnel_trust = lab.ca.client_context()
        self.tally = collections.Counter()  # by kind and reason
        self.changing = threading.Lock()  # held by whoever needs the store to take writes, or locks it
        self._counting = threading.Lock()

    def told(self, kind, reason="allowed", count=1):
        with self._counting:
            self.tally[kind, reason] += count

    def get(self, host, session=None):
        """Make one plain request, and return the reason of its decision."""
        reason = ask(self.gate, head("GET", f"http://{host}/", *credentials(session))).headers.get(
            "x-outgate-reason", "allowed"
        )
        self.told("request", reason)
        return reason


def check(found, wanted):
    if found != wanted:
        raise AssertionError(f"got {found!r:.200}, not {wanted!r:.200}")
