"""Stores sessions in Valkey. Large sets are read in pages, so no command slows down with more sessions."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from outgate.policy.hosts import IPNetwork
from outgate.sessions import records
from outgate.sessions.errors import NoSuchSession, SourceTaken, StaleRevision
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.valkey.changes import ENDED, LIVE, note_change, read_changes
from outgate.sessions.valkey.ledger import forget_accounts
from outgate.sessions.valkey.server import PREFIX, Server
from outgate.sessions.valkey.transactions import Transaction, decoding, transact

_ENDED_AT = f"{PREFIX}ended-at"
_CHILDREN = f"{PREFIX}children:"  # and the parent's id; those that are live
_SOURCES = f"{PREFIX}sources"  # "first last", in order
_SNAPSHOTS = f"{PREFIX}snapshots"
_USES = f"{PREFIX}uses"  # how many records name each snapshot
_LOOSE = f"{PREFIX}loose"  # snapshots that may have no use
_NO_SOURCES = '"sources":[]'  # spares the parsing of most ended records
_PAGE = 1000
_PURGE_PAGE = 100


class ValkeySessions:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._claiming = asyncio.Lock()  # avoids conflicts between this process's own claims

    async def create(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        async def create(transaction: Transaction) -> None:
            if record.parent is not None:
                if (await transaction.read(("HEXISTS", LIVE, record.parent))) != [1]:
                    raise NoSuchSession(f"The session {record.parent} has ended.", "parent")
                transaction.write("ZADD", _CHILDREN + record.parent, 0, record.id)
            await _claim(transaction, record.sources)
            _put(transaction, record, snapshots)

        async with self._claiming if record.sources else asyncio.Lock():
            await transact(self._server, create)

    async def replace(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        async def replace(transaction: Transaction) -> None:
            (text,) = await transaction.read(("HGET", LIVE, record.id))
            if text is None or (stored := records.load(text)).revision != record.revision - 1:
                raise StaleRevision(f"The session {record.id} has changed meanwhile; read it again.")
            _release_snapshots(transaction, stored)
            _put(transaction, record, snapshots)

        await transact(self._server, replace)

    async def end(self, id: str, ending: Ending, now: float) -> Sequence[SessionRecord]:
        async def end(transaction: Transaction) -> list[SessionRecord]:
            family: list[SessionRecord] = []
            generation = [id]
            while generation:
                texts = [("HGET", LIVE, one) for one in generation]
                children = [("ZRANGE", _CHILDREN + one, 0, -1) for one in generation]
                replies = await transaction.read(*texts, *children)
                family += map(records.load, filter(None, replies[: len(texts)]))
                generation = [child for reply in replies[len(texts) :] for child in reply]
            ended = records.ended(family, id, ending, now)
            for record in ended:
                _retire(transaction, record, now)
            return ended

        return await transact(self._server, end) if id.isascii() else []

    async def put_ended(self, record: SessionRecord) -> None:
        async def put(transaction: Transaction) -> None:
            live, text = await transaction.read(("HGET", LIVE, record.id), ("HGET", ENDED, record.id))
            if live or (text and records.load(text).revision != record.revision - 1):
                raise StaleRevision(f"The session {record.id} has changed meanwhile; try again.")
            if text is None:
                _use_snapshots(transaction, record)
            _put_ended(transaction, record, record.ended_at or 0)

        await transact(self._server, put)

    async def get(self, id: str) -> SessionRecord | None:
        if not id.isascii():
            return None
        live, ended = await self._server.ask(("HGET", LIVE, id), ("HGET", ENDED, id))
        with decoding(self._server):
            return records.load(ended or live) if ended or live else None

    async def snapshot(self, key: str) -> str:
        (text,) = await self._server.ask(("HGET", _SNAPSHOTS, key))
        if text is None:
            raise self._server.unavailable("a session's policy is missing")
        return str(text)

    async def changes(self, cursor: int) -> tuple[Sequence[SessionRecord], int]:
        texts, following = await read_changes(self._server, cursor)
        with decoding(self._server):
            if cursor:
                return list(map(records.load, texts)), following
            found: dict[str, SessionRecord] = {}
            for key in (LIVE, ENDED):
                scan_cursor = None
                while scan_cursor != "0":
                    ((scan_cursor, page),) = await self._server.ask(
                        ("HSCAN", key, scan_cursor or 0, "COUNT", _PAGE)
                    )
                    wanted = (text for text in page[1::2] if key == LIVE or _NO_SOURCES not in text)
                    found |= {record.id: record for record in map(records.load, wanted)}
        since, following = await self.changes(following)  # the scan was not atomic
        found |= {record.id: record for record in since}
        return [record for record in found.values() if record.ending is None or record.sources], following

    async def purge(self, ended_before: float) -> None:
        while await transact(self._server, partial(self._forget_sessions, ended_before)):
            pass
        while await transact(self._server, self._forget_snapshots):
            pass

    async def _forget_sessions(self, ended_before: float, transaction: Transaction) -> bool:
        oldest = ("ZRANGEBYSCORE", _ENDED_AT, "-inf", f"({ended_before}", "LIMIT", 0, _PURGE_PAGE)
        (ids,) = await self._server.ask(oldest)
        for id, text in zip(ids, await transaction.read(*(("HGET", ENDED, id) for id in ids)), strict=True):
            transaction.write("ZREM", _ENDED_AT, id)
            if (
                text is not None and not (record := records.load(text)).sources
            ):  # a blocker stays until released
                transaction.write("HDEL", ENDED, id)
                _release_snapshots(transaction, record)
        await forget_accounts(transaction, ids)
        return len(ids) == _PURGE_PAGE

    async def _forget_snapshots(self, transaction: Transaction) -> bool:
        (keys,) = await self._server.ask(("SRANDMEMBER", _LOOSE, _PURGE_PAGE))
        counts = await self._server.ask(*(("HGET", _USES, key) for key in keys))
        for key, count in zip(keys, counts, strict=True):
            transaction.write("SREM", _LOOSE, key)
            transaction.expect(("HGET", _USES, key), count)
            if not int(count or 0):
                transaction.write("HDEL", _SNAPSHOTS, key)
                transaction.write("HDEL", _USES, key)
        return len(keys) == _PURGE_PAGE


async def _claim(transaction: Transaction, sources: Sequence[IPNetwork]) -> None:
    spans = list(map(_span, sources))
    # Stored ranges never overlap, so only the last one that starts before this ends can reach into it.
    nearest = (("ZREVRANGEBYLEX", _SOURCES, f"[{last}~", "-", "LIMIT", 0, 1) for _, last in spans)
    for number, found in enumerate(await transaction.read(*nearest)):
        first, last = spans[number]
        taken = (*(text.split() for text in found), *spans[:number])
        if any(start <= last and stop >= first for start, stop in taken):
            raise SourceTaken(sources[number])
        transaction.write("ZADD", _SOURCES, 0, f"{first} {last}")


def _span(source: IPNetwork) -> tuple[str, str]:
    first, last = records.span(source)
    return first.hex(), last.hex()


def _put(transaction: Transaction, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
    for key, text in snapshots.items():
        transaction.write("HSETNX", _SNAPSHOTS, key, text)
        if key not in (record.policy, record.ceiling):
            transaction.write("SADD", _LOOSE, key)
    _use_snapshots(transaction, record)
    transaction.write("HSET", LIVE, record.id, records.dump(record))
    note_change(transaction, record.id)


def _retire(transaction: Transaction, record: SessionRecord, now: float) -> None:
    transaction.write("HDEL", LIVE, record.id)
    if record.parent is not None:
        transaction.write("ZREM", _CHILDREN + record.parent, record.id)
    for source in record.sources:
        transaction.write("ZREM", _SOURCES, " ".join(_span(source)))
    _put_ended(transaction, record, now)


def _put_ended(transaction: Transaction, record: SessionRecord, ended_at: float) -> None:
    transaction.write("HSET", ENDED, record.id, records.dump(record))
    transaction.write("ZADD", _ENDED_AT, ended_at, record.id)
    note_change(transaction, record.id)


def _use_snapshots(transaction: Transaction, record: SessionRecord) -> None:
    for key in filter(None, (record.policy, record.ceiling)):
        transaction.write("HINCRBY", _USES, key, 1)


def _release_snapshots(transaction: Transaction, record: SessionRecord) -> None:
    for key in filter(None, (record.policy, record.ceiling)):
        transaction.write("HINCRBY", _USES, key, -1)
        transaction.write("SADD", _LOOSE, key)
