"""One name asked for over UDP, with a fixed number of queries in flight and every answer verified."""

import socket
import time

import dns.message
import dns.query
import dns.rcode

from bench.model import Failed
from tests.lab.waiting import DEADLINE

IN_FLIGHT = 32


def ask(port, name, address, seconds):
    """Return the latency of each answer. Each must be a success whose only record is `address`."""
    question = dns.message.make_query(name, "A").to_wire()[2:]
    # The record points back at the question's name, and has 4 bytes of TTL before its data.
    size, ending = 2 + len(question) + 16, b"\0\4" + socket.inet_aton(address)
    sent, latencies, number = {}, [], 0
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(DEADLINE)
        sock.connect(("127.0.0.1", port))
        end = time.perf_counter() + seconds
        while True:
            while len(sent) < IN_FLIGHT and (now := time.perf_counter()) < end:
                number += 1
                identity = (number & 0xFFFF).to_bytes(2)
                sent[identity] = now
                sock.send(identity + question)
            if not sent:
                return latencies
            reply = sock.recv(512)
            began = sent.pop(reply[:2], None)
            if began is None or len(reply) != size or reply[3] & 0xF or not reply.endswith(ending):
                raise Failed(f"the answer for {name} was {reply.hex()}")
            latencies.append(time.perf_counter() - began)


def check_rcode(port, name, expected):
    reply = dns.query.udp(dns.message.make_query(name, "A"), "127.0.0.1", DEADLINE, port)
    if (rcode := dns.rcode.to_text(reply.rcode())) != expected:
        raise Failed(f"{name} got {rcode}, not {expected}")
