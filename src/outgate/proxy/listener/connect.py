"""How a client asks for `host:port`, and how it is answered. What is decided never depends on it.

Reads a session's token from a client's proxy credentials.
"""

import base64
import binascii
import re
from typing import NamedTuple, Protocol

from outgate.policy.model import Reason
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import INTENT, TOKEN
from outgate.proxy.listener.client import CONNECT, ClientSocket


def token_of(authorizations: list[bytes]) -> str | None:
    """The token in a request's Proxy-Authorization headers. What is unreadable is a wrong token, not none."""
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


class Ask(NamedTuple):
    target: str  # `host:port` as the client gave it
    token: str | None
    objection: Refusal | None = None  # refuses it whatever the policy says, on the token's session's record
    intent: bytes | None = None


class Answers(Protocol):
    @property
    def established(self) -> bytes:
        """The answer that lets the client go on."""

    def refused(self, refusal: Refusal) -> bytes:
        """The answer that ends the connection."""


class ProxyProtocol(Answers, Protocol):
    @property
    def via(self) -> str | None:
        """What its events call it."""

    async def ask(self, client: ClientSocket) -> Ask:
        """Read what the client wants. Raises Refusal and ClientLeft."""


class Captured:
    """A cell's client does not know of the gateway: it asks nothing, and expects no answer."""

    via = "capture"
    established = b""

    def refused(self, refusal: Refusal) -> bytes:
        return b""


class HttpConnect:
    via = None
    established = b"HTTP/1.1 200 Connection established\r\n\r\n"

    async def ask(self, client: ClientSocket) -> Ask:
        if not client.received.startswith(CONNECT):
            detail = "This port is an HTTP and SOCKS5 proxy; give the client its URL with `http://`."
            raise Refusal.because(Reason.INVALID_REQUEST, detail)
        first, *headers = (await client.head()).split(b"\n")
        if not (line := _CONNECT_LINE.fullmatch(first)):
            raise Refusal.because(Reason.INVALID_REQUEST, "The request is not `CONNECT host:port HTTP/1.1`.")
        authorizations, intent = [], None
        for header in headers:
            # Credentials in a line that was skipped would make their sender the default session.
            if not (field := _HEADER_LINE.fullmatch(header)):
                raise Refusal.because(Reason.INVALID_REQUEST, "A header line of the request is malformed.")
            if (name := field[1].lower()) == b"proxy-authorization":
                authorizations.append(field[2])
            elif name == INTENT and intent is None:
                intent = field[2].strip()
        return Ask(line[1].decode(errors="replace"), token_of(authorizations), None, intent)

    def refused(self, refusal: Refusal) -> bytes:
        return refusal.closing_response()
