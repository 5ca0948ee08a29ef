"""What the resolver holds, and for how long, while clients and upstream servers take their time."""

import asyncio
import contextlib
import inspect
import socket
from types import SimpleNamespace

import dns.message

from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder
from outgate.policy.address_guard import Guard
from outgate.policy.loader import parse_policy
from outgate.resolver import lookup, upstream
from outgate.resolver import server as cell
from outgate.resolver.answers import A, Answer, Outcome
from outgate.resolver.handler import Responder
from outgate.resolver.lookup import LookupLimits, Lookups
from outgate.resolver.server import Resolver, TcpLimits, TcpServer
from outgate.sessions.identity import Sessions
from outgate.sessions.session import Session
from tests.limits.clock import let_pass, run_held
from tests.limits.rows import Refused, kept, timed, tried
from tests.sessions.budgeting import default_budgets

EMPTY = Answer(Outcome.NO_SUCH_NAME, 60)
QUERY = b"\0\1q"  # one byte, with its length


def slow_lookups(monkeypatch, **limits):
    """Lookups that all end when the event is set."""
    answered = asyncio.Event()

    async def resolve(*_):
        await answered.wait()
        return EMPTY

    monkeypatch.setattr(lookup, "resolve", resolve)
    return Lookups([], None, limits=LookupLimits(**limits)), answered


async def fetch_all(lookups, answered, count, seconds=0):
    fetches = asyncio.gather(*(lookups.fetch(f"n{number}.test", A) for number in range(count)))
    await let_pass(seconds)
    answered.set()
    return [answer for answer, _ in await fetches]


@timed("one lookup", LookupLimits.deadline, upstream._TRIES_PER_SERVER, says="in time")
def _(seconds, monkeypatch):
    (answer,) = run_held(fetch_all(*slow_lookups(monkeypatch), 1, seconds))
    if answer.cause:
        raise Refused(answer.cause)


@tried("lookups under way", LookupLimits.in_flight)
def _(count, monkeypatch):
    kept(run_held(fetch_all(*slow_lookups(monkeypatch), count)).count(EMPTY), count)


@tried("the cache", LookupLimits.cache_bytes, scaled=100 * lookup._size(EMPTY), step=lookup._size(EMPTY))
def _(size, monkeypatch):
    each = lookup._size(EMPTY)
    lookups, answered = slow_lookups(monkeypatch, cache_bytes=100 * each)
    run_held(fetch_all(lookups, answered, size // each))
    kept(each * sum(bool(lookups.known(f"n{number}.test", A)) for number in range(size // each)), size)


@tried("queries that wait for them", inspect.signature(Resolver).parameters["max_waiting"].default, scaled=40)
def _(count, monkeypatch, tmp_path):
    policy = parse_policy("version: 1\nallow: [a.test]", "policy.yaml")
    query = dns.message.make_query("a.test", "A").to_wire()

    async def ask(journal):
        lookups, answered = slow_lookups(monkeypatch)
        sessions = Sessions(None)
        responder = Responder(lookups, Recorder(journal, bytes(32)), default_budgets(), 40)
        replies = []
        for number in range(count):
            sessions.default = Session(f"s{number}", policy, Guard())
            replies.append(responder.respond(query, "127.0.0.1", sessions.identify, over_tcp=False))
        answered.set()
        return await asyncio.gather(*(reply for reply in replies if not isinstance(reply, bytes)))

    with contextlib.closing(Journal(tmp_path / "audit")) as journal:
        kept(len(run_held(ask(journal))), count)


@tried(
    "DNS connections over TCP",
    TcpLimits.connections,
    TcpLimits.connections_per_source,
    cell._TCP_LIMITS.connections,
)
def _(count):
    async def take():
        server, closed = TcpServer(None, None, TcpLimits()), []
        for number in range(count):
            server.take(SimpleNamespace(close=lambda: closed.append(None)), f"source {number}")
        server.close()
        return count - len(closed)

    kept(run_held(take()), count)


@contextlib.asynccontextmanager
async def over_tcp(respond=lambda packet, _: packet):
    """Gives a function that sends some queries, and raises unless exactly one is answered at once."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client, (accepted, _) = socket.create_connection(listener.getsockname()), listener.accept()
    accepted.setblocking(False)
    server = TcpServer(None, respond, TcpLimits())
    server.take(accepted, "127.0.0.1")

    async def ask(queries):
        client.sendall(queries)
        for _ in range(10):
            await let_pass(0)
        try:
            if client.recv(100, socket.MSG_DONTWAIT) != QUERY:
                raise Refused("closed")
        except ConnectionError:
            raise Refused("closed") from None
        except BlockingIOError:
            raise Refused("not read") from None

    with client, contextlib.closing(server):
        yield ask


@timed("the life of one", TcpLimits.lifetime, TcpLimits.queries, says="closed")
def _(seconds):
    async def keep_asking():
        async with over_tcp() as ask:
            for spent in range(0, seconds, 5):
                await let_pass(min(5, seconds - spent))
                await ask(QUERY)

    run_held(keep_asking())


@timed("sending a query on it, or taking a reply", TcpLimits.idle, says="closed")
def _(seconds):
    async def ask_late():
        async with over_tcp() as ask:
            await let_pass(seconds)
            await ask(QUERY)

    run_held(ask_late())


@tried("its queries that wait for lookups", TcpLimits.pipelined, says="not read")
def _(count):
    async def ask_behind():
        never = asyncio.get_running_loop().create_future()
        async with over_tcp(lambda packet, _: packet if packet == b"q" else never) as ask:
            await ask(b"\0\1s" * count + QUERY)

    run_held(ask_behind())
