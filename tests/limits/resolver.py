"""Queries, and what an upstream server can answer."""

import asyncio
import ipaddress
from types import SimpleNamespace

import dns.edns
import dns.flags
import dns.message

from outgate.policy.hosts import parse_host
from outgate.resolver import answers, fake_ip, wire
from outgate.resolver.upstream import UpstreamFailed
from tests.limits.rows import Refused, kept, tried
from tests.resolver.recording import response


def resolved(*records, **sections):
    async def ask(name, kind):
        reply = response(dns.message.make_query(name, kind), *records, **sections)
        return dns.message.from_wire(reply.to_wire(max_size=65535))

    try:
        return asyncio.run(answers.resolve(SimpleNamespace(ask=ask), "n0.test", answers.A))
    except UpstreamFailed as error:
        raise Refused(error) from None


@tried("a query", wire.MAX_QUERY_SIZE, says="longer than {} bytes")
def _(size):
    def query(padding):
        options = [dns.edns.GenericOption(dns.edns.PADDING, bytes(padding))]
        return dns.message.make_query("a.test", "A", use_edns=0, options=options).to_wire(max_size=65535)

    question = wire.read_question(query(size - len(query(0))))
    if question.fault:
        raise Refused(question.fault[1])


@tried("CNAMEs in a chain", answers.MAX_CNAMES, says="more than {} ")
def _(count):
    chain = [f"n{number}.test 60 CNAME n{number + 1}.test." for number in range(count)]
    assert resolved(*chain, f"n{count}.test 60 A 203.0.113.1").addresses


@tried("records in an answer", answers.MAX_RECORDS)
def _(count):
    records = [f"n0.test 60 A 10.0.{number // 256}.{number % 256}" for number in range(count)]
    kept(len(resolved(*records).records), count)


@tried("TTL of an answer", answers.MAX_TTL, answers.MIN_TTL)
def _(seconds):
    kept(resolved(f"n0.test {seconds} A 203.0.113.1").ttl, seconds)


@tried("TTL of a negative answer", answers.MAX_NEGATIVE_TTL, answers.NEGATIVE_TTL_WITHOUT_SOA)
def _(seconds):
    kept(resolved(authority=[f"test {seconds} SOA ns.test. a.test. 1 1 1 1 {seconds}"]).ttl, seconds)


@tried("names that have an address in a cell", fake_ip.MAX_NAMES, scaled=200)
def _(count, monkeypatch):
    monkeypatch.setattr(fake_ip, "MAX_NAMES", 200)
    names = fake_ip.Pool(ipaddress.ip_network("198.18.0.0/15"))
    given = [names.address_of(parse_host(f"n{number}.test")) for number in range(count)]
    kept(sum(names.name_at(address) is not None for address in given), count)


@tried("a UDP reply", wire._PLAIN_UDP_SIZE, wire._EDNS_UDP_SIZE, says="truncated")
def _(size):
    question = wire.read_question(dns.message.make_query("a.test", "TXT").to_wire())

    def reply(data):
        return b"id" + wire.records_reply(question, (data,), 60, over_tcp=False)

    sent = reply(bytes(size - len(reply(b""))))
    if int.from_bytes(sent[2:4]) & dns.flags.TC:
        raise Refused("truncated")
    assert len(sent) == size
