"""Stores approvals in Valkey."""

import asyncio
import math
from collections.abc import Collection, Iterable, Sequence

import orjson

from outgate.sessions.approvals.records import Approval, State, dump, load
from outgate.sessions.approvals.store import KEEP_CLOSED, KEEP_SECONDS, MAX_MARKS, PendingCaps
from outgate.sessions.valkey.server import PREFIX, Server
from outgate.sessions.valkey.transactions import Transaction, decoding, transact

_RECORDS = f"{PREFIX}approvals"
_PENDING = f"{PREFIX}pending"  # [id, owner, expires_at], by when they were asked
_CLOSED = f"{PREFIX}closed"  # ids, by when they were asked or cease to stand
_STANDING = f"{PREFIX}standing"  # for each `covers`, the record that stands longest
_STANDS_UNTIL, _GRANTED_AT = f"{PREFIX}stands-until", f"{PREFIX}granted-at"  # of each `covers`
_MARKS = f"{PREFIX}marks:"  # and the owner
_PURGE_PAGE = 20


class ValkeyApprovals:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._adding = asyncio.Lock()  # avoids conflicts between this process's own additions

    async def add(self, approval: Approval, caps: PendingCaps) -> bool:
        async def add(transaction: Transaction) -> bool:
            (entries,) = await transaction.read(("ZRANGE", _PENDING, 0, -1))
            owners = [owner for _, owner, until in map(orjson.loads, entries) if until > approval.asked_at]
            if owners.count(approval.owner) >= caps.session or len(owners) >= caps.total:
                return False
            await self._purge(transaction, approval.asked_at)
            transaction.write("HSET", _RECORDS, approval.id, dump(approval))
            transaction.write("ZADD", _PENDING, approval.asked_at, _entry(approval))
            return True

        try:  # behind a store that hangs, each would wait its full time in turn
            async with asyncio.timeout(10), self._adding:
                return await transact(self._server, add)
        except TimeoutError:
            raise self._server.unavailable("it is too busy") from None

    async def replace(self, approval: Approval) -> bool:
        async def replace(transaction: Transaction) -> bool:
            (text,) = await transaction.read(("HGET", _RECORDS, approval.id))
            if text is None or (stored := load(text)).revision != approval.revision - 1:
                return False
            transaction.write("HSET", _RECORDS, approval.id, dump(approval))
            if approval.state is not State.PENDING:
                transaction.write("ZREM", _PENDING, _entry(stored))
                transaction.write("ZADD", _CLOSED, approval.stands_until or approval.asked_at, approval.id)
            if (until := approval.stands_until) is not None:
                (rival,) = await transaction.read(("HGET", _STANDING, approval.covers))
                if rival is None or (load(rival).stands_until or 0) < until:
                    transaction.write("HSET", _STANDING, approval.covers, dump(approval))
                    transaction.write("ZADD", _STANDS_UNTIL, until, approval.covers)
                    transaction.write("ZADD", _GRANTED_AT, approval.votes[-1].at, approval.covers)
            return True

        return await transact(self._server, replace)

    async def get(self, ids: Collection[str]) -> Sequence[Approval]:
        return await self._fetch(_RECORDS, ids)

    async def pending(self) -> Sequence[Approval]:
        (entries,) = await self._server.ask(("ZRANGE", _PENDING, 0, -1))
        with decoding(self._server):
            found = await self.get([orjson.loads(entry)[0] for entry in entries])
        return [one for one in found if one.state is State.PENDING]

    async def standing(self, covers: Collection[str], now: float) -> Sequence[Approval]:
        return [one for one in await self._fetch(_STANDING, covers) if (one.stands_until or 0) > now]

    async def granted(self, since: float, now: float) -> Sequence[Approval]:
        (covers,) = await self._server.ask(("ZRANGEBYSCORE", _GRANTED_AT, since, "+inf"))
        return await self.standing(covers, now)

    async def mark(self, owner: str, key: str, now: float, until: float) -> None:
        async def mark(transaction: Transaction) -> None:
            if (await transaction.read(("ZCOUNT", _MARKS + owner, f"({now}", "+inf")))[0] < MAX_MARKS:
                transaction.write("ZREMRANGEBYSCORE", _MARKS + owner, "-inf", now)
                transaction.write("ZADD", _MARKS + owner, "NX", until, key)
                for condition in ("NX", "GT"):
                    transaction.write("EXPIRE", _MARKS + owner, math.ceil(until - now), condition)

        await transact(self._server, mark)

    async def marked(self, owner: str, key: str, now: float) -> bool:
        (until,) = await self._server.ask(("ZSCORE", _MARKS + owner, key))
        return until is not None and float(until) > now

    async def _fetch(self, table: str, fields: Iterable[str]) -> list[Approval]:
        if not (wanted := list(fields)):
            return []
        (texts,) = await self._server.ask(("HMGET", table, *wanted))
        with decoding(self._server):
            return list(map(load, filter(None, texts)))

    async def _purge(self, transaction: Transaction, now: float) -> None:
        page = ("LIMIT", 0, _PURGE_PAGE)
        count, closed = await self._server.ask(
            ("ZCARD", _CLOSED), ("ZRANGEBYSCORE", _CLOSED, "-inf", f"({now}", "WITHSCORES", *page)
        )
        for number, (id, when) in enumerate(zip(closed[::2], closed[1::2], strict=True)):
            if count - number > KEEP_CLOSED or float(when) < now - KEEP_SECONDS:
                transaction.write("ZREM", _CLOSED, id)
                transaction.write("HDEL", _RECORDS, id)
        for covers in (await transaction.read(("ZRANGEBYSCORE", _STANDS_UNTIL, "-inf", now, *page)))[0]:
            transaction.write("HDEL", _STANDING, covers)
            transaction.write("ZREM", _STANDS_UNTIL, covers)
            transaction.write("ZREM", _GRANTED_AT, covers)


def _entry(approval: Approval) -> str:
    return orjson.dumps((approval.id, approval.owner, approval.expires_at)).decode()
