import random
import struct

import dns.message
import dns.rcode
import pytest

from outgate.resolver.handler import Responder
from outgate.resolver.lookup import Lookups
from outgate.sessions.session import Session
from tests.resolver.recording import summary
from tests.sessions.budgeting import default_budgets

TYPE_A = b"\0\1\0\1"
QUESTION = b"\2ok\4test\0" + TYPE_A
OPT = b"\0\0\x29\4\xd0\0\0\0\0"


def packet(body, flags=0x0100, counts=(1, 0, 0, 0)):
    return struct.pack("!6H", 7, flags, *counts) + body


def with_additional(record):
    return packet(QUESTION + record, counts=(1, 0, 0, 1))


@pytest.fixture
def respond(rig):
    rig.hosts.write_text("203.0.113.1 ok.test\n")
    session = Session("default", rig.policy("allow: [ok.test]"), rig.guard)
    responder = Responder(Lookups([], rig.hosts), rig.recorder, default_budgets(), max_waiting=1)
    return lambda data: responder.respond(data, "127.0.0.1", lambda _: session, over_tcp=False)


BAD = {
    "no question": (packet(b"", counts=(0, 0, 0, 0)), "FORMERR"),
    "two questions": (packet(QUESTION * 2, counts=(2, 0, 0, 0)), "FORMERR"),
    "an answer": (packet(QUESTION, counts=(1, 1, 0, 0)), "FORMERR"),
    "trailing bytes": (packet(QUESTION + b"x"), "FORMERR"),
    "cut short": (packet(QUESTION[:-1]), "FORMERR"),
    "long label": (packet(b"\x40" + b"a" * 64 + b"\0" + TYPE_A), "FORMERR"),
    "long name": (packet(b"\1a" * 126 + b"\2aa\0" + TYPE_A), "FORMERR"),
    "pointer loop": (packet(b"\1a\xc0\x0e\xc0\x0c" + TYPE_A), "FORMERR"),
    "not OPT": (with_additional(b"\0\0\1" + bytes(8)), "FORMERR"),
    "bytes after OPT": (with_additional(OPT + b"\0\0" + bytes(4)), "FORMERR"),
    "option overruns": (with_additional(OPT + b"\0\4\0\x0a\0\x08"), "FORMERR"),
    "too long": (with_additional(OPT + struct.pack("!3H", 2004, 12, 2000) + bytes(2000)), "FORMERR"),
    "update": (packet(QUESTION, flags=5 << 11), "NOTIMP"),
    "chaos class": (packet(QUESTION[:-1] + b"\3"), "NOTIMP"),
    "ANY": (dns.message.make_query("ok.test", "ANY").to_wire(), "NOTIMP"),
    "AXFR": (dns.message.make_query("ok.test", "AXFR").to_wire(), "NOTIMP"),
    "EDNS 1": (dns.message.make_query("ok.test", "A", use_edns=1).to_wire(), "BADVERS"),
}


@pytest.mark.parametrize(("data", "code"), BAD.values(), ids=BAD)
async def test_a_bad_query_is_refused_and_recorded(rig, respond, data, code):
    reply = dns.message.from_wire(respond(data))
    assert (summary(reply)[0], reply.answer, reply.id) == (code, [], int.from_bytes(data[:2]))
    assert rig.events("verdict", "reason") == [("deny", "invalid_request")]


async def test_responses_and_scraps_are_never_answered(rig, respond):
    assert respond(packet(QUESTION, flags=0x8180)) is None
    assert respond(packet(bytes(2000), flags=0x8180)) is None
    assert respond(b"") is respond(bytes(11)) is None
    assert rig.events("reason") == [("invalid_request",)] * 2


async def test_the_longest_name_is_read(respond):
    reply = respond(packet(b"\1a" * 127 + b"\0" + TYPE_A))
    assert summary(dns.message.from_wire(reply)) == ["NXDOMAIN"]


async def test_damaged_queries_get_a_sound_reply_or_none(rig, respond):
    rng = random.Random(1)
    codes = set()
    for _ in range(3000):
        data = bytearray(with_additional(OPT + b"\0\6\0\x0a\0\2hi"))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        if reply := respond(bytes(data)):
            codes.add(dns.rcode.to_text(dns.message.from_wire(reply).rcode()))
            if dns.message.from_wire(reply).answer:
                assert data[12:25].lower() == QUESTION
    assert codes == {"NOERROR", "NXDOMAIN", "FORMERR", "NOTIMP", "BADVERS"}
