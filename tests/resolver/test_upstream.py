import asyncio
import socket

import dns.message
import dns.name
import pytest
from dns.rdatatype import RdataType

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint, bind
from outgate.resolver.upstream import UpstreamFailed, Upstreams, system_upstreams
from tests.resolver.recording import response, summary, until

GOOD = ["NOERROR", "203.0.113.1"]


async def ask(upstreams):
    return summary(await upstreams.ask(dns.name.from_text("ok.test"), RdataType.A))


async def test_ids_and_source_ports_vary(upstream, clock):
    upstreams = Upstreams([upstream.endpoint], clock, 60)
    for _ in range(20):
        await ask(upstreams)
    assert len({seen.query.id for seen in upstream.seen}) > 15
    assert len({seen.port for seen in upstream.seen}) > 15
    assert not upstreams.own_sockets


async def test_packets_that_do_not_match_the_question_are_ignored(upstream, clock):
    def script(query):
        others = [
            dns.message.make_query("ok.test", "A", id=query.id ^ 1),
            dns.message.make_query("other.test", "A", id=query.id),
            dns.message.make_query("ok.test", "AAAA", id=query.id),
        ]
        wrong = [response(other, "ok.test 60 A 203.0.113.66") for other in others]
        return [b"junk", query, *wrong, upstream.from_records(query)]

    upstream.script = script
    assert await ask(Upstreams([upstream.endpoint], clock, 60)) == GOOD


async def test_a_reply_from_another_port_is_ignored(upstream, clock):
    upstream.silent_for = {"A"}
    asking = asyncio.create_task(ask(Upstreams([upstream.endpoint], clock, 60)))
    await until(lambda: upstream.seen)
    wrong = response(upstream.seen[0].query, "ok.test 60 A 203.0.113.66")
    with socket.socket(type=socket.SOCK_DGRAM) as other:
        other.sendto(wrong.to_wire(), ("127.0.0.1", upstream.seen[0].port))
    upstream.release()
    assert await asking == GOOD


async def test_truncation_leads_to_tcp(upstream, clock):
    upstream.records = [f"ok.test 60 A 203.0.113.{n}" for n in range(100)]
    assert len(await ask(Upstreams([upstream.endpoint], clock, 60))) == 101
    assert [seen.over_tcp for seen in upstream.seen] == [False, True]


async def test_a_server_without_edns_is_asked_without_it(upstream, clock):
    upstream.script = lambda q: [response(q, rcode="FORMERR") if q.edns >= 0 else upstream.from_records(q)]
    assert await ask(Upstreams([upstream.endpoint], clock, 60)) == GOOD


async def test_a_lost_packet_is_sent_again(upstream, clock):
    upstream.script = lambda query: [upstream.from_records(query)] if len(upstream.seen) > 1 else []
    assert await ask(Upstreams([upstream.endpoint], clock, 0.01)) == GOOD


async def test_a_silent_server_goes_last_for_a_while(upstream, start_upstream, clock):
    silent = await start_upstream()
    silent.silent_for = {"A"}
    upstreams = Upstreams([silent.endpoint, upstream.endpoint], clock, 0.01)
    assert await ask(upstreams) == GOOD
    upstreams._retry_interval = 60
    silent.records = ["ok.test 60 A 203.0.113.2"]
    silent.release()
    assert await ask(upstreams) == GOOD
    clock.now += 31
    assert await ask(upstreams) == ["NOERROR", "203.0.113.2"]


@pytest.mark.parametrize(
    "script",
    [
        lambda query: [response(query, rcode="SERVFAIL")],
        lambda query: [response(query, rcode="REFUSED")],
        lambda query: [response(query, authority=["test 60 NS ns.test."])],
        lambda query: [b"junk"] * 64,
    ],
)
async def test_an_unhelpful_server_is_passed_over_at_once(upstream, start_upstream, clock, script):
    first = await start_upstream()
    first.script = script
    assert await ask(Upstreams([first.endpoint, upstream.endpoint], clock, 600)) == GOOD
    assert len(first.seen) == 1


async def test_a_closed_port_is_passed_over_at_once(upstream, clock):
    with bind(Endpoint.parse("127.0.0.1:0"), "--dns", socket.SOCK_DGRAM) as sock:
        closed = Endpoint.of(sock)
        sock.connect(sock.getsockname())  # keeps the port ours, and closed to everyone else
        assert await ask(Upstreams([closed, upstream.endpoint], clock, 600)) == GOOD
        with pytest.raises(UpstreamFailed, match="could not be reached"):
            await ask(Upstreams([closed], clock, 600))


def test_the_systems_servers_are_read_and_its_search_list_is_not(tmp_path):
    path = tmp_path / "resolv.conf"
    path.write_text(
        "search corp.test\n#nameserver 10.0.0.9\nnameserver 10.0.0.1;x\nnameserver ?\nnameserver\t::1\n"
    )
    assert list(map(str, system_upstreams(path))) == ["10.0.0.1:53", "[::1]:53"]
    with pytest.raises(OutgateError, match="--upstream-dns"):
        system_upstreams(tmp_path / "missing")
