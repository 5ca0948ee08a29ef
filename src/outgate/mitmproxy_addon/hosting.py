"""Runs a gateway on a thread of its own, so that an addon which blocks cannot delay a revocation."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import uvloop

from outgate.base.net import Endpoint
from outgate.ca.client_env import publish_external
from outgate.ca.leaf import Authority
from outgate.ca.root import Root
from outgate.gateway.gateway import Gateway
from outgate.gateway.settings import Settings
from outgate.gateway.startup import Listeners
from outgate.policy.hosts import parse_authority
from outgate.policy.model import Connection, Handling

log = logging.getLogger(__name__)


class HostedGateway(Gateway):
    """A gateway whose proxy listener is mitmproxy's."""

    def __init__(self, settings: Settings, hosts_listeners: Sequence[Endpoint], hosts_ca: Root) -> None:
        super().__init__(settings)
        self._hosts_listeners = hosts_listeners
        self._hosts_ca = hosts_ca

    def receive(self, sock: socket.socket, source: str) -> None:
        self._path.proxy_server.receive(sock, source)

    async def inspects(self, source: str, token: str | None, target: str) -> bool:
        session = self._sessions.identify(source, token)
        destination = Connection(*parse_authority(target, None))
        return session is None or session.decide(destination).handling is Handling.INSPECT

    def _bind(self) -> Listeners:
        listeners = Listeners(replace(self._settings, listen=None))
        listeners.proxy_at = self._settings.listen
        listeners.endpoints += self._hosts_listeners  # which the guard then refuses
        return listeners

    async def _listen(self, listeners: Listeners) -> None:
        await self.load()  # the data path keeps our own CA, which only mitmproxy sees
        own, self.authority = self.authority.root, Authority(self._hosts_ca, time.time)
        # Ours stays in the set, for the clients of a `serve` in the same state directory.
        publish_external(self._settings.state, self._hosts_ca.trusted_der + own.trusted_der)
        await super()._listen(listeners)


class GatewayThread:
    """Starts, reaches and stops the gateway. Call its methods on mitmproxy's loop."""

    _loop: asyncio.AbstractEventLoop
    _stop: asyncio.Event

    def __init__(self) -> None:
        self._gateway: HostedGateway | None = None
        self._opened = asyncio.Event()
        self._ended: Future[None] | None = None

    async def start(self, gateway: HostedGateway, on_end: Callable[[], None]) -> None:
        """Start the gateway, or raise what stopped it. `on_end` is called on the gateway's thread."""
        started: Future[None] = Future()
        ended = self._ended = Future()

        async def serve() -> None:
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            async with gateway:
                self._gateway = gateway
                started.set_result(None)
                await self._stop.wait()

        def run() -> None:
            try:
                uvloop.run(serve())
            except Exception as error:
                if started.done():
                    log.exception("Outgate's gateway failed.")
                else:
                    started.set_exception(error)
            finally:
                self._gateway = None
                on_end()
                ended.set_result(None)

        threading.Thread(target=run, name="outgate", daemon=True).start()
        await asyncio.wrap_future(started)

    def open(self) -> None:
        """Release the connections that have waited for the start."""
        self._opened.set()

    async def stop(self) -> None:
        gateway, self._gateway = self._gateway, None
        self._opened.set()
        if gateway is not None:
            self._loop.call_soon_threadsafe(self._stop.set)
        if self._ended is not None:
            await asyncio.wrap_future(self._ended)

    async def connect(self, source: str) -> socket.socket:
        """Return a socket to the gateway's proxy, which sees it as a client at `source`."""
        gateway = await self._running()
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        self._loop.call_soon_threadsafe(gateway.receive, theirs, source)
        return ours

    async def inspects(self, source: str, token: str | None, target: str) -> bool:
        question = (await self._running()).inspects(source, token, target)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(question, self._loop))

    async def _running(self) -> HostedGateway:
        await self._opened.wait()
        if self._gateway is None:
            raise ConnectionError("Outgate's gateway is not running, so nothing may pass.")
        return self._gateway
