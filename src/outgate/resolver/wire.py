"""The DNS wire format: strict parsing of a client's query, and encoding of replies.

A query holds one question, at most an OPT record, and nothing else. dnslib's parser is not used, since it
follows compression pointers by recursion and accepts much malformed input. Parsing is one pass over a packet
of bounded size, and depends on nothing but the packet.

Replies are packed by dnslib behind a cache. The cache key is everything that goes into a reply, including the
checked records and the TTL, so an entry cannot outlive a policy, cross sessions or hold a stale TTL.
"""

import re
import struct
from dataclasses import dataclass
from functools import lru_cache

import dns.rdatatype
from dns.rdatatype import RdataType
from dnslib import CLASS, EDNS0, RCODE, RD, RR, DNSHeader, DNSLabel, DNSQuestion, DNSRecord, EDNSOption

from outgate.policy.hosts import Host, InvalidHost, parse_host
from outgate.policy.model import Query, Reason
from outgate.resolver.answers import A
from outgate.resolver.fake_ip import TTL, Pool

HEADER_SIZE = 12
MAX_QUERY_SIZE = 1232
RESPONSE_FLAG = 0x8000
OPCODE_BITS = 0x7800
BADVERS = 16

_MAX_LABEL = 63
_MAX_NAME = 255
_OPT_START = b"\0\0\x29"  # the root name, and type 41
_ODD_BYTE = re.compile(rb"[^a-z0-9_-]")


@dataclass(frozen=True, slots=True)
class Edns:
    payload: int
    version: int
    dnssec_ok: bool


@dataclass(frozen=True, slots=True, eq=False)
class Question:
    """A parsed query, without its id."""

    flags: int
    labels: tuple[bytes, ...] | None = None  # in the client's letter case; None if unreadable
    record_type: int = 0
    record_class: int = 0
    edns: Edns | None = None
    name: str | None = None  # for the journal: lower case, with unusual bytes as \DDD
    type_name: str | None = None
    query: Query | None = None  # None if the name is not a valid host name
    fault: tuple[int, str] | None = None  # why it is not served: a response code and a message


def read_question(packet: bytes) -> Question:
    """Parse a packet that is at least as long as a header."""
    if len(packet) > MAX_QUERY_SIZE:
        return _malformed(int.from_bytes(packet[2:4]), f"it is longer than {MAX_QUERY_SIZE} bytes")
    return _read(packet[2:])


@lru_cache(maxsize=4096)
def _read(body: bytes) -> Question:
    flags, *counts = struct.unpack_from("!5H", body)
    if flags & RESPONSE_FLAG:
        return _malformed(flags, "it is a response")
    if flags & OPCODE_BITS:
        return Question(flags, fault=(RCODE.NOTIMP, "Only standard DNS queries are served."))
    if counts not in ([1, 0, 0, 0], [1, 0, 0, 1]):
        return _malformed(flags, "it must hold one question and no records")
    try:
        labels, rest = _read_labels(body[HEADER_SIZE - 2 :])
        record_type, record_class = struct.unpack_from("!HH", rest)
        edns = _read_edns(rest[4:]) if counts[3] else None
    except (IndexError, struct.error):
        return _malformed(flags, "it ends early")
    except ValueError as error:
        return _malformed(flags, str(error))
    if edns is None and rest[4:]:
        return _malformed(flags, "bytes follow its question")
    name = b".".join(_ODD_BYTE.sub(_escape, label.lower()) for label in labels).decode() or "."
    type_name = dns.rdatatype.to_text(RdataType.make(record_type))
    query, fault = _query(name, type_name), _unsupported(record_type, record_class, edns)
    return Question(flags, labels, record_type, record_class, edns, name, type_name, query, fault)


def _read_labels(data: bytes) -> tuple[tuple[bytes, ...], bytes]:
    labels, offset = [], 0
    while length := data[offset]:
        if length > _MAX_LABEL:
            raise ValueError("its name has a pointer or an over-long label")
        labels.append(data[offset + 1 : offset + 1 + length])
        offset += 1 + length
        if offset >= _MAX_NAME:
            raise ValueError("its name is too long")
    return tuple(labels), data[offset + 1 :]


def _read_edns(data: bytes) -> Edns:
    start, payload, _, version, flags, length = struct.unpack_from("!3sHBBHH", data)
    if start != _OPT_START:
        raise ValueError("its additional record is not OPT")
    options = data[11:]
    offset = 0
    while offset < len(options):
        offset += 4 + struct.unpack_from("!HH", options, offset)[1]
    if not offset == length == len(options):
        raise ValueError("its OPT record has a wrong length")
    return Edns(payload, version, bool(flags & 0x8000))


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\%03d" % match[0][0]


def _query(name: str, type_name: str) -> Query | None:
    # A dot inside a label would be read as two labels, so only plain labels reach the policy.
    if "\\" in name:
        return None
    try:
        host = parse_host(name)
    except InvalidHost:
        return None
    return Query(host, type_name) if host.address is None and host.text == name else None


def _unsupported(record_type: int, record_class: int, edns: Edns | None) -> tuple[int, str] | None:
    if edns and edns.version:
        return BADVERS, "Only EDNS version 0 is served."
    if record_class != CLASS.IN:
        return RCODE.NOTIMP, "Only the DNS class IN is served."
    # ANY and zone transfers would bring back records of types that no rule lists.
    if dns.rdatatype.is_metatype(RdataType.make(record_type)):
        return RCODE.NOTIMP, "A DNS query must ask for one type of record."
    return None


def _malformed(flags: int, cause: str) -> Question:
    return Question(flags, fault=(RCODE.FORMERR, f"The DNS query is malformed: {cause}."))


_PLAIN_UDP_SIZE = 512
_EDNS_UDP_SIZE = 1232
_TCP_SIZE = 65535
_CACHED_RECORD_BYTES = 512

_ECHOED_FLAGS = OPCODE_BITS | 0x0100 | 0x0010  # the opcode, "recursion desired" and "checking disabled"
_RECURSION_AVAILABLE = 0x0080
_TRUNCATED = 0x0200

# RFC 8914: 0 is Other, 15 Blocked, 18 Prohibited, 21 Not Supported, 22 No Reachable Authority.
_EXTENDED_ERROR_OPTION = 15
_BLOCKED = 15
_EXTENDED_ERRORS = {
    Reason.NO_SESSION: 18,
    Reason.INVALID_REQUEST: 21,
    Reason.UPSTREAM_ERROR: 22,
    Reason.AUDIT_UNAVAILABLE: 0,
    Reason.STORE_UNAVAILABLE: 0,
    Reason.INTERNAL_ERROR: 0,
    Reason.RATE_LIMITED: 18,
    Reason.BUDGET_EXHAUSTED: 18,
}


def records_reply(question: Question, records: tuple[bytes, ...], ttl: int, over_tcp: bool) -> bytes:
    """Return a NOERROR reply without its id. If it is too large for the client, it is empty and truncated."""
    pack = _pack_cached if sum(map(len, records)) <= _CACHED_RECORD_BYTES else _pack
    reply = pack(question, RCODE.NOERROR, None, records, ttl, 0)
    size = 2 + len(reply)
    if size <= _PLAIN_UDP_SIZE or size <= _size_limit(question, over_tcp):
        return reply
    return _pack_cached(question, RCODE.NOERROR, None, (), 0, _TRUNCATED)


def pool_reply(question: Question, pool: Pool, name: Host, over_tcp: bool) -> bytes:
    """Return the reply to a cell's A or AAAA query, without its id. A pool has only IPv4 addresses."""
    records = (pool.address_of(name).packed,) if question.record_type == A else ()
    return records_reply(question, records, TTL, over_tcp)


def empty_reply(question: Question, code: int, reason: Reason | None = None) -> bytes:
    """Return a reply without records or id. It has no SOA, so no downstream cache keeps a denial."""
    return _pack_cached(question, code, reason, (), 0, 0)


def _size_limit(question: Question, over_tcp: bool) -> int:
    if over_tcp:
        return _TCP_SIZE
    return min(question.edns.payload, _EDNS_UDP_SIZE) if question.edns else _PLAIN_UDP_SIZE


def _pack(
    question: Question, code: int, reason: Reason | None, records: tuple[bytes, ...], ttl: int, flags: int
) -> bytes:
    flags |= RESPONSE_FLAG | _RECURSION_AVAILABLE | question.flags & _ECHOED_FLAGS | code & 0xF
    reply = DNSRecord(DNSHeader(id=0, bitmap=flags))
    if question.labels is not None:
        name = DNSLabel(question.labels)
        reply.add_question(DNSQuestion(name, question.record_type, question.record_class))
        reply.add_answer(*(RR(name, question.record_type, ttl=ttl, rdata=RD(data)) for data in records))
    if question.edns:
        options = [] if reason is None else [_extended_error(reason)]
        edns_flags = "do" if question.edns.dnssec_ok else ""
        reply.add_ar(EDNS0(ext_rcode=code >> 4, flags=edns_flags, udp_len=_EDNS_UDP_SIZE, opts=options))
    return bytes(reply.pack()[2:])


_pack_cached = lru_cache(maxsize=4096)(_pack)


def _extended_error(reason: Reason) -> EDNSOption:
    code = _EXTENDED_ERRORS.get(reason, _BLOCKED)
    return EDNSOption(_EXTENDED_ERROR_OPTION, code.to_bytes(2) + reason.value.encode())
