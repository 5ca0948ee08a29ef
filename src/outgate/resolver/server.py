"""The DNS server: its two listeners, and the one place that says which session is asking."""

import socket

from outgate.audit.recorder import Recorder
from outgate.resolver.cell import CellResolver
from outgate.resolver.lookup import Lookups
from outgate.resolver.pool import Pool
from outgate.resolver.repeats import Identify
from outgate.resolver.responder import Reply, Responder
from outgate.resolver.screening import NameScreen
from outgate.resolver.standing import Stands
from outgate.resolver.tcp import TcpLimits, TcpServer
from outgate.resolver.udp import UdpServer
from outgate.sessions.budgets import Budgets
from outgate.sessions.identity import Sessions
from outgate.sessions.session import Session


class Resolver:
    def __init__(
        self,
        sessions: Sessions,
        lookups: Lookups,
        recorder: Recorder,
        budgets: Budgets,
        *,
        stands: Stands | None = None,
        names: NameScreen | None = None,
        tcp_limits: TcpLimits | None = None,
        max_waiting: int = 4096,
    ) -> None:
        self._identify: Identify = sessions.identify
        self._lookups = lookups
        self._responder = Responder(lookups, recorder, budgets, max_waiting, stands, names)
        self._tcp_limits = tcp_limits or TcpLimits()
        self._servers: list[UdpServer | TcpServer] = []

    def serve(self, udp: socket.socket, tcp: socket.socket) -> None:
        """Start answering on two bound, non-blocking sockets, which `close` closes."""
        self._servers += [
            UdpServer(udp, self._responder.respond_all, self._identifier),
            TcpServer(tcp, self._respond_tcp, self._tcp_limits),
        ]

    def for_cell(self, session: Session, pool: Pool, udp: socket.socket) -> CellResolver:
        """Start answering one cell, until the caller closes the result."""
        return CellResolver(self._responder, session, pool, udp)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self._responder.close()

    def _respond_tcp(self, packet: bytes, source: str) -> Reply:
        return self._responder.respond(packet, source, self._identify, over_tcp=True)

    def _identifier(self, source: str, port: int) -> Identify:
        # If we are our own upstream, our query is refused like a stranger's, and the next server is tried.
        return _nobody if self._lookups.is_own_query(source, port) else self._identify


def _nobody(source: str) -> None:
    return None
