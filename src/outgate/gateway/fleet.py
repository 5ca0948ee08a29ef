"""A gateway's membership of a fleet.

It opens the shared store and sends heartbeats. It also tells the address guard where the store and the other
gateways are, so that no session can reach them (SSRF).
"""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Self

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.base.watchdog import essential_task
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import IPAddress, parse_authority
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.valkey.settings import StoreSettings

try:
    from outgate.sessions.valkey.peers import BEAT_SECONDS, Listener, Peers
    from outgate.sessions.valkey.store import ValkeyStore
except ModuleNotFoundError as error:
    raise OutgateError(
        f"`store` needs the Python package {error.name}; install Outgate with its `valkey` extra."
    ) from None

_LOOKUP_SECONDS = 2
_REMEMBERED = 256  # endpoints that one name has stood for


class Fleet:
    def __init__(
        self,
        settings: StoreSettings,
        id: str,
        guard: Guard,
        listeners: Sequence[Endpoint],
        advertise: str | None,
    ) -> None:
        self.store = ValkeyStore(settings)
        self.on_death: Callable[[], Awaitable[None]] | None = None  # called when another gateway dies
        self._settings = settings
        self._guard = guard
        self._listeners = listeners
        self._advertise = advertise
        self._peers = Peers(self.store.server, id)
        self._reachable_at: list[Listener] = []
        self._found: dict[str, dict[Listener, None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.is_running = self._peers.is_running

    async def __aenter__(self) -> Self:
        """When it returns, the guard knows the store and every gateway that has announced itself."""
        try:
            await self.store.check()
            await self._refresh_addresses()
            await self._beat()
        except BaseException as error:
            await self.store.close()
            raise OutgateError(str(error)) if isinstance(error, StoreUnavailable) else error from None
        self._tasks = [
            essential_task("The fleet's heartbeat", self._keep_beating()),
            essential_task("Refreshing the fleet's addresses", self._keep_refreshing()),
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(StoreUnavailable):
            await self._peers.leave()
        await self.store.close()

    def holds_cells(self, id: str) -> bool:
        """Whether that gateway may still serve cells.

        One that has only lost the store does so for the grace period.
        """
        return self._peers.is_running(id, self._settings.grace)

    async def _beat(self) -> None:
        died = await self._peers.beat(self._reachable_at)
        self._guard.forbid("another gateway's listener", self._peers.listeners())
        if died and self.on_death:
            await self.on_death()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            with suppress(StoreUnavailable):  # The session registry reports the outage.
                await self._beat()

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_LOOKUP_SECONDS)
            with suppress(OSError):  # If the lookup fails, the known addresses stay forbidden.
                await self._refresh_addresses()

    async def _refresh_addresses(self) -> None:
        self._reachable_at = _reachable_at(self._listeners)
        self._forbid("the session store", await self._own_address_of_store())
        try:
            self._forbid("the session store", await _addresses(self._settings.host, self._settings.port))
        except OSError:
            if not self._tasks:
                raise OutgateError(
                    f"The name of the session store {self._settings} does not resolve."
                ) from None
        if self._advertise:  # a load balancer in front of the fleet
            host, port = parse_authority(self._advertise, None)
            with suppress(OSError):
                found = [(host.address, port)] if host.address else await _addresses(host.text, port)
                self._forbid("the fleet's address", found)

    async def _own_address_of_store(self) -> list[Listener]:
        """Ask the store for its own address.

        Behind NAT it has a second one, which a `private` rule could open.
        """
        with suppress(StoreUnavailable, ValueError):
            (info,) = await self.store.server.ask(("CLIENT", "INFO"))
            if found := re.search(r"\bladdr=\[?([0-9a-f.:]+?)\]?:([0-9]+) ", info):
                return [(ipaddress.ip_address(found[1]), int(found[2]))]
        return []

    def _forbid(self, what: str, endpoints: list[Listener]) -> None:
        """Earlier answers stay forbidden: a former primary is now a replica, with the same data."""
        known = [one for one in self._found.get(what, ()) if one not in endpoints]
        self._found[what] = dict.fromkeys([*known[-_REMEMBERED:], *endpoints])
        self._guard.forbid(what, self._found[what])


async def _addresses(host: str, port: int) -> list[Listener]:
    async with asyncio.timeout(2 * _LOOKUP_SECONDS):
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [(ipaddress.ip_address(str(entry[4][0]).partition("%")[0]), port) for entry in found]


def _reachable_at(listeners: Sequence[Endpoint]) -> list[Listener]:
    own: list[IPAddress] = []
    if any(one.address.is_unspecified for one in listeners):
        from outgate.gateway.data_plane import own_addresses

        # Loopback is left out, or the port would be shut on every host of the fleet.
        own = [address for address in own_addresses() if not address.is_loopback]
    return [
        (at, one.port) for one in listeners for at in (own if one.address.is_unspecified else [one.address])
    ]
