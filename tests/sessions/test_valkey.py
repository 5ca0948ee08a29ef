"""What is the Valkey store's own, and what only matters once processes share a ledger."""

import asyncio

import pytest

from outgate.base.errors import OutgateError
from outgate.policy.limits import Limit, Measure
from outgate.sessions.errors import StaleCursor, StoreUnavailable
from outgate.sessions.limits.ledger import SHARE_SECONDS, Draw, Key
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.valkey import changes
from outgate.sessions.valkey.peers import Peers
from outgate.sessions.valkey.store import ValkeyStore
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE

pytestmark = pytest.mark.needs("valkey-server")


def record(id):
    return SessionRecord(id, f"hash-{id}", "p", 1.0, 100.0, "admin")


def draw(measure, amount, **fields):
    return Draw(Key("a", False, "", measure), Limit(measure, amount, None), **fields)


@pytest.fixture
def server(lab, tmp_path, monkeypatch):
    monkeypatch.setattr("outgate.sessions.valkey.server.TIMEOUT_SECONDS", DEADLINE)
    with Valkey(tmp_path) as running:
        yield running


@pytest.fixture
async def store(server):
    opened = ValkeyStore(server.settings)
    yield opened
    await opened.close()


async def test_racing_draws_never_pass_a_total(open_store):
    stores = [open_store() for _ in range(3)]
    racers = (each.ledger.draw([draw(Measure.UPLOAD, 100, want=9)], 1) for each in stores * 5)
    assert sum(lease.amount for (lease,) in await asyncio.gather(*racers)) == 100
    for each in stores:
        await each.close()


async def test_a_share_of_connections_lapses_unless_it_is_renewed(open_store):
    store = open_store()

    async def granted(holder, now, **fields):
        return (await store.ledger.draw([draw(Measure.CONNECTIONS, 5, holder=holder, **fields)], now))[
            0
        ].amount

    assert [await granted(holder, 0, want=2) for holder in "abc"] == [2, 2, 1]
    await store.ledger.reset("a", None, 1, ceiling=True)
    assert await granted("a", SHARE_SECONDS - 1, holding=2, want=1) == 0
    assert await granted("d", SHARE_SECONDS + 1, want=5) == 3
    await store.close()


async def test_a_rollback_is_seen_even_after_the_store_has_caught_up(server, store):
    await store.sessions.create(record("a"), {"p": "policy"})
    server.back_up()
    await store.sessions.end("a", Ending.REVOKED, 2)
    _, cursor = await store.sessions.changes(0)
    server.restart(data="backup")
    store.server.reconnect()
    for id in "bcd":
        await store.sessions.create(record(id), {})
    with pytest.raises(StaleCursor) as raised:
        await store.sessions.changes(cursor)
    assert raised.value.rewound


async def test_a_reader_far_behind_starts_again(store, monkeypatch):
    monkeypatch.setattr(changes, "MOST_AT_ONCE", 3)
    _, cursor = await store.sessions.changes(0)
    for id in "abcd":
        await store.sessions.create(record(id), {"p": "policy"})
    with pytest.raises(StaleCursor) as raised:
        await store.sessions.changes(cursor)
    assert not raised.value.rewound


async def test_a_purged_session_leaves_no_key(server, store):
    await store.sessions.create(record("a"), {"p": "policy"})
    await store.ledger.draw([draw(Measure.NAMES, 5, epoch=0, names=(b"name",))], 1)
    await store.sessions.end("a", Ending.REVOKED, 2)
    await store.sessions.purge(3)
    assert server.command("KEYS", "*") == ["outgate:log"]


async def test_another_version_is_neither_read_nor_written(server, store):
    server.command("SET", "outgate:version", "2")
    for work in (store.sessions.changes(0), store.sessions.create(record("a"), {})):
        with pytest.raises(StoreUnavailable, match="another version"):
            await work


async def test_a_damaged_record_is_an_outage(server, store):
    server.command("HSET", "outgate:live", "a", "{}")
    with pytest.raises(StoreUnavailable, match="damaged"):
        await store.sessions.changes(0)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru", "noeviction"),
        ("REPLICAOF 127.0.0.1 {port}", "replica"),
    ],
)
async def test_a_server_that_could_miss_a_revocation_is_refused(server, store, command, words):
    await store.check()
    server.command(*command.format(port=server.port).split())
    with pytest.raises(OutgateError, match=words):
        await store.check()


async def test_only_silence_while_the_store_works_is_death(server, store):
    one, two = Peers(store.server, "one"), Peers(store.server, "two")
    await two.beat([])
    assert not any([await one.beat([]) for _ in range(15)])
    server.kill()
    with pytest.raises(StoreUnavailable):
        await one.beat([])
    server.start()
    assert not any([await one.beat([]) for _ in range(15)]) and one.is_running("two")
    assert sum([await one.beat([]) for _ in range(15)]) == 1
    assert not one.is_running("two") and one.is_running("two", 60) and one.is_running("new")
    await two.beat([])
    await one.beat([])
    assert one.is_running("two")
    await two.leave()
    assert await one.beat([])
