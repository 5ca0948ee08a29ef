"""Stores the ledger in Valkey. Each draw is atomic by itself, so a contended account delays no other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from outgate.policy.limits import Measure
from outgate.sessions.limits.ledger import Account, Draw, Key, Lease, aged, renewed, settle
from outgate.sessions.valkey.server import PREFIX, Command, Server
from outgate.sessions.valkey.transactions import Backoff, Transaction, commit, decoding, transact

_ACCOUNTS = f"{PREFIX}accounts:"  # and the owner
_NAMES = f"{PREFIX}names:"  # and the account; each name's score is its number
_PAGE = 500


class ValkeyLedger:
    def __init__(self, server: Server) -> None:
        self._server = server

    async def draw(self, draws: Sequence[Draw], now: float) -> Sequence[Lease]:
        leases: list[Lease] = []
        for start in range(0, len(draws), _PAGE):
            leases += await self._draw(draws[start : start + _PAGE], now)
        return leases

    async def accounts(self, owner: str) -> dict[Key, Account]:
        (flat,) = await self._server.ask(("HGETALL", _ACCOUNTS + owner))
        with decoding(self._server):
            return _accounts(owner, flat)

    async def reset(self, owner: str, measure: Measure | None, now: float, *, ceiling: bool) -> None:
        async def reset(transaction: Transaction) -> None:
            (flat,) = await transaction.read(("HGETALL", _ACCOUNTS + owner))
            for key, account in _accounts(owner, flat).items():
                if key.is_reset_by(measure, ceiling):
                    _put(transaction, key, renewed(account, now))
                    transaction.write("UNLINK", _names(key))

        await transact(self._server, reset)

    async def _draw(self, draws: Sequence[Draw], now: float) -> list[Lease]:
        leases: dict[int, Lease] = {}
        tries, left = Backoff(self._server), dict(enumerate(draws))
        while True:
            reads = {number: _reads(draw) for number, draw in left.items()}
            replies = iter(await self._server.ask(*(one for each in reads.values() for one in each)))
            transactions = [Transaction(self._server) for _ in left]
            with decoding(self._server):
                for (number, draw), transaction in zip(left.items(), transactions, strict=True):
                    leases[number] = _settle(transaction, draw, now, [next(replies) for _ in reads[number]])
            done = await commit(self._server, transactions)
            left = {number: left[number] for number, written in zip(left, done, strict=True) if not written}
            if not left:
                return list(leases.values())
            await tries.pause()


async def forget_accounts(transaction: Transaction, owners: Sequence[str]) -> None:
    found = await transaction.read(*(("HKEYS", _ACCOUNTS + owner) for owner in owners))
    for owner, fields in zip(owners, found, strict=True):
        for name in (_ACCOUNTS + owner, *(_names(_key(owner, field)) for field in fields)):
            transaction.write("UNLINK", name)


def _reads(draw: Draw) -> list[Command]:
    reads: list[Command] = [("HGET", _ACCOUNTS + draw.key.owner, _field(draw.key))]
    if draw.key.measure is Measure.NAMES:
        names = _names(draw.key)
        reads += ("ZCARD", names), ("ZRANGE", names, draw.known, -1)
        reads += (("ZRANK", names, name.hex()) for name in draw.names)
    return reads


def _settle(transaction: Transaction, draw: Draw, now: float, replies: list[Any]) -> Lease:
    key, text = draw.key, replies[0]
    transaction.expect(("HGET", _ACCOUNTS + key.owner, _field(key)), text)
    stored = Account(now) if text is None else _account(text)
    account = aged(stored, draw.limit, now)
    repeats, unseen = 0, []
    if key.measure is Measure.NAMES:
        count, unseen, *ranks = replies[1:]
        transaction.expect(("ZCARD", _names(key)), count)
        if account.epoch != stored.epoch:
            transaction.write("UNLINK", _names(key))
            unseen = []
        elif draw.epoch == account.epoch:
            unpaid = (name.hex() for name, rank in zip(draw.names, ranks, strict=True) if rank is None)
            added = list(dict.fromkeys(unpaid))
            for number, name in enumerate(added, count):
                transaction.write("ZADD", _names(key), number, name)
            repeats, unseen = len(draw.names) - len(added), unseen + added
        elif draw.known:  # its names are from another period, so it gets these with its next draw
            unseen = []
    account, lease = settle(account, draw, now, repeats)
    _put(transaction, key, account)
    return replace(lease, names=tuple(map(bytes.fromhex, unseen)))


def _put(transaction: Transaction, key: Key, account: Account) -> None:
    transaction.write("HSET", _ACCOUNTS + key.owner, _field(key), orjson.dumps(account).decode())


def _accounts(owner: str, flat: list[str]) -> dict[Key, Account]:
    return {_key(owner, field): _account(text) for field, text in zip(flat[::2], flat[1::2], strict=True)}


def _account(text: str) -> Account:
    return Account(**orjson.loads(text))


def _field(key: Key) -> str:
    return orjson.dumps(key[1:]).decode()


def _key(owner: str, field: str) -> Key:
    ceiling, rule, measure = orjson.loads(field)
    return Key(owner, ceiling, rule, Measure(measure))


def _names(key: Key) -> str:
    return f"{_NAMES}{key.owner}:{_field(key)}"
