"""Reads where a request is bound, and rewrites its head so that the origin can read nothing else."""

from dataclasses import dataclass

from outgate.policy.hosts import Host, authority, parse_authority
from outgate.policy.model import Reason, Request
from outgate.policy.obligations import Obligations
from outgate.proxy.admitted import Admitted
from outgate.proxy.denial import Fields, Refusal
from outgate.proxy.http.messages import (
    METHOD_OVERRIDES,
    PATH_OVERRIDES,
    BadMessage,
    HttpRequest,
    end_to_end,
    is_routing_header,
    plain_name,
    tokens,
)
from outgate.proxy.listener.slots import Slot

_DEFAULT_PORTS = {b"http": 80, b"https": 443}


@dataclass(frozen=True, slots=True)
class Caller:
    """What the door knows of the connection that a request came on."""

    source: str
    admitted: (
        Admitted | None
    )  # its CONNECT; without one, a request brings its own destination and credentials
    tls: bool
    slot: Slot


class Head:
    """The headers that bear on a decision, read in one pass."""

    __slots__ = ("authorizations", "hosts", "method_overrides", "path_overrides", "upgrades")

    def __init__(self, request: HttpRequest) -> None:
        self.hosts: list[bytes] = []
        self.authorizations: list[bytes] = []
        self.upgrades: list[str] = []
        self.method_overrides: list[str] = []
        self.path_overrides: list[str] = []
        for raw_name, value in request.headers:
            name = plain_name(raw_name)
            if name == b"host":
                self.hosts.append(value)
            elif name == b"proxy-authorization":
                self.authorizations.append(value)
            elif name == b"upgrade":
                self.upgrades.append(value.lower().decode("latin-1"))
            elif name in METHOD_OVERRIDES:
                self.method_overrides.append(value.decode("latin-1"))
            elif name in PATH_OVERRIDES:
                self.path_overrides.append(value.decode("latin-1"))


def origin_of(request: HttpRequest, caller: Caller) -> tuple[Host, int]:
    """Where the request would go. Sets its scheme to the one that will be used."""
    if caller.admitted is not None:
        request.scheme = b"https" if caller.tls else b"http"
        return caller.admitted.destination.host, caller.admitted.destination.port
    if not request.scheme:
        raise BadMessage("this port is a proxy, so the target must be a whole URL")
    if request.scheme not in _DEFAULT_PORTS:
        raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, "Only http and https URLs can be fetched.")
    return parse_authority(request.authority.decode(errors="replace"), _DEFAULT_PORTS[request.scheme])


def destination_of(request: HttpRequest, head: Head, host: Host, port: int) -> Request:
    if request.method.upper() == b"CONNECT":
        raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, "CONNECT must be a connection's first request.")
    # An allowed address may serve many sites, and the origin picks one by these names.
    if len(head.hosts) > 1:
        raise Refusal.because(Reason.HOST_MISMATCH, "The request has more than one Host header.")
    for claim in (*head.hosts, *filter(None, [request.authority])):
        if (claimed := parse_authority(claim.decode(errors="replace"), port)) != (host, port):
            detail = f"The request names {authority(*claimed)}, but is bound for {authority(host, port)}."
            raise Refusal.because(Reason.HOST_MISMATCH, detail)
    has_body = request.has_body
    if head.upgrades == ["websocket"] and (
        has_body or request.method != b"GET" or request.version != b"HTTP/1.1"
    ):
        raise BadMessage("a WebSocket starts with an HTTP/1.1 GET that has no body")
    return Request(
        host,
        port,
        request.method.decode(),
        request.path.decode("latin-1"),
        has_body,
        ", ".join(head.upgrades) or None,
        tuple(head.method_overrides),
        tuple(head.path_overrides),
    )


def peculiarities(request: Request) -> Fields:
    """What rules look at besides the method and the path, for the journal, so that a replay can too."""
    facts = {
        "websocket": request.upgrade == "websocket",
        "body": request.has_body and request.method in ("GET", "HEAD"),
        "overridden": bool(request.method_overrides or request.path_overrides),
    }
    return {name: True for name, holds in facts.items() if holds}


def prepare(request: HttpRequest, head: Head, destination: Request, obligations: Obligations | None) -> None:
    """Make the head that the origin gets. Its Host stays as it was sent, since signatures cover it."""
    host = head.hosts[0] if head.hosts else request.authority
    if not host or not host.isascii():
        host = authority(destination.host, destination.port).encode()
        host = host.removesuffix(b":%d" % _DEFAULT_PORTS[request.scheme])
    fields = [(b"Host", host)]
    for name, value in end_to_end(request.headers):
        lower = name.lower()
        if lower == b"te":
            fields += [(name, b"trailers")] if b"trailers" in tokens(value) else []
        elif is_routing_header(name):
            # Behind a front end that trusts it, it would carry the request and its secret to another host.
            if obligations is not None and lower.decode() in obligations.forward_headers:
                fields.append((name, value))
        elif lower != b"host":
            fields.append((name, value))
    if destination.upgrade == "websocket":
        fields += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    request.headers = tuple(fields)
