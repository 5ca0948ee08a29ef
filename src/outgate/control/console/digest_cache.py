"""Keeps the digests up to date with the journal. It reads only on demand, in short turns on the readers'
thread.

Tokens that see everything share one digest, so more consoles cost no more reading. A token that sees only its
own sessions has its own digest, which no other session's event ever enters.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from outgate.audit.events import Event, time_text
from outgate.audit.journal import files
from outgate.audit.journal.reader import Reader
from outgate.base.units import moment
from outgate.control.calls import Call
from outgate.control.console.digest import Digest
from outgate.control.console.schemas import Summary
from outgate.control.events import READERS

LOOK_BACK_BYTES = 64 << 20
TURN_EVENTS = 5000
_LOOK_BACK_SECONDS = 86400
_TURN_SECONDS = 0.1
_CALL_SECONDS = 0.5
_STALE_SECONDS = 900  # after this long unasked, starting afresh costs less than catching up might
_MOST_OWNERS = 20_000


class _DigestReader:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.asked = time.monotonic()
        self.digest = Digest()
        self.since = 0.0
        self.caught_up = False
        self._reader: Reader | None = None
        self._taken: list[Event] = []  # read, and not yet in the digest
        self._own: dict[str, bool] = {}

    async def turn(self, call: Call) -> None:
        run = call.request.app[READERS].run
        if not self._taken:  # else the store failed last time
            await run(lambda: self._take(call.services.journal_directory))
        if call.confined:
            await self._learn_owners(call)
        await run(lambda: self._add(call.confined))

    async def _learn_owners(self, call: Call) -> None:
        if len(self._own) > _MOST_OWNERS:
            self._own.clear()
        ids = {id for event in self._taken if isinstance(id := event["session"], str)}
        for id in ids - self._own.keys():
            self._own[id] = await call.lookup(id) is not None

    def _take(self, directory: Path) -> None:
        if self._reader is None:
            self.since = _horizon(directory)
        since, deadline = time_text(int(self.since * 1000)), time.monotonic() + _TURN_SECONDS
        self._reader = self._reader or Reader(directory, lambda _: None, since=since)
        self.caught_up = False
        for event in self._reader.read():
            if event["time"] >= since:
                self._taken.append(event)
            if len(self._taken) >= TURN_EVENTS or time.monotonic() > deadline:
                return
        self.caught_up = True

    def _add(self, confined: bool) -> None:
        taken, self._taken = self._taken, []
        for event in taken:
            if not confined or self._own.get(str(event["session"])):
                self.digest.add(event)


class Digests:
    def __init__(self) -> None:
        self._readers_by_scope: dict[
            str | None, _DigestReader
        ] = {}  # at most one for each token of the config

    async def ask[T](self, call: Call, question: Callable[[Digest, Summary], T]) -> T:
        """Bring the caller's digest up to date, and run `question` on it off the event loop."""
        scope, now = call.actor.name if call.confined else None, time.monotonic()
        self._readers_by_scope = {
            key: one for key, one in self._readers_by_scope.items() if now - one.asked < _STALE_SECONDS
        }
        reader = self._readers_by_scope.get(scope) or self._readers_by_scope.setdefault(
            scope, _DigestReader()
        )
        reader.asked = now
        async with reader.lock:
            await reader.turn(call)
            while not reader.caught_up and time.monotonic() < now + _CALL_SECONDS:
                await reader.turn(call)
            summary = Summary(since=moment(reader.since), caught_up=reader.caught_up)
            return await call.request.app[READERS].run(lambda: question(reader.digest, summary))


DIGESTS = web.AppKey("digests", Digests)


def _horizon(directory: Path) -> float:
    """Return where to start reading: a day ago, or later if the journal is too large to read from there."""
    horizon, segments, size = time.time() - _LOOK_BACK_SECONDS, [], 0
    with suppress(OSError):  # the reader will say so
        for stream, first_seqs in files.list_segments(directory).segments.items():
            for first_seq in first_seqs:
                with suppress(FileNotFoundError):  # pruned a moment ago
                    status = files.segment_path(directory, stream, first_seq).stat()
                    segments.append((status.st_mtime, status.st_size))
    for written, length in sorted(segments, reverse=True):
        if (size := size + length) > LOOK_BACK_BYTES:
            return min(max(horizon, written + 0.1), time.time())  # a file's clock ticks coarsely
    return horizon
