"""Sends every connection that mitmproxy would open to the gateway, for live flows and replays alike.

No class of mitmproxy is changed. The two addons that make connection handlers are made to use subclasses,
before any hook runs. This is not a public API, so `installing` checks mitmproxy's version.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import cast

from mitmproxy import ctx
from mitmproxy.addons.clientplayback import ClientPlayback, ReplayHandler
from mitmproxy.addons.proxyserver import Proxyserver
from mitmproxy.connection import Client, Connection, ConnectionState, Server
from mitmproxy.proxy import commands, events, server_hooks
from mitmproxy.proxy.mode_servers import ProxyConnectionHandler
from mitmproxy.proxy.server import ConnectionHandler, ConnectionIO

from outgate.mitmproxy_addon.backpressure import BoundedHandler
from outgate.mitmproxy_addon.buffers import MemoryBudget
from outgate.mitmproxy_addon.clients import Streams
from outgate.mitmproxy_addon.streaming import bound_bodies

type Opener = Callable[[Client, Server], Awaitable[Streams]]

log = logging.getLogger(__name__)

_OWN_LISTENER = "Request destination unknown."


class _Diverted(ConnectionHandler):
    opener: Opener

    async def open_connection(self, command: commands.OpenConnection) -> None:
        server = command.connection
        data = server_hooks.ServerConnectionHookData(client=self.client, server=server)
        try:
            await asyncio.sleep(0)  # the task starts eagerly, and its caller then overwrites `transports`
            await self.handle_hook(server_hooks.ServerConnectHook(data))
            if server.error and server.error.startswith(_OWN_LISTENER):
                server.error = None  # the guard refuses it too, and records that
            if server.error:
                raise ConnectionError(f"Connection killed: {server.error}")
            server.timestamp_start = time.time()
            reader, writer = await self.opener(self.client, server)
        except (Exception, asyncio.CancelledError) as error:
            server.error = str(error) or "connection cancelled"
            self.log(f"error establishing server connection: {server.error}")
            await self.handle_hook(server_hooks.ServerConnectErrorHook(data))
            await self.server_event(events.OpenConnectionCompleted(command, server.error))
            if isinstance(error, asyncio.CancelledError):
                raise
            return
        server.timestamp_tcp_setup = time.time()
        server.state, server.peername = ConnectionState.OPEN, server.address
        self.transports[server] = ConnectionIO(asyncio.current_task(), reader, writer)
        try:
            await self.handle_hook(server_hooks.ServerConnectedHook(data))
            await self.server_event(events.OpenConnectionCompleted(command, None))
            await self.handle_connection(server)
        finally:
            writer.close()
            server.timestamp_end = time.time()
            await self.handle_hook(server_hooks.ServerDisconnectedHook(data))


class _LiveHandler(_Diverted, BoundedHandler):
    is_untouched: Callable[[Client], bool]
    _gateway_has_sent = False

    async def server_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._gateway_has_sent |= event.connection is not self.client
        elif isinstance(event, events.ConnectionClosed) and self._was_cut_early(event.connection):
            self.cut("the gateway has ended it")
        await super().server_event(event)

    def _was_cut_early(self, connection: Connection) -> bool:
        """Whether the gateway hung up between a client's CONNECT and its TLS, as after a policy change.

        mitmproxy would drop that event while it waits for the ClientHello, and then wait for ever for the
        gateway's half of a handshake.
        """
        hung_up = connection is not self.client and connection.state is ConnectionState.CAN_WRITE
        begun = self._gateway_has_sent or self.client.tls_established
        return hung_up and not begun and not self.is_untouched(self.client)


class _ReplayHandler(_Diverted, ReplayHandler):
    async def handle_hook(self, hook: commands.StartHook) -> None:
        bound_bodies(hook, MemoryBudget())  # the user starts replays, so only each body's size is bounded
        await super().handle_hook(hook)


def divert_clients(server: Proxyserver, opener: Opener, is_untouched: Callable[[Client], bool]) -> None:
    """Take over each client's handler when mitmproxy registers it, before any byte is read."""
    register, budget = server.register_connection, MemoryBudget()

    @contextmanager
    def register_diverted(connection_id: str, handler: ProxyConnectionHandler) -> Iterator[None]:
        handler.__class__ = _LiveHandler
        live = cast(_LiveHandler, handler)
        live.opener, live.is_untouched = opener, is_untouched
        with live.bounded_by(budget), register(connection_id, live):
            yield

    server.register_connection = register_diverted  # type: ignore[method-assign,assignment]


def divert_replays(playback: ClientPlayback, opener: Opener) -> None:
    """Replace the loop that takes flows from the replay queue, before it starts."""

    async def replay_queued() -> None:
        while True:
            flow = playback.inflight = await playback.queue.get()
            try:
                handler = _ReplayHandler(flow, playback.options)
                handler.opener = opener
                if ctx.options.client_replay_concurrency == -1:
                    playback.replay_tasks.add(task := asyncio.create_task(handler.replay()))
                    task.add_done_callback(playback.replay_tasks.remove)
                else:
                    await handler.replay()
            except Exception:
                log.exception("Client replay has crashed!")
            playback.queue.task_done()
            playback.inflight = None

    playback.playback = replay_queued  # type: ignore[method-assign]
