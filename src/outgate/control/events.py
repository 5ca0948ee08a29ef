"""/v1/events serves the journal in pages, or live as server-sent events.

The files are read on one dedicated thread, in short turns, so readers delay neither traffic nor each other
for long. A client that stops reading a live stream is disconnected, and resumes from its last `id`.
"""

import asyncio
import base64
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from aiohttp import web

from outgate.audit.events import Action, Event, reports, time_text
from outgate.audit.filters import Filter
from outgate.audit.journal import files
from outgate.audit.journal.reader import Reader, latest
from outgate.base.errors import OutgateError
from outgate.control import requests
from outgate.control.calls import Call
from outgate.control.problems import RETRY, Problem
from outgate.sessions.errors import StoreUnavailable

_FINISHED = 2**53
_SETTLED_SECONDS = 60  # a stream's file appears well within this of the time in its name


@dataclass
class Cursor:
    """A position in the journal, as text short enough for a URL however many streams there have been.

    Streams are named by when they began, and are read merged by time. So old streams that were read to their
    end need no entry: every stream up to `floor` that has none is finished.
    """

    floor: str = ""
    seqs: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        try:
            floor, seqs = json.loads(base64.urlsafe_b64decode(text + "=="))
            if isinstance(floor, str) and all(type(seq) is int and seq >= 0 for seq in seqs.values()):
                return cls(floor, seqs)
        except (TypeError, AttributeError, RecursionError):
            pass
        raise ValueError(text)

    @classmethod
    def at_end(cls, directory: Path) -> Self:
        _, seqs = latest(directory, lambda _: None, 0, bool)
        unclosed = {name for name in seqs if os.path.lexists(files.lock_path(directory, name))}
        cursor = cls("", {name: seq if name in unclosed else _FINISHED for name, seq in seqs.items()})
        cursor._fold("~")
        return cursor

    def position(self, directory: Path) -> dict[str, int]:
        finished = (name for name in files.list_segments(directory).segments if name <= self.floor)
        return dict.fromkeys(finished, _FINISHED) | self.seqs

    def advance(self, event: Event) -> None:
        name = event["stream"]
        if name not in self.seqs:
            self._fold(name)
        self.seqs[name] = _FINISHED if reports(event, Action.CLOSED) else event["seq"]

    def __str__(self) -> str:
        packed = json.dumps([self.floor, self.seqs], separators=(",", ":")).encode()
        return base64.urlsafe_b64encode(packed).decode().rstrip("=")

    def _fold(self, reached: str) -> None:
        """Drop the finished streams that began in a second before the stream `reached` did."""
        settled = time_text(int((time.time() - _SETTLED_SECONDS) * 1000))
        before = min(settled, files.stream_start(reached))
        for name, seq in list(self.seqs.items()):
            if seq == _FINISHED and files.stream_start(name) < before:
                self.floor = max(self.floor, name)
                del self.seqs[name]


MAX_FOLLOWERS = 32
MAX_FOLLOWERS_EACH = 8  # so that one token cannot take every place

_TURN_SECONDS = 0.25
_PAGE_SECONDS = 10
_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 5


class Readers:
    """What the readers of one listener share."""

    def __init__(self) -> None:
        self.followers: list[str] = []  # by actor
        self._thread = ThreadPoolExecutor(1, "journal-read")

    async def run[T](self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


READERS = web.AppKey("readers", Readers)


class _EventReader:
    def __init__(self, call: Call, cursor: Cursor, wanted: Filter) -> None:
        self.cursor = cursor
        self.more = True
        self._call = call
        self._wanted = wanted
        self._reader: Reader | None = None

    async def take(self, most: int) -> list[tuple[Event, str]]:
        """Read for one turn.

        Return the events that the caller may see, each with the cursor just after it.
        """
        call = self._call
        found = await call.request.app[READERS].run(lambda: self._scan(call.services.journal_directory, most))
        if not call.confined:
            return found
        ids = {id for event, _ in found if isinstance(id := event.get("session"), str)}
        own = [id for id in ids if await call.lookup(id)]
        return [entry for entry in found if entry[0].get("session") in own]

    def _scan(self, directory: Path, most: int) -> list[tuple[Event, str]]:
        if self._reader is None:  # damage is for `outgate audit verify` to report
            self._reader = Reader(directory, lambda _: None, self.cursor.position(directory))
        found, deadline = [], time.monotonic() + _TURN_SECONDS
        self.more = True
        for event in self._reader.read():
            self.cursor.advance(event)
            if self._wanted(event):
                found.append((event, str(self.cursor)))
            if len(found) == most or time.monotonic() > deadline:
                return found
        self.more = False
        return found


async def read_events(call: Call, query: requests.EventQuery) -> web.StreamResponse:
    wanted, cursor = _filter(query), _cursor(call.request, query)
    if query.follow:
        return await _follow(call, cursor, wanted)
    reading, deadline = _EventReader(call, cursor or Cursor(), wanted), time.monotonic() + _PAGE_SECONDS
    events: list[Event] = []
    while reading.more and len(events) < query.limit and time.monotonic() < deadline:
        events += (event for event, _ in await reading.take(query.limit - len(events)))
    return web.json_response({"events": events, "next": str(reading.cursor), "more": reading.more})


async def _follow(call: Call, cursor: Cursor | None, wanted: Filter) -> web.StreamResponse:
    readers, name = call.request.app[READERS], call.actor.name
    if len(readers.followers) >= MAX_FOLLOWERS or readers.followers.count(name) >= MAX_FOLLOWERS_EACH:
        raise Problem(429, "Too many are following events; close a stream, or read pages.", "follow", RETRY)
    readers.followers.append(name)
    try:
        cursor = cursor or await readers.run(lambda: Cursor.at_end(call.services.journal_directory))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError, StoreUnavailable, OutgateError):  # the follower resumes
            await response.prepare(call.request)
            await _stream(call, response, _EventReader(call, cursor, wanted))
        return response
    finally:
        readers.followers.remove(name)


async def _stream(call: Call, response: web.StreamResponse, reading: _EventReader) -> None:
    request, text, written = call.request, f"id: {reading.cursor}\n\n", 0.0
    while request.transport is not None and not request.transport.is_closing():
        if text or time.monotonic() - written > _HEARTBEAT_SECONDS:
            await response.write((text or ": alive\n\n").encode())
            call.renew()
            written = time.monotonic()
        if not reading.more:
            await asyncio.sleep(_POLL_SECONDS)
        text = "".join(f"id: {id}\ndata: {json.dumps(event)}\n\n" for event, id in await reading.take(200))


def _cursor(request: web.Request, query: requests.EventQuery) -> Cursor | None:
    resumed = request.headers.get("Last-Event-ID") if query.follow else None
    field, text = ("Last-Event-ID", resumed) if resumed else ("after", query.after)
    try:
        return Cursor.parse(text) if text else None
    except ValueError:
        raise Problem(400, f"`{field}` is not a cursor; give one that this API sent.", field) from None


def _filter(query: requests.EventQuery) -> Filter:
    try:
        return Filter(
            sessions=query.session,
            verdicts=query.verdict,
            kinds=query.kind,
            reasons=query.reason,
            hosts=query.host,
            since=query.since,
            until=query.until,
        )
    except OutgateError as error:  # it starts with the flag at fault
        detail = str(error).removeprefix("--").replace(" --until", " until")
        raise Problem(400, detail, detail.split()[0]) from None
