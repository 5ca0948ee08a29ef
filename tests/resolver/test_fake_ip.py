from ipaddress import IPv4Network

from outgate.policy.hosts import parse_host
from outgate.resolver.fake_ip import MAX_NAMES, Pool


def name(number):
    return parse_host(f"n{number}.test")


def test_a_forgotten_names_address_rests_before_it_is_given_again():
    pool = Pool(IPv4Network("198.18.0.0/24"))
    first = pool.address_of(name(0))
    later = [pool.address_of(name(number)) for number in range(1, 254)]
    assert len({first, *later}) == 254
    assert pool.name_at(first) is None
    assert pool.address_of(name(254)) == first
    assert pool.name_at(first) == name(254)


def test_a_name_in_use_keeps_its_address():
    pool = Pool(IPv4Network("198.18.0.0/24"))
    asked, dialled = pool.address_of(name("asked")), pool.address_of(name("dialled"))
    for number in range(1000):
        assert pool.address_of(name(number)) not in (asked, dialled)
        assert pool.address_of(name("asked")) == asked
        assert pool.name_at(dialled) == name("dialled")


def test_a_wide_pool_holds_a_bounded_number_of_names():
    pool = Pool(IPv4Network("10.0.0.0/8"))
    given = [pool.address_of(name(number)) for number in range(MAX_NAMES + 5)]
    assert [pool.name_at(address) for address in given[:6]] == [None] * 5 + [name(5)]
