"""No test here opens a socket: the addresses are only judged."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.base.errors import OutgateError
from outgate.policy.address_guard import Guard, parse_networks
from tests.policy.asking import seeded

EVERYTHING = (ip_network("0.0.0.0/0"), ip_network("::/0"))
METADATA = [
    *("169.254.169.254", "169.254.170.2", "169.254.170.23", "169.254.42.42", "168.63.129.16"),
    *("100.100.100.200", "192.0.0.192", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"),
    *("fd00:c1::a9fe:a9fe", "fd00:42::42", "fd00:a9fe:a9fe::1", "::ffff:a9fe:a9fe", "64:ff9b::a83f:8110"),
]


def reason(address, private=(), port=443, guard=None):
    refused = (guard or Guard()).why_refused(ip_address(address), port, private)
    return refused and refused[0]


@pytest.mark.parametrize("address", METADATA)
def test_metadata_never_opens(address):
    assert reason(address, EVERYTHING) == "metadata_address"


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "0.1.2.3", "::", "::ffff:0.0.0.0", "224.0.0.1", "ff02::1", "255.255.255.255"),
        *("169.254.1.1", "fe80::1", "::a9fe:a9fe", "2002:a9fe:a9fe::", "64:ff9b:1::a9fe:a9fe", "2001::1"),
    ],
)
def test_other_addresses_that_never_open(address):
    assert reason(address, EVERYTHING) == "private_address"


@pytest.mark.parametrize(
    "address", ["127.0.0.1", "::1", "10.1.2.3", "100.64.0.1", "fd12::1", "64:ff9b::a00:1"]
)
def test_private_opens_only_its_own_range(address):
    assert reason(address) == reason(address, [ip_network("192.168.0.0/16")]) == "private_address"
    assert reason(address, EVERYTHING) is None


def test_own_addresses_are_private_and_listeners_never_open():
    guard = Guard([ip_network("203.0.113.0/24")])
    guard.set_own(
        [ip_address("203.0.113.1"), ip_address("11.0.0.1")],
        [(ip_address("0.0.0.0"), 8080), (ip_address("127.0.0.1"), 9080)],
    )
    assert reason("203.0.113.2", port=8080, guard=guard) is None
    for own in ("203.0.113.1", "11.0.0.1", "::ffff:11.0.0.1", "127.9.9.9", "::1"):
        assert reason(own, guard=guard) == "private_address"
        assert reason(own, EVERYTHING, guard=guard) is None
        assert reason(own, EVERYTHING, 8080, guard) == "private_address"
    assert reason("::ffff:127.0.0.1", EVERYTHING, 9080, guard) == "private_address"
    assert reason("127.0.0.2", EVERYTHING, 9080, guard) is None


@pytest.mark.parametrize(
    "network",
    ["127.1.0.0/16", "0.0.0.0/0", "::/0", "169.254.3.0/24", "fe80::/64", "100.64.0.0/10", "fd00::/8"],
)
def test_assume_public_refuses_guarded_ranges(network):
    with pytest.raises(OutgateError, match="never public"):
        Guard([ip_network(network)])


def test_assume_public_does_not_open_multicast():
    assert reason("224.0.0.1", guard=Guard([ip_network("224.0.0.0/4")])) == "private_address"


def test_parse_networks():
    networks = parse_networks(["10.0.0.0/8, ::1", "192.0.2.1"], "--flag")
    assert list(map(str, networks)) == ["10.0.0.0/8", "::1/128", "192.0.2.1/32"]
    for bad in ("", "a.test", "10.0.0.1/8", "10.0.0.0/33", "::ffff:0:0/96", "fe80::%1/64", "010.0.0.0/8"):
        with pytest.raises(OutgateError, match="--flag"):
            parse_networks([bad], "--flag")


def public_v4(a, b, c, d):
    return not (
        a in (0, 10, 127)
        or a >= 224
        or (a == 100 and 64 <= b <= 127)
        or (a == 172 and 16 <= b <= 31)
        or (a, b) in ((169, 254), (192, 168), (198, 18), (198, 19))
        or (a, b, c) in ((192, 0, 0), (192, 0, 2), (192, 88, 99), (198, 51, 100), (203, 0, 113))
        or (a, b, c, d) == (168, 63, 129, 16)
    )


def public_v6(first, second):
    return 0x2000 <= first <= 0x3FFF and not (
        (first == 0x2001 and (second < 0x200 or second == 0xDB8))
        or first == 0x2002
        or (first == 0x3FFF and second < 0x1000)
    )


def near(*values):
    return sorted({value + step for value in values for step in (-1, 0, 1)} - {-1})


def test_the_edges_of_every_range():
    for a in near(0, 10, 100, 127, 169, 172, 192, 198, 203, 224, 240, 254):
        for b in near(0, 16, 19, 31, 51, 64, 88, 127, 168, 254):
            for c in near(0, 2, 99, 113, 254):
                for d in (0, 255):
                    assert (reason(bytes((a, b, c, d))) is None) == public_v4(a, b, c, d), (a, b, c, d)
    for first in near(0, 0x2000, 0x2002, 0x3FFF, 0xFC00, 0xFFFE):
        for second in near(0, 0x200, 0xDB8, 0x1000, 0xFFFE):
            for rest in (0, 2**96 - 1):
                address = IPv6Address(first << 112 | second << 96 | rest)
                assert (reason(address) is None) == public_v6(first, second), address


@seeded
@given(st.ip_addresses(v=4) | st.binary(min_size=4, max_size=4).map(IPv4Address))
def test_ipv4_is_judged_the_same_however_it_is_wrapped(address):
    assert (reason(address) is None) == public_v4(*address.packed)
    assert address.is_global or reason(address) is not None
    for prefix in ("::ffff:", "64:ff9b::"):
        for private in ((), EVERYTHING):
            assert reason(f"{prefix}{address}", private) == reason(address, private)


@seeded
@given(st.integers(0x100, 0xFFFF), st.integers(0, 0xFFFF), st.integers(0, 2**96 - 1))
def test_ipv6(first, second, rest):
    assert (reason(IPv6Address(first << 112 | second << 96 | rest)) is None) == public_v6(first, second)


def test_what_is_forbidden_stays_shut_until_its_key_is_given_other_endpoints():
    guard, far, own = Guard(), ip_address("10.9.0.1"), ip_address("10.0.0.1")
    guard.set_own([own], [])
    guard.forbid("the store", [(far, 6379), (ip_address("127.0.0.1"), 6380), (own, 6381)])
    guard.forbid("a parent proxy", [(far, 3128)])
    shut = [(far, 6379), (ip_address("::ffff:10.9.0.1"), 6379), (own, 6380), (ip_address("::1"), 6381)]
    for address, port in shut:
        assert guard.why_refused(address, port, EVERYTHING)[1] == "the store, which no policy can open"
    for address, port in [(far, 6380), (own, 6379), (far, None)]:
        assert guard.why_refused(address, port, EVERYTHING) is None
    guard.forbid("the store", [])
    assert guard.why_refused(far, 6379, EVERYTHING) is None
    assert guard.why_refused(far, 3128, EVERYTHING)
