"""Removes the tools that a session may not call from everything that an MCP server answers.

Any response may hold the list of tools: a stream is resumed with a GET, the older transport answers every
request on one, and a client that reuses an id gets an answer on another request's stream.
"""

from collections.abc import Callable

from outgate.proxy.content.mcp.events import EventStream
from outgate.proxy.content.mcp.listing import Listing
from outgate.proxy.http.filters import ResponseFilter
from outgate.proxy.http.messages import HttpResponse


class ToolFilter(ResponseFilter):
    def __init__(
        self,
        shown: Callable[[str], bool],
        announced: Callable[["ToolFilter", bytes], None],
        nudge: Callable[[], None],
    ) -> None:
        self._shown = shown
        self._announced = announced
        self._nudge = nudge
        self._reader: Listing | EventStream | None = None

    def wants_body(self, response: HttpResponse) -> bool:
        kind = response.header(b"content-type").lower()
        if kind.startswith("text/event-stream"):
            self._reader = EventStream(self._shown, lambda url: self._announced(self, url))
        elif "json" in kind:
            self._reader = Listing(self._shown)
        return self._reader is not None

    def body(self, data: bytes) -> bytes:
        return data if self._reader is None else self._reader.feed(data)

    def end(self) -> bytes:
        self._reader = None
        return b""

    def tell(self, message: bytes) -> bool:
        """Put a message of the gateway's own on this stream, if it can take one."""
        if not isinstance(self._reader, EventStream) or not self._reader.add(message):
            return False
        self._nudge()
        return True
