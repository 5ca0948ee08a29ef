"""Manages the connections to the Valkey server, and tracks its clock.

Every round trip has a deadline, and none is retried, since a write may have been applied. A failed connection
is closed, so the next one looks the name up again and finds a new primary. No error repeats the server's own
message, which can quote a command and so the password.
"""

import asyncio
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from valkey import exceptions
from valkey.asyncio import Connection, SSLConnection

from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.valkey.settings import StoreSettings

TIMEOUT_SECONDS = 2
PREFIX = "outgate:"
_CONNECTIONS = 8
_CAUSES = (
    (TimeoutError | exceptions.TimeoutError, "it does not answer"),
    (exceptions.AuthenticationError, "it wants another user or password"),
    (exceptions.NoPermissionError, "its ACL refuses a command or a key"),
    (exceptions.BusyLoadingError, "it is loading its data"),
    (exceptions.ReadOnlyError, "it is a replica, not the primary"),
    (exceptions.OutOfMemoryError, "it is out of memory"),
    (ssl.SSLCertVerificationError, "its certificate is not trusted for that name"),
    (ssl.SSLError, "TLS failed"),
    (ConnectionRefusedError, "it refuses connections"),
)

type Command = Sequence[str | int | float]


class Server:
    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self._offset: float | None = None
        self._connections = [_connection(settings) for _ in range(_CONNECTIONS + 1)]
        self._idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()
        self._urgent: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()
        for number, connection in enumerate(self._connections):
            (self._idle if number else self._urgent).put_nowait(connection)
        self._failures = 0
        self._opened_after: dict[Connection, int] = {}  # the count of failures when each was opened

    def clock(self) -> float:
        """Return the server's time. Every gateway uses it, so their own clocks need not agree."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    async def ask(self, *commands: Command) -> list[Any]:
        """Send the commands in one round trip, and return their replies."""
        return await self._trip(self._idle, commands)

    async def ask_urgently(self, command: Command) -> Any:
        """Send a command on a reserved connection, so that no revocation queues.

        It also updates the clock.
        """
        sent = time.monotonic()
        (seconds, micros), reply = await self._trip(self._urgent, (("TIME",), command))
        server_time = int(seconds) + int(micros) / 1e6
        least, most = server_time - time.monotonic(), server_time - sent
        # It moves only as far as this answer proves it wrong, so a slow answer does not shake it.
        self._offset = min(max(least if self._offset is None else self._offset, least), most)
        return reply

    def reconnect(self) -> None:
        """Make every connection reconnect before its next use."""
        self._failures += 1

    def unavailable(self, cause: str) -> StoreUnavailable:
        return StoreUnavailable(f"The session store at {self.settings} cannot be used ({cause}).")

    async def close(self) -> None:
        for connection in self._connections:
            await _drop(connection)

    async def _trip(self, pool: asyncio.LifoQueue[Connection], commands: Sequence[Command]) -> list[Any]:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                connection = await pool.get()
                try:
                    await self._open(connection)
                    await connection.send_packed_command(connection.pack_commands(commands))
                    return [await connection.read_response() for _ in commands]
                except BaseException:
                    await _drop(connection)  # or the next trip would read this one's replies
                    raise
                finally:
                    pool.put_nowait(connection)
        except (exceptions.ValkeyError, OSError, ValueError) as error:
            if not isinstance(error, exceptions.ResponseError):
                self.reconnect()
            raise self.unavailable(_cause(error)) from None

    async def _open(self, connection: Connection) -> None:
        # After one has failed, the idle ones may lead to a dead host too, and would each take a deadline.
        suspect = self._opened_after.get(connection) != self._failures
        with suppress(exceptions.ConnectionError):
            if connection.is_connected and not suspect and not await connection.can_read_destructive():  # type: ignore[no-untyped-call]
                return
        await _drop(connection)
        await connection.connect()  # type: ignore[no-untyped-call]
        self._opened_after[connection] = self._failures


def _connection(settings: StoreSettings) -> Connection:
    options: dict[str, Any] = {
        "host": settings.host,
        "port": settings.port,
        "db": settings.database,
        "username": settings.user,
        "password": settings.password,
        "decode_responses": True,
        "socket_timeout": None,
        "lib_name": None,
        "lib_version": None,
    }
    if not settings.tls:
        return Connection(**options)
    roots = str(settings.ca) if settings.ca else None
    return SSLConnection(ssl_ca_certs=roots, ssl_check_hostname=True, **options)  # which is off by default


async def _drop(connection: Connection) -> None:
    with suppress(exceptions.ValkeyError, OSError):
        await connection.disconnect(nowait=True)


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link is not None:
        if cause := next((words for kind, words in _CAUSES if isinstance(link, kind)), None):
            return cause
        link = link.__context__
    if isinstance(error, exceptions.ResponseError):
        return "it refuses a command; it must be Valkey or Redis 7 or later, and not a cluster"
    return "the connection failed"
