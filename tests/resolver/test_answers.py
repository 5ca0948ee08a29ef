import dns.rdata
import pytest
from dns.rdatatype import RdataType

from outgate.resolver.answers import MAX_CNAMES, A, resolve
from outgate.resolver.upstream import UpstreamFailed, Upstreams
from tests.resolver.recording import response


@pytest.fixture
def ask(upstream, clock):
    return lambda name, kind=A: resolve(Upstreams([upstream.endpoint], clock, 60), name, kind)


async def test_only_the_chain_from_the_asked_name_is_believed(ask, upstream):
    upstream.script = lambda query: [
        response(
            query,
            "CDN.test 60 A 203.0.113.1",
            "unrelated.test 60 A 203.0.113.66",
            "ok.test 60 A 203.0.113.67",
            "ok.test 20 CNAME cdn.test.",
            additional=["cdn.test 60 A 203.0.113.68"],
        )
    ]
    answer = await ask("ok.test")
    assert (list(map(str, answer.addresses)), answer.ttl) == (["203.0.113.1"], 20)
    assert upstream.questions == ["ok.test A"]


async def test_an_unfinished_chain_is_chased(ask, upstream):
    upstream.records += ["a.test 10 CNAME b.test.", "b.test 60 CNAME ok.test."]
    answer = await ask("a.test")
    assert (list(map(str, answer.addresses)), answer.ttl) == (["203.0.113.1"], 10)
    assert upstream.questions == ["a.test A", "b.test A", "ok.test A"]


async def test_a_chain_that_ends_in_no_data_is_not_chased(ask, upstream):
    soa = "test 60 SOA ns.test. admin.test. 1 1 1 1 60"
    upstream.script = lambda query: [response(query, "a.test 60 CNAME b.test.", authority=[soa])]
    assert (await ask("a.test")).records == ()
    assert len(upstream.seen) == 1


@pytest.mark.parametrize(
    "records",
    [
        ["n0.test 60 CNAME n0.test."],
        ["n0.test 60 CNAME n1.test.", "n1.test 60 CNAME N0.test."],
        [f"n{n}.test 60 CNAME n{n + 1}.test." for n in range(100)],
    ],
)
async def test_loops_and_endless_chains_fail(ask, upstream, records):
    upstream.records = records
    with pytest.raises(UpstreamFailed, match="CNAME chain"):
        await ask("n0.test")
    assert len(upstream.seen) <= MAX_CNAMES + 1


@pytest.mark.parametrize(
    ("kind", "given", "kept"),
    [
        ("HTTPS", "1 . alpn=h2 ipv4hint=10.0.0.1 ipv6hint=fd00::1", "1 . alpn=h2"),
        ("SVCB", "1 . mandatory=port,ipv4hint port=8 ipv4hint=10.0.0.1", "1 . mandatory=port port=8"),
        ("HTTPS", "1 . mandatory=ipv4hint ipv4hint=10.0.0.1", "1 ."),
        ("MX", "10 mail.ok.test.", "10 mail.ok.test."),
        ("CNAME", "cdn.test.", "cdn.test."),
    ],
)
async def test_other_types_are_kept_without_address_hints(ask, upstream, kind, given, kept):
    upstream.records = [f"ok.test 60 {kind} {given}"]
    answer = await ask("ok.test", RdataType[kind])
    assert answer.records == (dns.rdata.from_text("IN", kind, kept).to_wire(),)
