"""Parses an upstream DNS server's address: `IP[:PORT]`, or `tls://IP[:PORT]#NAME` for DNS over TLS.

Every start reads these, so this module must not import dnspython, which is slow to load.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from outgate.base.errors import OutgateError
from outgate.base.net import Endpoint
from outgate.policy.hosts import InvalidHost, parse_host


@dataclass(frozen=True)
class TlsServer(Endpoint):
    name: str  # the name that its certificate must have

    def __str__(self) -> str:
        return f"tls://{super().__str__()}#{self.name}"


def name_servers(texts: Iterable[str]) -> tuple[Endpoint, ...]:
    """Parse server addresses. A ValueError's text is a clause to follow the setting's name."""
    servers = tuple(_server(text.strip()) for text in texts)
    if len({type(server) for server in servers}) > 1:
        raise ValueError("mixes tls:// and plain servers, so names could leave unencrypted; keep to one kind")
    return servers


def parse_name_servers(texts: Iterable[str] | None) -> tuple[Endpoint, ...]:
    """Parse the values of --upstream-dns."""
    try:
        return name_servers(texts or ())
    except ValueError as error:
        raise OutgateError(f"--upstream-dns {error}.") from None


def _server(text: str) -> Endpoint:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return _endpoint(text, 53)
    place, _, name = rest.partition("#")
    try:
        endpoint = _endpoint(place.removesuffix("/"), 853)
        if scheme.lower() == "tls":
            verified = parse_host(name).text if name else str(endpoint.address)
            return TlsServer(endpoint.address, endpoint.port, verified)
    except (InvalidHost, ValueError):
        pass
    raise ValueError(
        f"cannot take {text!r}; write tls://IP[:PORT]#NAME, as in tls://192.0.2.53#dns.example.com"
    )


def _endpoint(text: str, default_port: int) -> Endpoint:
    endpoint = Endpoint.parse(text, default_port)
    if not endpoint.port:
        raise ValueError(f"cannot take port 0; leave the port out to mean {default_port}")
    return endpoint
