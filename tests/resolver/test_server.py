import asyncio
import socket

import dns.flags
import dns.message
import pytest

from outgate.resolver.server import TcpLimits
from tests.resolver.recording import summary, until

GOOD = ["NOERROR", "203.0.113.1"]


def framed(name, id=0):
    return dns.message.make_query(name, "A", id=id).to_wire(prepend_length=True)


async def read_reply(reader):
    return dns.message.from_wire(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))


@pytest.fixture
async def connect(rig):
    writers = []

    async def connect(source="127.0.0.1"):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port, local_addr=(source, 0))
        writers.append(writer)
        return reader, writer

    yield connect
    for writer in writers:
        writer.transport.abort()


@pytest.mark.parametrize(
    ("count", "options", "truncated"),
    [
        (25, {"use_edns": False}, False),
        (40, {"use_edns": False}, True),
        (25, {"payload": 100}, False),
        (40, {"payload": 600}, True),
        (40, {"payload": 1232}, False),
        (100, {"payload": 4096}, True),
        (100, {"tcp": True, "use_edns": False}, False),
    ],
)
async def test_a_reply_fits_what_the_client_can_take(rig, upstream, count, options, truncated):
    upstream.records = [f"ok.test 60 A 203.0.113.{n}" for n in range(count)]
    rig.start()
    reply = await rig.ask("ok.test", **options)
    assert bool(reply.flags & dns.flags.TC) == truncated
    assert len(summary(reply)) - 1 == (0 if truncated else count)
    assert reply.edns == (0 if "payload" in options else -1)


@pytest.mark.parametrize(("listen", "at"), [("0.0.0.0", "127.0.0.7"), ("::", "127.0.0.7"), ("::", "::1")])
async def test_a_wildcard_listener_replies_from_the_address_asked(rig, listen, at):
    rig.start(listen=listen)
    for _ in range(2):  # after a lookup, then from the cache
        assert summary(await rig.ask("ok.test", at=at)) == GOOD


async def test_the_server_outlives_scraps(rig):
    rig.start()
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for scrap in (b"", b"x", b"\xff" * 12, b"\1" * 9000):
            sock.sendto(scrap, ("127.0.0.1", rig.port))
    assert summary(await rig.ask("ok.test")) == GOOD


async def test_being_its_own_upstream_fails_at_once(rig):
    rig.start(upstreams=lambda itself: [itself])
    assert summary(await rig.ask("ok.test")) == ["SERVFAIL", "upstream_error"]
    assert rig.events("reason") == [("allowed",), ("no_session",)]


async def test_being_its_own_first_upstream_fails_over(rig, upstream):
    rig.start(upstreams=lambda itself: [itself, upstream.endpoint])
    assert summary(await rig.ask("ok.test")) == GOOD


async def test_a_slow_query_holds_up_no_other_and_survives_half_close(rig, upstream, connect):
    upstream.silent_for = {"A"}
    rig.start()
    reader, writer = await connect()
    for byte in framed("ok.test", 1) + framed("denied.test", 2):
        writer.write(bytes([byte]))
        await asyncio.sleep(0)
    writer.write_eof()
    assert (await read_reply(reader)).id == 2
    upstream.release()
    assert summary(await read_reply(reader)) == GOOD
    assert await reader.read() == b""


async def test_a_connection_has_only_so_many_queries_waiting(rig, upstream, connect):
    upstream.silent_for = {"A"}
    rig.start(tcp_limits=TcpLimits(pipelined=2))
    reader, writer = await connect()
    writer.write(framed("ok.test") * 20)
    await until(lambda: len(rig.events()) >= 3)
    await asyncio.sleep(0.05)
    assert len(rig.events()) == 3
    upstream.release()
    assert [summary(await read_reply(reader)) for _ in range(20)] == [GOOD] * 20


async def test_a_connection_ends_cleanly_after_its_last_query(rig, connect):
    rig.start(tcp_limits=TcpLimits(queries=3))
    reader, writer = await connect()
    writer.write(framed("ok.test") * 10)
    assert [summary(await read_reply(reader)) for _ in range(3)] == [GOOD] * 3
    assert await reader.read() == b""


@pytest.mark.parametrize("sent", [b"", b"\0", b"\0\x20abc"])
@pytest.mark.parametrize("limits", [TcpLimits(idle=0.05, lifetime=600), TcpLimits(idle=600, lifetime=0.2)])
async def test_an_unfinished_query_is_not_waited_for(rig, connect, sent, limits):
    rig.start(tcp_limits=limits)
    reader, writer = await connect()
    writer.write(sent)
    assert await reader.read() == b""


async def test_an_oversized_query_is_refused_and_a_scrap_ends_the_connection(rig, connect):
    rig.start(tcp_limits=TcpLimits(idle=600))
    reader, writer = await connect()
    writer.write(b"\xff\xff" + bytes(65535) + b"\0\0")
    assert summary(await read_reply(reader)) == ["FORMERR"]
    assert await reader.read() == b""


async def test_a_client_that_does_not_read_is_not_read_and_is_cut(rig):
    rig.hosts.write_text("".join(f"2001:db8::{n} ok.test\n" for n in range(128)))
    rig.start(tcp_limits=TcpLimits(idle=0.2, lifetime=600, queries=10**9))
    queries = dns.message.make_query("ok.test", "AAAA").to_wire(prepend_length=True) * 1000
    loop = asyncio.get_running_loop()
    with socket.socket() as sock:
        sock.setblocking(False)
        await loop.sock_connect(sock, ("127.0.0.1", rig.port))
        with pytest.raises(ConnectionError):
            for _ in range(2000):
                await loop.sock_sendall(sock, queries)
    assert len(rig.events()) < 10_000  # the kernel's buffers hold fewer replies than that


async def test_connections_are_bounded_by_source_and_in_all(rig, connect):
    async def is_served(source):
        reader, writer = await connect(source)
        writer.write(framed("ok.test"))
        try:
            return await read_reply(reader) and writer
        except (EOFError, ConnectionError):
            return None

    rig.start(tcp_limits=TcpLimits(connections=2, connections_per_source=1, idle=600))
    first = await is_served("127.0.0.1")
    assert not await is_served("127.0.0.1")
    assert await is_served("127.0.0.2")
    assert not await is_served("127.0.0.3")
    first.close()
    async with asyncio.timeout(20):
        while not await is_served("127.0.0.1"):
            await asyncio.sleep(0.01)


async def test_closing_ends_connections_and_frees_the_port(rig, upstream, connect):
    upstream.silent_for = {"A"}
    rig.start()
    reader, writer = await connect()
    writer.write(framed("ok.test"))
    await until(lambda: upstream.seen)
    rig.resolver.close()
    assert await reader.read() == b""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", rig.port))


@pytest.mark.needs("dig")
@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
async def test_dig(rig, transport):
    rig.start()
    arguments = ["-r", "@127.0.0.1", "-p", str(rig.port), transport, "ok.test", "denied.test"]
    dig = await asyncio.create_subprocess_exec("dig", *arguments, stdout=asyncio.subprocess.PIPE)
    output = (await dig.communicate())[0].decode()
    assert "203.0.113.1" in output
    assert "status: NXDOMAIN" in output
    assert "(host_not_allowed)" in output
