"""Stops reading from a peer whose bytes mitmproxy cannot pass on, and cuts one that it could never parse.

mitmproxy itself waits only for full sockets. It reads on without limit while a hook runs, a connection opens,
a request waits for its answer, or an HTTP/2 peer keeps its window shut.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mitmproxy.proxy import commands, events
from mitmproxy.proxy.mode_servers import ProxyConnectionHandler

from outgate.mitmproxy_addon.buffers import MemoryBudget, Usage, measure_layers
from outgate.mitmproxy_addon.streaming import bound_bodies

MAX_BACKLOG = 1 << 20
MAX_UNPARSED = 1 << 20
MAX_MESSAGE = 32 << 20


class BoundedHandler(ProxyConnectionHandler):
    """One client's connection, and those that are opened for it."""

    _budget: MemoryBudget
    _usage: Usage
    _changed: asyncio.Event
    _ended: bool

    @contextmanager
    def bounded_by(self, budget: MemoryBudget) -> Iterator[None]:
        """Set the handler up, in place of a constructor, since mitmproxy has made the object."""
        self._budget, self._usage, self._changed, self._ended = budget, Usage(), asyncio.Event(), False
        try:
            yield
        finally:
            self._ended = True
            budget.release(self)

    async def handle_hook(self, hook: commands.StartHook) -> None:
        bound_bodies(hook, self._budget)
        await super().handle_hook(hook)

    async def server_event(self, event: events.Event) -> None:
        if self._ended and isinstance(event, events.DataReceived):
            return
        await super().server_event(event)
        if self._ended:
            return
        self._usage = self._budget.update(self)
        self._changed.set()
        if self._usage.unparsed > MAX_UNPARSED:
            self.cut(f"a head or a ClientHello is longer than {MAX_UNPARSED >> 20} MiB")
        elif self._usage.message > MAX_MESSAGE:
            self.cut(f"a WebSocket message is longer than {MAX_MESSAGE >> 20} MiB")

    async def drain_writers(self) -> None:
        """Each connection's task calls this between two reads."""
        await super().drain_writers()  # type: ignore[no-untyped-call]
        task = asyncio.current_task()
        from_server = any(
            io.handler is task for peer, io in self.transports.items() if peer is not self.client
        )
        while not self._ended and self._must_wait(from_server):
            self._changed.clear()
            await self._changed.wait()

    def measure(self) -> Usage:
        usage = measure_layers(self.layer, self.client)
        usage.other += sum(transport.get_write_buffer_size() for transport in self._sockets())
        return usage

    def cut(self, cause: str) -> None:
        self.log(f"Outgate closes this connection: {cause}.", logging.WARNING)
        self._ended = True
        self._changed.set()
        for transport in self._sockets():
            transport.abort()

    def _must_wait(self, from_server: bool) -> bool:
        up, down = self._usage.up, self._usage.down
        if all(backlog.needs_window and backlog.size > MAX_BACKLOG for backlog in (up, down)):
            return False  # each side's WINDOW_UPDATE is behind its data, so waiting would be a deadlock
        return (down if from_server else up).size > MAX_BACKLOG

    def _sockets(self) -> list[asyncio.WriteTransport]:
        writers = (io.writer for io in self.transports.values())
        return [writer.transport for writer in writers if isinstance(writer, asyncio.StreamWriter)]
