"""DNS in both directions, and the kernel's reports of refused packets."""

import struct
from types import SimpleNamespace

import dns.exception
import dns.message
import dns.rdata
import dns.rrset

from outgate.policy.model import Reason
from outgate.proxy.listener.nflog import Unreadable, read_attempt
from outgate.resolver import answers, upstream
from outgate.resolver.wire import HEADER_SIZE, empty_reply, read_question, records_reply
from tests.fuzz.target import completed, target


def _query(name, kind, **options):
    return dns.message.make_query(name, kind, id=0, **options)


def _response(kind, *records, authority=()):
    response = dns.message.make_response(_query("a.test.", kind))
    for section, lines in ((response.answer, records), (response.authority, authority)):
        for name, rdtype, text in (line.split(" ", 2) for line in lines):
            section.append(dns.rrset.from_text(name, 60, "IN", rdtype, text))
    return response.to_wire()


def _report(packet):
    attributes = struct.pack("=HH4sHH", 8, 1, bytes(4), 4 + len(packet), 9) + packet
    return struct.pack("=IH14x", 20 + len(attributes), 4 << 8) + attributes


@target(
    _query("Origin.test", "A").to_wire(),
    _query("a\\.b.test", "HTTPS", use_edns=0, want_dnssec=True, pad=16).to_wire(),
    _query(".".join(["a" * 63] * 3 + ["b" * 61]), "ANY", use_edns=1).to_wire(),
)
def dns_question(data):
    if len(data) < HEADER_SIZE:
        return False
    question = read_question(data)
    code = question.fault[0] if question.fault else 5
    refusal = data[:2] + empty_reply(question, code, Reason.HOST_NOT_ALLOWED)
    assert len(refusal) <= len(data) + 32  # no use for amplification
    assert dns.message.from_wire(refusal).rcode() == code or question.flags & 0x7800
    if question.labels is None:
        return False
    theirs = dns.message.from_wire(data, question_only=True)
    (asked,) = theirs.question
    assert (asked.name.labels[:-1], asked.rdtype) == (question.labels, question.record_type)
    assert question.name.isascii() and question.name.isprintable()
    assert question.query is None or question.query.host.text == asked.name.to_text(True).lower()
    assert theirs.is_response(dns.message.from_wire(refusal))
    return True


@target(
    _response("A", "a.test. CNAME b.test.", "b.test. A 203.0.113.9", "c.test. A 10.0.0.1"),
    _response("AAAA", "a.test. AAAA 2001:db8::1"),
    _response("HTTPS", "a.test. HTTPS 1 b.test. mandatory=alpn,ipv4hint alpn=h2 ipv4hint=10.0.0.1"),
    _response("MX", "a.test. MX 1 mail.a.test."),
    _response("TXT", authority=["test. SOA ns.test. root.test. 1 2 3 4 5"]),
)
def dns_answer(data):
    kind = int.from_bytes(data[20:22])  # of the question that it repeats
    question = read_question(b"\0\0\1\0\0\1" + bytes(6) + b"\1a\4test\0" + kind.to_bytes(2) + b"\0\1")
    if question.fault or not (response := upstream._response_to(_query("a.test.", kind), data)):
        return False
    asked = []

    async def ask(name, record_type):
        asked.append(name)
        assert len(asked) <= answers.MAX_CNAMES + 1
        return response

    try:
        answer = completed(answers.resolve(SimpleNamespace(ask=ask), "a.test", kind))
    except upstream.UpstreamFailed:
        return False
    assert answers.MIN_TTL <= answer.ttl <= answers.MAX_TTL and len(answer.records) <= answers.MAX_RECORDS
    if kind in (answers.A, answers.AAAA):  # every address that is given out can be vetted
        assert tuple(address.packed for address in answer.addresses) == answer.records
    reply = b"\0\0" + records_reply(question, answer.records, answer.ttl, False)
    assert len(reply) <= 512
    for rrset in dns.message.from_wire(reply).answer:
        assert (rrset.name.to_text(), rrset.rdtype) == ("a.test.", kind)
        assert not any({4, 6} & set(getattr(record, "params", ())) for record in rrset)  # address hints
    return True


@target(
    _report(b"\x45" + bytes(8) + b"\x11\0\0" + bytes(range(8)) + b"\0\1\0\x35"),
    _report(b"\x60" + bytes(5) + b"\6\0" + bytes(range(32)) + b"\0\1\1\xbb"),
)
def nflog(data):
    try:
        attempt = read_attempt(data)
    except Unreadable:
        return False
    assert attempt.source.packed + attempt.address.packed in data and attempt.protocol.isalnum()
    assert attempt.port is None or attempt.port.to_bytes(2) in data
    for other in (data[:-4], data + bytes(4)):
        try:
            read_attempt(other)
        except Unreadable:
            continue
        raise AssertionError("a report of another length than it states was read")
    return True
