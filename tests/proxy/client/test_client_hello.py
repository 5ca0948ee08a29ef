import random

import pytest

from outgate.proxy.client.client_hello import BadClientHello, ClientHelloReader
from tests.lab.hellos import BAD, DECOY_ECH, NAMED, extension, hello, real_hello, records, sni


def name_in(data):
    reader = ClientHelloReader()
    assert reader.read(data)
    return reader.server_name


@pytest.mark.parametrize("size", [1, 3, 100, 1 << 14])
def test_openssls_hello_is_read_however_it_is_cut_and_however_it_arrives(size):
    data, reader = records(real_hello("origin.test")[5:], size), ClientHelloReader()
    assert not any(reader.read(data[:end]) for end in range(len(data)))
    assert reader.read(data)
    assert reader.server_name == "origin.test"


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (hello(), None),
        (hello(DECOY_ECH), None),
        (hello(DECOY_ECH, NAMED), "origin.test"),
        (hello(extension(21, bytes(20_000)), NAMED), "origin.test"),
        (hello(NAMED) + b"\x17\3\3\0\5early", "origin.test"),
        (hello(sni(b"origin.test\n")), "origin.test\n"),
    ],
    ids=["no extensions", "no name", "decoy ECH", "two records", "early data", "name kept as sent"],
)
def test_the_name(data, name):
    assert name_in(data) == name


@pytest.mark.parametrize("case", BAD)
def test_a_hello_that_could_be_read_two_ways_is_an_error(case):
    with pytest.raises(BadClientHello):
        ClientHelloReader().read(BAD[case])


def test_damage_raises_nothing_but_bad_hello():
    chance, whole, rejected = random.Random(1), hello(DECOY_ECH, NAMED), 0
    for _ in range(5000):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 255, chance.randrange(256)])
        try:
            ClientHelloReader().read(data)
        except BadClientHello:
            rejected += 1
    assert 0 < rejected < 5000
