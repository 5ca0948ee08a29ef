"""Optimistic transactions on Valkey, with their logic in Python.

A transaction reads, decides, and then sends what it read along with what it wants written. One script repeats
the reads, and writes only if none has changed; otherwise the work starts again. Unlike WATCH this compares
single fields, so work on different sessions never collides.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import orjson

from outgate.sessions.valkey.server import PREFIX, TIMEOUT_SECONDS, Command, Server

VERSION = "1"
VERSION_KEY = f"{PREFIX}version"
OTHER_VERSION = "another version of Outgate wrote it; run one version, or use another database number"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05

# The first line makes a full server refuse the script whole, and not between two of its writes.
_COMMIT = """#!lua
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return false end
local function holds(checks)
    for _, check in ipairs(checks) do
        local reply = redis.call(unpack(check[1])) or ''
        if type(reply) == 'table' then reply = table.concat(reply, '\\n') end
        if tostring(reply) ~= check[2] then return false end
    end
    return true
end
local done = {}
for number, transaction in ipairs(cjson.decode(ARGV[2])) do
    done[number] = 0
    if holds(transaction[1]) then
        for _, write in ipairs(transaction[2]) do redis.call(unpack(write)) end
        done[number] = 1
    end
end
return done
"""


class Transaction:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.checks: list[tuple[list[str], str]] = []
        self.writes: list[list[str]] = []

    async def read(self, *commands: Command) -> list[Any]:
        """Run these reads and return the replies. The commit succeeds only if they are still the same."""
        replies = await self._server.ask(*commands) if commands else []
        for command, reply in zip(commands, replies, strict=True):
            self.expect(command, reply)
        return replies

    def expect(self, command: Command, reply: str | int | list[str] | None) -> None:
        text = "" if reply is None else "\n".join(reply) if isinstance(reply, list) else str(reply)
        self.checks.append((list(map(str, command)), text))

    def write(self, *command: str | float) -> None:
        self.writes.append(list(map(str, command)))


async def transact[T](server: Server, work: Callable[[Transaction], Awaitable[T]]) -> T:
    """Run `work` and commit its writes. If what it read has changed meanwhile, run it again."""
    tries = Backoff(server)
    while True:
        transaction = Transaction(server)
        with decoding(server):
            result = await work(transaction)
        if not transaction.writes or all(await commit(server, [transaction])):
            return result
        await tries.pause()


async def commit(server: Server, transactions: Sequence[Transaction]) -> list[bool]:
    """Commit each transaction independently, and return which of them were written."""
    plan = orjson.dumps([(each.checks, each.writes) for each in transactions]).decode()
    (done,) = await server.ask(("EVAL", _COMMIT, 1, VERSION_KEY, VERSION, plan))
    if done is None:
        raise server.unavailable(OTHER_VERSION)
    return list(map(bool, done))


class Backoff:
    """Backs off with jitter after a conflict.

    One of the rivals always commits, so the others need only wait.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        self._pause = _FIRST_PAUSE

    async def pause(self) -> None:
        if time.monotonic() > self._deadline:
            raise self._server.unavailable("it is too busy")
        await asyncio.sleep(random.uniform(0, self._pause))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


@contextmanager
def decoding(server: Server) -> Iterator[None]:
    """Report a record that cannot be parsed as StoreUnavailable, so that it causes a refusal."""
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise server.unavailable("a record in it is damaged") from error
