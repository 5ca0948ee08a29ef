"""An upstream DNS server on loopback that records each query, and a clock that tests move."""

import asyncio
import socket
from dataclasses import dataclass

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, bind


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


def bind_pair(address="127.0.0.1"):
    """A UDP and a TCP socket on one free port."""
    for _ in range(50):
        tcp = bind(Endpoint.parse(address, 0), "--dns")
        try:
            return bind(Endpoint.of(tcp), "--dns", socket.SOCK_DGRAM), tcp
        except OutgateError:
            tcp.close()
    raise AssertionError("no port is free for both UDP and TCP")


def response(query, *answer, authority=(), additional=(), rcode="NOERROR"):
    """Records are written `name ttl type data`."""
    reply = dns.message.make_response(query, recursion_available=True)
    reply.set_rcode(dns.rcode.from_text(rcode))
    for section, lines in (
        (reply.answer, answer),
        (reply.authority, authority),
        (reply.additional, additional),
    ):
        for line in lines:
            name, ttl, kind, data = line.split(maxsplit=3)
            section.append(dns.rrset.from_text(name + ".", int(ttl), "IN", kind, data))
    return reply


@dataclass
class Seen:
    query: dns.message.Message
    port: int
    over_tcp: bool

    @property
    def question(self):
        asked = self.query.question[0]
        return f"{asked.name.to_text(omit_final_dot=True)} {dns.rdatatype.to_text(asked.rdtype)}"


class Upstream(asyncio.DatagramProtocol):
    """Serves `records`, following no CNAME. A test may replace `script`, which gives the packets to send."""

    def __init__(self):
        self.records = []
        self.seen = []
        self.silent_for = set()  # record types whose queries wait for `release`
        self._held = []

    async def start(self):
        udp, tcp = bind_pair()
        self.endpoint = Endpoint.of(udp)
        self._udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=udp)
        self._tcp = await asyncio.start_server(self._serve_tcp, sock=tcp)
        return self

    def close(self):
        self._udp.close()
        self._tcp.close()

    @property
    def questions(self):
        return [seen.question for seen in self.seen]

    def script(self, query):
        return [self.from_records(query)]

    def from_records(self, query):
        name, kind = Seen(query, 0, False).question.split()
        named = [line for line in self.records if line.split()[0] == name]
        found = [line for line in named if line.split()[2] in (kind, "CNAME")]
        return response(query, *found, rcode="NOERROR" if named else "NXDOMAIN")

    def release(self):
        self.silent_for = set()
        while self._held:
            self._answer(*self._held.pop())

    def datagram_received(self, data, peer):
        seen = Seen(dns.message.from_wire(data), peer[1], over_tcp=False)
        self.seen.append(seen)
        if seen.question.split()[1] in self.silent_for:
            self._held.append((seen.query, peer))
        else:
            self._answer(seen.query, peer)

    def _answer(self, query, peer):
        for reply in self.script(query):
            wire = reply if isinstance(reply, bytes) else reply.to_wire(max_size=1232, prefer_truncation=True)
            self._udp.sendto(wire, peer)

    async def _serve_tcp(self, reader, writer):
        query = dns.message.from_wire(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
        self.seen.append(Seen(query, 0, over_tcp=True))
        writer.write(self.script(query)[-1].to_wire(max_size=65535, prepend_length=True))
        writer.close()


def summary(reply):
    """A reply as its code, then its records' data, then the text of its extended errors."""
    records = sorted(rdata.to_text() for rrset in reply.answer for rdata in rrset)
    return [dns.rcode.to_text(reply.rcode()), *records, *(error.text for error in reply.extended_errors())]
