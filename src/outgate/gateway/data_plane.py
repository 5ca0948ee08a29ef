"""The parts of a gateway that read and carry traffic. They are most of what it takes to load."""

import ipaddress
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import psutil

from outgate.audit.recorder import Recorder
from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.ca.leaf import Authority, upstream_context
from outgate.gateway.settings import Settings
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import IPAddress
from outgate.proxy.admission import Admission
from outgate.proxy.approval_gate import ApprovalGate
from outgate.proxy.dispatch import Handlings
from outgate.proxy.http.body_buffer import Spools
from outgate.proxy.inspect.checks import Outgate, Steps
from outgate.proxy.inspect.connection import Inspector
from outgate.proxy.inspect.leak_guard import LeakStep
from outgate.proxy.inspect.pool import IdleConnections
from outgate.proxy.listener.server import ProxyServer
from outgate.proxy.listener.slots import carried
from outgate.proxy.listener.transparent import Capture, Shared
from outgate.proxy.redirects import Redirects
from outgate.resolver.lookup import LookupLimits, Lookups, system_upstreams
from outgate.resolver.server import Resolver
from outgate.resolver.upstream import TlsServer
from outgate.secrets.cache import SecretCache
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.leaks.loader import SecretFollower
from outgate.secrets.leaks.names import NameGuard
from outgate.sessions.approvals import Approvals
from outgate.sessions.identity import Sessions
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.session import Session

if TYPE_CHECKING:
    from outgate.proxy.listener.tls import ListenerCertificate

_SPARE_ORIGINS = 5000


@dataclass(frozen=True)
class Upstream:
    """How origins are found and verified. Slow to make, and safe to make on any thread."""

    name_servers: Sequence[Endpoint]
    http1_context: ssl.SSLContext
    http2_context: ssl.SSLContext
    dns_context: ssl.SSLContext | None = None

    @classmethod
    def make(cls, settings: Settings, roots: Sequence[bytes]) -> Self:
        try:
            servers = settings.upstream_dns or system_upstreams()
        except OutgateError:
            if settings.listen is not None:
                raise
            servers = ()  # a cell may need no name; a lookup then fails, and says why
        web = upstream_context(roots, ["http/1.1"]), upstream_context(roots, ["h2", "http/1.1"])
        over_tls = any(isinstance(server, TlsServer) for server in servers)
        return cls(servers, *web, upstream_context(roots, ["dot"]) if over_tls else None)


class DataPath:
    def __init__(
        self,
        settings: Settings,
        upstream: Upstream,
        authority: Authority,
        sessions: Sessions,
        recorder: Recorder,
        limiter: Limiter,
        approvals: Approvals,
        guard: Guard,
        leaks: LeakGuard,
    ) -> None:
        timeouts = settings.timeouts
        self._secret_cache = SecretCache(settings.config.secrets, upstream.http1_context)
        self.leaks = leaks
        self._follower = SecretFollower(self.leaks, self._secret_cache)
        names = NameGuard(leaks, self._follower)
        limits = LookupLimits(in_flight=carried(LookupLimits.in_flight, 3))  # a socket for each try
        lookups = Lookups(
            upstream.name_servers, limits=limits, telemetry=recorder.telemetry, tls=upstream.dns_context
        )
        admission = Admission(sessions, lookups, recorder, limiter, timeouts, names)
        self._settings, self._lookups, self._decision_log = settings, lookups, admission.decision_log
        parent = settings.config.parent_proxy if settings.confined_to is None else None
        if parent is not None:
            from outgate.proxy.parent.route import Parent

            admission.parent = Parent(parent, lookups, guard, upstream.http1_context, timeouts)
        tls_hops = (settings.config.listen_tls is not None) + (
            parent is not None and parent.scheme == "https"
        )
        redirects = Redirects(admission)
        waiting = ApprovalGate(approvals, admission.decision_log, timeouts.decision)
        self.spools = Spools(settings.state.path, settings.caps)
        self.secret_fetches, self.recent_secrets = self._secret_cache.fetches, self._secret_cache.recent
        steps = Steps(self._secret_cache, recorder, approvals, waiting)
        addon = Outgate(admission, redirects, steps, LeakStep(self.leaks, self._follower))
        contexts = upstream.http1_context, upstream.http2_context
        spares = IdleConnections(carried(_SPARE_ORIGINS, 8))
        inspector = Inspector(addon, authority, *contexts, timeouts, self.spools, spares)
        handlings = Handlings(admission, inspector, redirects, waiting, timeouts)
        self.proxy_server = ProxyServer(admission, handlings, timeouts, settings.caps.connections, tls_hops)
        self.resolver = Resolver(
            sessions, lookups, recorder, limiter, has_approval=approvals.covers_name, names=names
        )
        limiter.share_connections(self.proxy_server.capacity)
        self._shared = Shared(self.proxy_server, admission, redirects, self.resolver, authority, timeouts)
        self._captures: set[Capture] = set()

    async def learn_secrets(self) -> None:
        """Before any traffic, so that the leak guard knows the values that this host holds."""
        await self._follower.refresh(remote=False)

    def listen(self, listener: socket.socket, certificate: "ListenerCertificate | None" = None) -> None:
        """Take proxy clients; with a certificate, over TLS."""
        balancers, timeouts = self._settings.config.proxy_protocol_from, self._settings.timeouts
        if not balancers and certificate is None:
            self.proxy_server.listen(listener)
            return
        from outgate.proxy.listener.preamble import Preamble

        self.proxy_server.listen(
            listener,
            Preamble(self.proxy_server, self._decision_log, timeouts, balancers, certificate).accepted,
        )

    def capture(
        self,
        session: Session,
        sockets: tuple[socket.socket, socket.socket, socket.socket],
        pool: ipaddress.IPv4Network,
    ) -> Capture:
        capture = Capture(self._shared, session, sockets, pool, self._captures.discard)
        self._captures.add(capture)
        return capture

    async def drain(self) -> None:
        for capture in self._captures:
            capture.drain()
        await self.proxy_server.drain()

    async def close(self) -> None:
        for capture in list(self._captures):
            capture.close()
        self.resolver.close()
        await self.proxy_server.close()
        self._lookups.close()
        await self._follower.close()
        await self._secret_cache.close()


def own_addresses() -> list[IPAddress]:
    return [
        ipaddress.ip_address(entry.address.partition("%")[0])
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
