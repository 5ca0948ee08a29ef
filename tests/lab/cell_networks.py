"""A cell that is only a network namespace, in which a test opens its own sockets and runs programs."""

import contextlib
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.query

from outgate.policy.loader import load_policy
from outgate.runtime.network.namespace import DEFAULT_POOL, GATEWAY_ADDRESS, CellNetwork
from outgate.sessions.session import Session
from tests.lab.waiting import DEADLINE


def on_a_thread(function, *args):
    """Run a function on a new thread. Network namespaces are per thread, so the test's own is unchanged."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


class BareCell:
    def __init__(self, cell_network, holder):
        self.cell_network = cell_network
        self.holder = holder
        self.env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}

    def inside(self, function):
        def entered():
            os.setns(self.cell_network.cell_network, os.CLONE_NEWNET)
            return function()

        return on_a_thread(entered)

    def run(self, *argv):
        options = {"env": self.env, "capture_output": True, "text": True, "timeout": DEADLINE}
        return self.inside(lambda: subprocess.run(argv, check=False, **options))

    def connect(self, host, port, kind=socket.SOCK_STREAM, protocol=0):
        """Connect from the cell. `host` is an address, or a name to look up first."""
        address = self.address_of(host) if host.endswith(".test") else host
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        sock = self.inside(lambda: socket.socket(family, kind, protocol))
        sock.settimeout(DEADLINE)
        try:
            sock.connect((address, port))
        except OSError:
            sock.close()
            raise
        return sock

    def ask(self, name, kind="A", server=GATEWAY_ADDRESS, transport=dns.query.udp):
        return self.inside(lambda: transport(dns.message.make_query(name, kind), str(server), DEADLINE))

    def address_of(self, name):
        return self.ask(name).answer[0][0].address


@contextlib.contextmanager
def bare_cell(pool=DEFAULT_POOL):
    # The second socket holds the gateway namespace, as the supervisor does by staying in it.
    cell_network, holder = on_a_thread(lambda: (CellNetwork.build(pool), socket.socket()))
    with cell_network, holder:
        yield BareCell(cell_network, holder)


@contextlib.contextmanager
def captured_cell(gate, policy_text, pool=DEFAULT_POOL):
    """Yield a bare cell that an embedded gateway serves. It has `.session`, `.capture` and `.events`."""
    id = f"s-{os.urandom(4).hex()}"
    path = gate.directory / f"{id}.yaml"
    path.write_text(policy_text)
    with bare_cell(pool) as cell:
        cell.session = Session(id, load_policy(path), gate.inner.guard)
        cell.capture = gate.call(gate.inner.capture, cell.session, *cell.cell_network.sockets, pool)
        cell.env["CURL_CA_BUNDLE"] = str(gate.ca_path)
        cell.events = lambda **fields: gate.events(session=id, **fields)
        cell.wait_for_event = lambda **fields: gate.wait_for_event(session=id, **fields)
        try:
            yield cell
        finally:
            gate.call(cell.capture.close)
