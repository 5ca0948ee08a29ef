"""The proxy protocols: how a client asks for `host:port`, gives its session token, and is answered.

HTTP CONNECT is here, and SOCKS is in `socks`. The decision never depends on which one a client uses.
"""

import base64
import binascii
import re
from typing import NamedTuple, Protocol

from outgate.policy.model import Reason
from outgate.proxy.client.socket import CONNECT, ClientSocket
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import INTENT, TOKEN


def token_of(authorizations: list[bytes]) -> str | None:
    """Return the token in a request's Proxy-Authorization headers, or None if there are none.

    Unreadable credentials give an empty token, which is refused, rather than falling back to another session.
    """
    if not authorizations:
        return None
    scheme, _, value = authorizations[0].strip().partition(b" ")
    if len(authorizations) == 1 and scheme.lower() == b"bearer":
        return value.strip().decode("latin-1")
    if len(authorizations) == 1 and scheme.lower() == b"basic":
        try:
            user, _, password = base64.b64decode(value.strip(), validate=True).partition(b":")
        except binascii.Error:
            return ""
        return (password or user).decode("latin-1")
    return ""


_CONNECT_LINE = re.compile(rb"CONNECT (.*) HTTP/1\.[01]\r?")
_HEADER_LINE = re.compile(rb"(%s):([^\r]*)\r?" % TOKEN)


class ConnectRequest(NamedTuple):
    target: str  # `host:port` as the client gave it
    token: str | None
    refusal: Refusal | None = None  # denies it whatever the policy says, in the token's session
    intent: bytes | None = None


class ProxyReplies(Protocol):
    """How a proxy protocol answers its client."""

    @property
    def established(self) -> bytes:
        """The reply that tells the client to proceed."""

    def refused(self, refusal: Refusal) -> bytes:
        """Return the reply that ends the connection."""


class ProxyProtocol(ProxyReplies, Protocol):
    """A proxy protocol, such as HTTP CONNECT or SOCKS5."""

    @property
    def via(self) -> str | None:
        """The protocol's name in events."""

    async def ask(self, client: ClientSocket) -> ConnectRequest:
        """Read the client's request. Raises Refusal or ClientLeft."""


class Captured:
    """The replies to a cell's captured client, which are empty since it does not know of the gateway."""

    via = "capture"
    established = b""

    def refused(self, refusal: Refusal) -> bytes:
        return b""


class HttpConnect:
    via = None
    established = b"HTTP/1.1 200 Connection established\r\n\r\n"

    async def ask(self, client: ClientSocket) -> ConnectRequest:
        if not client.received.startswith(CONNECT):
            detail = "This port is an HTTP and SOCKS5 proxy; give the client its URL with `http://`."
            raise Refusal.because(Reason.INVALID_REQUEST, detail)
        first, *headers = (await client.head()).split(b"\n")
        if not (line := _CONNECT_LINE.fullmatch(first)):
            raise Refusal.because(Reason.INVALID_REQUEST, "The request is not `CONNECT host:port HTTP/1.1`.")
        authorizations, intent = [], None
        for header in headers:
            # Skipping a malformed line could drop credentials, and make the client the default session.
            if not (field := _HEADER_LINE.fullmatch(header)):
                raise Refusal.because(Reason.INVALID_REQUEST, "A header line of the request is malformed.")
            if (name := field[1].lower()) == b"proxy-authorization":
                authorizations.append(field[2])
            elif name == INTENT and intent is None:
                intent = field[2].strip()
        return ConnectRequest(line[1].decode(errors="replace"), token_of(authorizations), None, intent)

    def refused(self, refusal: Refusal) -> bytes:
        return refusal.closing_response()
