"""Filters a stream of server-sent events: each event's data passes through a `Listing` as it comes."""

import re
from collections.abc import Callable

from outgate.proxy.content.mcp.listing import Listing

_MAX_WAITING = 16
_KEPT = 2048  # of a line's start, which is enough for the URL in an `endpoint` event
_DATA = b"data:"
_BOM = b"\xef\xbb\xbf"
_LINES = re.compile(rb"([^\r\n]*+)(\r\n|\r|\n|\Z)")


class EventStream:
    """`announced` is given the URL to which a client of the older HTTP+SSE transport will post."""

    def __init__(self, shown: Callable[[str], bool], announced: Callable[[bytes], None]) -> None:
        self._shown = shown
        self._announced: Callable[[bytes], None] | None = announced
        self._listing = Listing(shown)
        self._line = b""
        self._event = self._data = b""
        self._between = True  # no event has begun
        self._after_return = False
        self._waiting: list[bytes] = []

    def add(self, message: bytes) -> bool:
        """Queue a message of our own for the next gap between events. Return False if too many wait."""
        if len(self._waiting) == _MAX_WAITING:
            return False
        self._waiting.append(b"event: message\ndata: %s\n\n" % message)
        return True

    def feed(self, data: bytes) -> bytes:
        out = []
        if data and self._after_return:
            self._after_return = False
            if data.startswith(b"\n"):  # the second half of a line's end
                out.append(b"\n")
                data = data[1:]
        self._after_return |= data.endswith(b"\r")
        for text, ending in _LINES.findall(data):
            if text:
                out.append(self._pass(text))
            if ending:
                out.append(ending)
                self._end_line()
            if self._between and self._waiting:
                out += self._waiting
                self._waiting.clear()
        return b"".join(out)

    def _pass(self, text: bytes) -> bytes:
        self._between = False
        before = len(self._line)
        self._line += text[: _KEPT - before]
        if not self._line.startswith((_DATA, _BOM + _DATA)):
            return text
        start = max(self._line.index(_DATA) + len(_DATA) - before, 0)
        return text[:start] + self._listing.feed(text[start:])

    def _end_line(self) -> None:
        line, self._line = self._line, b""
        name, _, value = line.removeprefix(_BOM).partition(b":")
        if name == b"event":
            self._event = value.strip()
        elif name == b"data":
            self._data = value.strip()
        elif not line and not self._between:
            if self._event == b"endpoint" and self._announced is not None:
                self._announced(self._data)
                self._announced = None  # or a server could fill the listener's table
            self._listing = Listing(self._shown)
            self._event = self._data = b""
            self._between = True
