import asyncio
from ipaddress import ip_address

import pytest

from outgate.resolver.answers import AAAA, A
from outgate.resolver.lookup import LookupFailed, LookupLimits, Lookups
from tests.resolver.recording import response, until

V4, V6 = ip_address("203.0.113.1"), ip_address("2001:db8::1")
SOA = "test {} SOA ns.test. admin.test. 1 1 1 1 {}"


@pytest.fixture
def make(upstream, clock):
    def make(hosts=None, **limits):
        limits = {"deadline": 60, "retry_interval": 60, "wait_for_ipv6": 60, "wait_for_ipv4": 60, **limits}
        return Lookups([upstream.endpoint], hosts, limits=LookupLimits(**limits), clock=clock)

    return make


async def test_both_families_are_cached_until_their_ttl_ends(make, upstream, clock):
    upstream.records.append("ok.test 60 AAAA 2001:db8::1")
    lookups = make()
    assert lookups.cached("ok.test") is None
    assert await lookups.addresses("ok.test") == (V4, V6)
    clock.now += 59
    assert lookups.cached("ok.test") == await lookups.addresses("ok.test") == (V4, V6)
    assert sorted(upstream.questions) == ["ok.test A", "ok.test AAAA"]
    clock.now += 1
    assert lookups.cached("ok.test") is None


@pytest.mark.parametrize(("given", "kept"), [(0, 1), (90, 90), (10**9, 3600)])
async def test_ttls_are_clamped(make, upstream, given, kept):
    upstream.records = [f"ok.test {given} A 203.0.113.1"]
    assert (await make().fetch("ok.test", A))[1] == kept


@pytest.mark.parametrize(("rcode", "cause"), [("NXDOMAIN", "does not exist"), ("NOERROR", "has no address")])
@pytest.mark.parametrize(
    ("authority", "kept"),
    [
        ([SOA.format(30, 100)], 30),
        ([SOA.format(100, 20)], 20),
        ([SOA.format(9999, 9999)], 300),
        (["other" + SOA.format(100, 100)], 5),
        ([], 5),
    ],
)
async def test_negative_answers_are_cached_by_the_soa(make, upstream, clock, rcode, cause, authority, kept):
    upstream.script = lambda query: [response(query, authority=authority, rcode=rcode)]
    lookups = make()
    with pytest.raises(LookupFailed, match=cause):
        await lookups.addresses("ok.test")
    clock.now += kept - 0.5
    with pytest.raises(LookupFailed, match=cause):
        lookups.cached("ok.test")
    clock.now += 0.5
    assert lookups.cached("ok.test") is None


async def test_a_failure_is_an_error_and_is_soon_forgotten(make, upstream, clock):
    lookups = make()
    upstream.script = lambda query: [response(query, "ok.test 60 A 203.0.113.1", rcode="SERVFAIL")]
    for _ in range(2):
        with pytest.raises(LookupFailed, match="answered SERVFAIL") as failed:
            await lookups.addresses("ok.test")
    assert not failed.value.timed_out
    assert len(upstream.seen) == 2
    del upstream.script
    clock.now += 1
    assert await lookups.addresses("ok.test") == (V4,)


async def test_silence_ends_at_the_deadline(make, upstream):
    upstream.silent_for = {"A", "AAAA"}
    with pytest.raises(LookupFailed, match="in time") as failed:
        await make(deadline=0.05).addresses("ok.test")
    assert failed.value.timed_out


@pytest.mark.parametrize("rcode", ["NXDOMAIN", "SERVFAIL"])
@pytest.mark.parametrize(("broken", "left"), [(A, V6), (AAAA, V4)])
async def test_one_broken_family_leaves_the_other(make, upstream, rcode, broken, left):
    upstream.records.append("ok.test 60 AAAA 2001:db8::1")
    upstream.script = lambda query: [
        response(query, rcode=rcode) if query.question[0].rdtype == broken else upstream.from_records(query)
    ]
    lookups = make()
    assert await lookups.addresses("ok.test") == lookups.cached("ok.test") == (left,)


@pytest.mark.parametrize(
    ("slow", "left", "limit"), [("A", V6, "wait_for_ipv4"), ("AAAA", V4, "wait_for_ipv6")]
)
async def test_a_slow_family_is_waited_for_once_and_joins_later(make, upstream, slow, left, limit):
    upstream.records.append("ok.test 60 AAAA 2001:db8::1")
    upstream.silent_for = {slow}
    lookups = make(**{limit: 0.01})
    assert await lookups.addresses("ok.test") == lookups.cached("ok.test") == (left,)
    upstream.release()
    await until(lambda: lookups.cached("ok.test") == (V4, V6))


async def test_an_empty_family_does_not_cut_the_wait_for_the_other(make, upstream):
    upstream.silent_for = {"A"}
    lookups = make(wait_for_ipv4=0, wait_for_ipv6=0)
    waiter = asyncio.create_task(lookups.addresses("ok.test"))
    await until(lambda: lookups.known("ok.test", AAAA))
    await asyncio.sleep(0.02)
    upstream.release()
    assert await waiter == (V4,)


async def test_lookups_merge_and_survive_a_cancelled_waiter(make, upstream):
    upstream.silent_for = {"A", "AAAA"}
    lookups = make()
    leaving = [
        asyncio.create_task(call) for call in (lookups.fetch("ok.test", A), lookups.addresses("ok.test"))
    ]
    staying = [asyncio.create_task(lookups.addresses("ok.test")) for _ in range(20)]
    await until(lambda: len(upstream.seen) == 2)
    for task in leaving:
        task.cancel()
    await asyncio.wait(leaving)
    upstream.release()
    assert await asyncio.gather(*staying) == [(V4,)] * 20
    assert len(upstream.seen) == 2


async def test_lookups_in_flight_are_bounded(make, upstream):
    upstream.silent_for = {"A", "AAAA"}
    lookups = make(in_flight=2)
    first = asyncio.create_task(lookups.addresses("first.test"))
    await until(lambda: len(upstream.seen) == 2)
    with pytest.raises(LookupFailed, match="too many"):
        await lookups.addresses("ok.test")
    upstream.release()
    await asyncio.gather(first, return_exceptions=True)
    assert await lookups.addresses("ok.test") == (V4,)


async def test_the_cache_is_bounded_and_keeps_what_is_used(make):
    lookups = make(cache_bytes=5000)
    for number in range(30):
        await lookups.fetch("ok.test", A)
        await lookups.fetch(f"n{number}.test", A)
    assert lookups.known("ok.test", A) and lookups.known("n29.test", A)
    assert not lookups.known("n0.test", A)


async def test_the_hosts_file_answers_both_families_and_is_reread(make, upstream, clock, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_bytes(
        b"\xef\xbb\xbf10.0.0.1\tOK.test. alias # not.test\r\n10.0.0.1 alias\nnonsense \xff\n"
        b"fe80::1%lo alias\n2001:db8::1 alias\n"
    )
    lookups = make(hosts)
    assert lookups.cached("ok.test") == (ip_address("10.0.0.1"),)
    assert await lookups.addresses("alias") == (ip_address("10.0.0.1"), V6)
    assert lookups.cached("not.test") is None
    hosts.write_text("10.0.0.2 ok.test")
    clock.now += 1
    assert await lookups.addresses("ok.test") == (ip_address("10.0.0.2"),)
    assert not upstream.seen
    hosts.unlink()
    clock.now += 1
    assert await lookups.addresses("ok.test") == (V4,)
