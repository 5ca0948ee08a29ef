"""SOCKS5 (RFC 1928) with username and password (RFC 1929). Only the CONNECT command is supported.

The password is the session token. A client that can authenticate is always asked to; otherwise its
credentials would go unseen, and it would be taken for another session.
"""

import re
from collections.abc import Awaitable, Callable
from enum import IntEnum
from ipaddress import ip_address

from outgate.policy.model import Reason
from outgate.proxy.client.connect import ConnectRequest
from outgate.proxy.client.socket import ClientSocket
from outgate.proxy.denial import Refusal

_NO_AUTHENTICATION, _PASSWORD = 0, 2
_NO_METHOD, _BAD_CREDENTIALS = b"\x05\xff", b"\x01\x01"
_CONNECT = 1
_COMMANDS = {2: "BIND", 3: "UDP ASSOCIATE"}
_NAME = 3
_ADDRESS_SIZES = {1: 4, 4: 16}
_LOGIN_NAME = re.compile(rb"(?!s-).{0,32}")  # neither a session id nor long enough for a token


class Reply(IntEnum):
    SUCCEEDED = 0
    FAILURE = 1
    NOT_ALLOWED = 2
    NETWORK_UNREACHABLE = 3
    HOST_UNREACHABLE = 4
    CONNECTION_REFUSED = 5
    COMMAND_NOT_SUPPORTED = 7
    ADDRESS_NOT_SUPPORTED = 8

    def packet(self) -> bytes:
        # The bound address is left empty, since it would reveal the gateway's network to the client.
        return bytes([5, self, 0, 1, 0, 0, 0, 0, 0, 0])


_UPSTREAM_REPLIES = {
    "connection_refused": Reply.CONNECTION_REFUSED,
    "destination_ip_unroutable": Reply.NETWORK_UNREACHABLE,
}


class Socks5:
    via = "socks5"
    established = Reply.SUCCEEDED.packet()

    def __init__(self, identify: Callable[[str, str | None], Awaitable[object]]) -> None:
        """`identify` takes a source and a token, and raises Refusal if they match no session."""
        self._identify = identify
        # This is the refusal to send at the current stage of the handshake, or None once the request has been
        # read. A client that is rejected before its greeting is read is led on to the request stage, since
        # only that has a "failure" reply.
        self._refusal_reply: bytes | None = bytes([5, _NO_AUTHENTICATION]) + Reply.FAILURE.packet()

    async def ask(self, client: ClientSocket) -> ConnectRequest:
        token = await self._authenticate(client)
        self._refusal_reply = None
        version, command, _, kind = await client.take(4)
        if version != 5:
            return ConnectRequest(
                "", token, Refusal.because(Reason.INVALID_REQUEST, "The request is not SOCKS5.")
            )
        if kind == _NAME:
            host = (await _length_prefixed(client)).decode(errors="replace")
        elif kind in _ADDRESS_SIZES:
            host = str(ip_address(await client.take(_ADDRESS_SIZES[kind])))
        else:
            self._refusal_reply = Reply.ADDRESS_NOT_SUPPORTED.packet()
            detail = f"SOCKS5 has no address type {kind}."
            return ConnectRequest("", token, Refusal.because(Reason.INVALID_REQUEST, detail))
        port = int.from_bytes(await client.take(2))
        target = f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
        if command == _CONNECT:
            return ConnectRequest(target, token)
        self._refusal_reply = Reply.COMMAND_NOT_SUPPORTED.packet()
        detail = f"SOCKS5 {_COMMANDS.get(command, f'command {command}')} is not supported; only CONNECT is."
        return ConnectRequest(target, token, Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, detail))

    def refused(self, refusal: Refusal) -> bytes:
        if self._refusal_reply is not None:
            return self._refusal_reply
        if refusal.decision.reason is Reason.UPSTREAM_ERROR:
            return _UPSTREAM_REPLIES.get(refusal.answer.proxy_error, Reply.HOST_UNREACHABLE).packet()
        return (Reply.NOT_ALLOWED if 400 < refusal.answer.status < 500 else Reply.FAILURE).packet()

    async def _authenticate(self, client: ClientSocket) -> str | None:
        self._refusal_reply = _NO_METHOD
        await client.take(1)
        methods = await _length_prefixed(client)
        if _PASSWORD not in methods:
            if _NO_AUTHENTICATION not in methods:
                detail = "The SOCKS5 client offers neither a username and password nor no authentication."
                raise Refusal.because(Reason.NO_SESSION, detail)
            await self._identify(client.source, None)
            client.send(bytes([5, _NO_AUTHENTICATION]))
            return None
        client.send(bytes([5, _PASSWORD]))
        self._refusal_reply = _BAD_CREDENTIALS
        if await client.take(1) != b"\x01":
            raise Refusal.because(Reason.NO_SESSION, "The SOCKS5 client's credentials cannot be read.")
        user, password = await _length_prefixed(client), await _length_prefixed(client)
        # Asked for credentials that they lack, some clients send empty ones, and Java its login name.
        anonymous = not password and (
            not user or (_NO_AUTHENTICATION in methods and _LOGIN_NAME.fullmatch(user))
        )
        token = None if anonymous else (password or user).decode("latin-1")
        await self._identify(client.source, token)
        client.send(b"\x01\x00")
        return token


class Socks4:
    """SOCKS4 has no password, so it is always refused."""

    via = "socks4"
    established = b""

    async def ask(self, client: ClientSocket) -> ConnectRequest:
        detail = "SOCKS4 is not supported; give the client the proxy's URL with `socks5h://` or `http://`."
        raise Refusal.because(Reason.INVALID_REQUEST, detail)

    def refused(self, refusal: Refusal) -> bytes:
        return b"\x00\x5b" + bytes(6)


async def _length_prefixed(client: ClientSocket) -> bytes:
    (length,) = await client.take(1)
    return await client.take(length)
