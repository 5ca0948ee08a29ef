"""Wires the parts into one running gateway. Whatever cannot be set up stops the start; nothing is skipped.

A gateway without a listener is a run's own. It puts off its data path until `load`, and reads no traffic
before that.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Self

from outgate.audit.findings.leaks import Sighted
from outgate.audit.findings.responses import FindingResponder
from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder, load_query_key
from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import Registration, admin_url, is_running, running_gateways
from outgate.base.net import Endpoint
from outgate.base.telemetry import Telemetry
from outgate.base.watchdog import Watchdog
from outgate.ca.client_env import local_proxy_url
from outgate.ca.leaf import Authority
from outgate.gateway.cell_server import AttachServer
from outgate.gateway.settings import Settings
from outgate.gateway.startup import Listeners, Policies, Stored, open_authority, open_journal
from outgate.gateway.tasks import Stack
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.leaks.redaction import Redactor, redacted_log
from outgate.sessions.approvals import Approvals
from outgate.sessions.lifecycle import Lifecycle
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.registry import SessionRegistry
from outgate.sessions.session import Session

if TYPE_CHECKING:
    from outgate.audit.sinks.exporter import ExporterLink
    from outgate.gateway.data_plane import DataPath, Upstream
    from outgate.gateway.fleet import Fleet
    from outgate.proxy.listener.transparent import Capture

_OWN_ADDRESSES_SECONDS = 2
_NO_PROXY = Endpoint(ipaddress.IPv4Address("127.0.0.1"), 0)  # a run's own gateway can invite nobody


class Gateway:
    """Serves from the start of an `async with` block to its end, which cuts what is still open."""

    proxy: Endpoint | None = None
    dns: Endpoint | None = None
    admin: Endpoint | None = None
    tls_proxy: Endpoint | None = None
    tls_proxy_url: str | None = None
    admin_url: str | None = None
    exporter: "ExporterLink | None" = None
    fleet: "Fleet | None" = None
    delivers = True  # whether it keeps a courier
    _reload_ca: Callable[[], None] | None = None
    authority: Authority
    journal: Journal
    recorder: Recorder
    registry: SessionRegistry
    lifecycle: Lifecycle
    limiter: Limiter
    approvals: Approvals
    cells: AttachServer
    _path: "DataPath"

    def __init__(
        self, settings: Settings, bound: Callable[[], None] = lambda: None, policies: Policies | None = None
    ) -> None:
        """`bound` is called once the listeners are bound, before any thread or file is made."""
        self._settings = settings
        self._bound = bound
        self.policies = policies = policies or Policies(settings)
        self.guard, self.default, self.secrets = policies.guard, policies.default, policies.secrets
        self.baselines, self.shadow = policies.baselines, policies.shadow
        self.telemetry = Telemetry()
        self._leaks = LeakGuard(self._report_leak)
        self._stack = Stack()
        self._watchdog = Watchdog(self._refuse_traffic)
        self.draining = False
        self.loaded = False

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self.__aexit__)
            self._stack.enter_context(self._watchdog)
            await self._start()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Raises GatewayFailed if that is why the block has ended."""
        self._watchdog.closing = True
        await self._stack.aclose()

    def reload(self) -> None:
        for reloader in self.policies.reloaders:
            reloader.request_reload()
        if self._reload_ca:
            self._reload_ca()

    def metrics(self) -> bytes:
        """One scrape, in the Prometheus text format."""
        from outgate.control.metrics import Readings, render

        readings = Readings(
            connections=self._path.proxy_server.connections,
            max_connections=self._path.proxy_server.capacity,
            max_sessions=self._settings.caps.sessions,
            dry_run=self.default.dry_run if self.default else self._settings.dry_run,
            policy_current=self.policies.current,
            approval_waits=self.approvals.waited(),
            secret_fetches=self._path.secret_fetches,
            sinks=self.exporter.numbers if self.exporter else {},
        )
        return render(self.telemetry, self.journal, self.registry, readings)

    async def scrape(self) -> bytes:
        """What /metrics answers."""
        return self.metrics()

    def faults(self) -> list[str]:
        """Why traffic cannot be served."""
        possible = {
            self.journal.space.full or "The journal cannot be written.": not self.journal.available,
            "The session store cannot be read.": self.registry.store_health.refusing,
            "The gateway is draining.": self.draining,
            f"{self._watchdog.fault} The gateway is stopping.": self._watchdog.fault is not None,
        }
        return [cause for cause, holds in possible.items() if holds]

    def connections(self, session: Session) -> int:
        return len(session.traffic)

    def capture(
        self,
        session: Session,
        tcp: socket.socket,
        dns: socket.socket,
        refused: socket.socket,
        pool: ipaddress.IPv4Network,
    ) -> "Capture":
        """Serve the sockets of a cell's porch as `session`, until the capture or the gateway closes them."""
        return self._path.capture(session, (tcp, dns, refused), pool)

    def holds_cells(self, id: str) -> bool:
        """Whether the gateway of that id may still run. Raises OutgateError if that cannot be known."""
        return self.fleet.holds_cells(id) if self.fleet else is_running(self._settings.state, id)

    async def drain(self) -> None:
        """Take no new connection, and return when those under way have ended."""
        self.draining = True
        self.approvals.stop()
        await self._path.drain()

    async def wind_down(self, seconds: float, stops: asyncio.Queue[None]) -> None:
        """Drain for at most that long, or until it is told to stop once more."""
        waits = [asyncio.create_task(self.drain()), asyncio.create_task(stops.get())]
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def load(self) -> None:
        """Make the data path, unless it is there."""
        if self.loaded:
            return
        upstream = await asyncio.to_thread(self._import_data_path)
        from outgate.gateway.data_plane import DataPath

        self._learn_own_addresses()
        self._stack.background(self._follow_own_addresses())
        parts = self.authority, self._sessions, self.recorder, self.limiter, self.approvals
        self._path = DataPath(self._settings, upstream, *parts, self.guard, self._leaks)
        self._traffic.push_async_callback(self._path.close)
        await self._path.learn_secrets()
        self.loaded = True

    def _import_data_path(self) -> "Upstream":
        from outgate.gateway.data_plane import Upstream

        return Upstream.make(self._settings, self._listeners.roots)

    async def _start(self) -> None:
        settings, stack = self._settings, self._stack
        self._listeners = listeners = self._bind()
        stack.callback(listeners.close)
        self.proxy, self.dns, self.admin = listeners.proxy_at, listeners.dns_at, listeners.admin_at
        self.tls_proxy, self.tls_proxy_url = listeners.tls_proxy_at, listeners.tls_proxy_url
        self._bound()

        settings.state.prepare()
        self.authority, self._reload_ca = open_authority(settings, stack)
        query_key = load_query_key(settings.state)
        self.journal, self.exporter = await open_journal(settings, stack, delivers=self.delivers)
        stack.enter_context(redacted_log(self._leaks))
        self.recorder = Recorder(self.journal, query_key, self.telemetry, redact=Redactor(self._leaks).redact)
        self.policies.start_reloading(self.recorder, stack)

        own, listed = self._entries()
        stored = Stored(settings, self.policies, self.recorder, stack)
        await stored.open(listeners, own.id, listed.id)
        self.fleet, self._sessions, self.registry = stored.fleet, stored.sessions, stored.registry
        self.lifecycle, self.limiter, self.approvals = stored.lifecycle, stored.limiter, stored.approvals
        self.recorder.quota.limiter = self.limiter
        stack.callback(self.recorder.flush)  # after the door and the resolver have closed
        stack.background(self.recorder.follow())
        self._watch_sessions()
        self._traffic = await stack.enter_async_context(AsyncExitStack())
        await self._listen(listeners)
        await self._register(own, listed)

    def _refuse_traffic(self) -> None:
        if hasattr(self, "registry"):  # before that, nothing listens
            self.registry.halt()

    def _bind(self) -> Listeners:
        return Listeners(self._settings)

    def _entries(self) -> tuple[Registration, Registration]:
        """This process's entry in the register, and the one that client commands find."""
        entry = self._listeners.registration()
        return entry, entry

    async def _listen(self, listeners: Listeners) -> None:
        if listeners.proxy:
            await self.load()
            self._path.listen(listeners.proxy)
        if listeners.tls_proxy:
            self._path.listen(listeners.tls_proxy, listeners.certificate)
        if listeners.certificate:
            self._stack.background(listeners.certificate.run())
        if listeners.dns:
            self._path.resolver.serve(*listeners.dns)
        if listeners.admin:
            tls = self._settings.config.admin_tls is not None
            self.admin_url = admin_url(Endpoint.of(listeners.admin), tls=tls)
            await self.serve_admin(listeners.admin)

    async def _register(self, own: Registration, listed: Registration) -> None:
        self.cells = AttachServer(self, self._settings.state, self._settings.config, own.id)
        await self.cells.revoke_orphans()
        if self.proxy is not None:
            self.policies.publish(listed)
        self._stack.enter_context(own)
        self._stack.push_async_callback(self.cells.close)
        self._stack.push_async_callback(self.approvals.close)  # while listed, or another would sweep them too
        self._stack.background(self.cells.follow())
        if listed.attach_listener:
            self.cells.listen(listed.attach_listener)

    async def serve_admin(self, listener: socket.socket) -> None:
        # aiohttp and pydantic are slow to import, and a gateway may do without them.
        from outgate.control.calls import Parts
        from outgate.control.listener import AdminListener
        from outgate.control.session_env import SessionEnvs

        journal = self.journal
        settings, advertise = self._settings, self._settings.config.advertise
        proxy_url = f"http://{advertise}" if advertise else local_proxy_url(self.proxy or _NO_PROXY)
        parts = Parts(
            registry=self.registry,
            lifecycle=self.lifecycle,
            limiter=self.limiter,
            voting=self.approvals.voting,
            journal=journal,
            journal_directory=settings.state.audit,
            guard=self.guard,
            default=self.default,
            dry_run=settings.dry_run,
            session_envs=SessionEnvs(
                settings.state, self.tls_proxy_url or proxy_url, self.authority, self.secrets
            ),
            faults=self.faults,
            metrics=self.scrape,
            connections=self.connections,
        )
        admin = AdminListener(parts, settings.config, settings.state)
        await admin.start(listener)
        self._stack.push_async_callback(admin.close)

    def _watch_sessions(self) -> None:
        responder = FindingResponder(
            self._settings.config.findings, self._settings.state, self.recorder, self.lifecycle
        )
        self.recorder.watcher = responder.watcher
        self._stack.push_async_callback(responder.close)
        self._stack.background(responder.follow())

    def _report_leak(self, session: Session, leak: Sighted) -> None:
        if self.recorder.watcher is not None:
            self.recorder.watcher.leaked(session, leak)

    def _learn_own_addresses(self) -> None:
        from outgate.gateway.data_plane import own_addresses

        # Through another gateway's listeners a session could borrow that one's policy, or call its API.
        listeners = [one for other in running_gateways(self._settings.state) for one in other.listeners]
        listeners += self._listeners.endpoints
        self.guard.set_own(own_addresses(), [(one.address, one.port) for one in listeners])

    async def _follow_own_addresses(self) -> None:
        while True:
            await asyncio.sleep(_OWN_ADDRESSES_SECONDS)
            with suppress(OSError, OutgateError):  # out of descriptors; the last list stands
                self._learn_own_addresses()
