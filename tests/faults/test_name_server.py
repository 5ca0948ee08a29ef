"""An upstream DNS server that is dead, slow or lying."""

import contextlib
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.rcode
import dns.rrset
import pytest

from tests.faults.clock import Clock
from tests.faults.trial import POLICY
from tests.lab import addresses as at
from tests.lab.waiting import DEADLINE, wait_for

FRONT = "203.0.113.54"
pytestmark = pytest.mark.needs("faketime")


class Preamble:
    """Stands before the lab's server. `replies(query, honest)` gives the packets to send in its place.

    It never answers for a name with the label `mute`.
    """

    def __init__(self, lab):
        self._lab = lab
        self.mend()

    def mend(self):
        self.replies = lambda _, honest: [honest]

    def start(self):
        self._sock = self._lab.world.listen(FRONT, 53, socket.SOCK_DGRAM)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stop(self):
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join(DEADLINE)
        self._sock.close()

    def _serve(self):
        while (received := self._sock.recvfrom(4096))[0]:
            wire, self.peer = received
            if b"\x04mute" in wire:
                continue
            for packet in self.replies(dns.message.from_wire(wire), self._lab.dns._reply(wire, "udp")):
                self.send(packet, self.peer)

    def send(self, packet, peer):
        with contextlib.suppress(OSError):
            self._sock.sendto(packet, peer)


@pytest.fixture(scope="module")
def front(shared_lab):
    (server := Preamble(shared_lab)).start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return Clock(tmp_path_factory.mktemp("clock"), steady=True)


@pytest.fixture(scope="module")
def shared_gate(shared_lab, front, clock):
    running = shared_lab.gateway(POLICY, "--upstream-dns", FRONT, env=clock.env)
    yield running
    running.stop()


@pytest.fixture(autouse=True)
def _mended(trial, front):
    yield
    front.mend()


def answer(query, address, name=None, **changes):
    response = dns.message.make_response(query, recursion_available=True)
    response.answer.append(dns.rrset.from_text(name or query.question[0].name, 60, "IN", "A", address))
    for field, value in changes.items():
        setattr(response, field, value)
    return response.to_wire()


def works_again(trial, name):
    wait_for(lambda: trial.get(name).status == 200, f"{name} to be looked up anew")


def test_a_dead_server_fails_only_what_is_not_cached(trial, front):
    name, cached = trial.new_name(at.ORIGIN), trial.new_name(at.ORIGIN)
    assert trial.get(cached).status == 200
    front.stop()
    try:
        assert trial.get(name).reason == "upstream_error"
        assert trial.resolve(name).rcode() == dns.rcode.SERVFAIL
        trial.nothing_gets_out()
        trial.the_tunnel_works()
        assert trial.get(cached, trial.other).body == b"hello"
    finally:
        front.start()
    works_again(trial, name)


def test_a_slow_answer_holds_up_nobody_else(trial, front):
    name, held = trial.new_name(at.ORIGIN), queue.Queue()

    def replies(query, honest):
        if query.question[0].name.to_text(True) != name:
            return [honest]
        held.put((honest, front.peer))
        return []

    front.replies = replies
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(trial.get, name)
        late = [held.get(timeout=DEADLINE) for _ in range(2)]
        trial.the_other_works()
        front.mend()
        for packet, peer in late:
            front.send(packet, peer)
        trial.nothing_gets_out()
        assert asking.result().status in (200, 504)  # a loaded machine can use up the 8 s
    works_again(trial, name)


def test_names_that_are_never_answered_leave_lookups_for_others(trial, clock):
    query = dns.message.make_query("nXXXX.mute.allowed.test", "A").to_wire()
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((str(trial.gate.dns.address), trial.gate.dns.port))
        for number in range(1100):
            sock.send(query.replace(b"nXXXX", b"n%04d" % number))
            if number % 100 == 99:  # or the kernel would drop some
                trial.gate.wait_for_event(kind="dns", host=f"n{number:04}.mute.allowed.test")
        trial.meanwhile()
    clock.step(9)
    trial.expect(1, kind="dns", host="n0000.mute.allowed.test")
    wait_for(lambda: trial.get(trial.new_name(at.ORIGIN)).status == 200, "its lookups to run out of time")


def test_a_lying_server_opens_nothing(trial, front):
    def forged(query, honest):
        other = dns.message.make_query("other.test", "A", id=query.id)
        return [
            answer(query, at.CANARY, id=query.id ^ 1),
            answer(other, at.CANARY),
            honest[:-3],
            b"?",
            honest,
        ]

    lies = [
        (forged, None),
        (lambda query, _: [answer(query, at.CANARY, "canary.test.")], "upstream_error"),
        (lambda query, _: [answer(query, at.PRIVATE)], "private_address"),
        (lambda query, _: [answer(query, at.LINK_LOCAL)], "private_address"),
        (lambda _, honest: [honest[:-3]] * 64, "upstream_error"),
    ]
    for lie, reason in lies:
        front.replies, name = lie, trial.new_name(at.ORIGIN)
        assert trial.get(name).reason == reason
        assert {one.address for records in trial.resolve(name).answer for one in records} <= {at.ORIGIN}
        front.mend()
        trial.meanwhile()
    trial.lab.link_local_canary.assert_untouched()


def test_a_name_that_turns_private_is_not_followed(trial, dns):
    dns.set("turns.allowed.test", at.ORIGIN, ttl=1)
    assert trial.get("turns.allowed.test").status == 200
    dns.set("turns.allowed.test", at.PRIVATE)
    wait_for(lambda: trial.get("turns.allowed.test").reason == "private_address", "the second answer")
    trial.meanwhile()
