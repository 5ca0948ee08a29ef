import contextlib
import random
import struct
from ipaddress import ip_address

import pytest

from outgate.proxy.listener.nflog import Attempt, Unreadable, read_attempt

SOURCE, TARGET = ip_address("192.0.0.2"), ip_address("203.0.113.9")


def packet(protocol=17, fragment=0, options=b""):
    head = struct.pack("!B5xHxB2x", 0x45 + len(options) // 4, fragment, protocol)
    return head + SOURCE.packed + TARGET.packed + options + struct.pack("!HH", 40000, 443)


def report(*packets, kind=0x400):
    body = b"".join(struct.pack("=HH", 4 + len(one), 9) + one + bytes(-len(one) % 4) for one in packets)
    return struct.pack("=IH14x", 20 + len(body), kind) + body


@pytest.mark.parametrize(
    ("sent", "protocol", "port"),
    [
        (packet(), "udp", 443),
        (packet(options=bytes(8)), "udp", 443),
        (packet(fragment=3), "udp", None),
        (packet()[:22], "udp", None),
        (packet(protocol=1), "icmp", None),
        (packet(protocol=250), "250", None),
    ],
)
def test_what_is_read(sent, protocol, port):
    assert read_attempt(report(sent)) == Attempt(SOURCE, TARGET, protocol, port)


@pytest.mark.parametrize(
    "message",
    [
        b"",
        report(),
        report(packet(), packet()),
        report(packet(), kind=2),
        report(packet())[:-1],
        report(packet()) * 2,
        report(packet()[:19]),
        report(b"\x41" + packet()[1:]),
        report(b"\x60" + bytes(30)),
        report(packet())[:20] + bytes(28),
    ],
)
def test_what_is_not(message):
    with pytest.raises(Unreadable):
        read_attempt(message)


def test_damage_causes_no_other_error():
    dice, read = random.Random(0), 0
    for _ in range(3000):
        message = bytearray(report(packet()))
        message[dice.randrange(len(message))] = dice.randrange(256)
        with contextlib.suppress(Unreadable):
            read += bool(read_attempt(bytes(message)))
    assert 0 < read < 3000
