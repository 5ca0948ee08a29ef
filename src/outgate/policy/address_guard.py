"""The address guard, which stops server-side request forgery (SSRF).

It decides which addresses may be dialled.

- Metadata, link-local, unspecified and multicast addresses are always refused, as are the gateway's
  listeners.
- So is each endpoint given to `forbid`: the store, a parent proxy and the listeners of other gateways.
- Private ranges and this host's own addresses are refused unless a rule's `private` opens them.
- An IPv4-mapped or NAT64 address is judged by the IPv4 address inside it.

The guard judges addresses, whatever name led to them. That also stops DNS rebinding, because the dialer
connects only to the addresses that were checked and never looks the name up again.

The table of ranges is our own because `ipaddress.is_global` is wrong for several of them.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from ipaddress import IPv4Address, ip_network

from outgate.base.errors import OutgateError
from outgate.policy.hosts import IPAddress, IPNetwork, parse_network, unwrap
from outgate.policy.model import Reason


def _networks(texts: str) -> tuple[IPNetwork, ...]:
    return tuple(ip_network(text) for text in texts.split())


METADATA_NAMES = frozenset({"metadata.google.internal", "metadata.goog", "instance-data.ec2.internal"})

# Cloud metadata services hand out credentials, so they are the usual target of SSRF.
_METADATA = _networks(
    "169.254.169.254 169.254.170.2 169.254.170.23 169.254.42.42 168.63.129.16 100.100.100.200 192.0.0.192 "
    "fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:42::42 fd00:a9fe:a9fe::1"
)
METADATA_ADDRESSES = tuple(network.network_address for network in _METADATA)
_LOOPBACK = _networks("127.0.0.0/8 ::1")
_LINK_LOCAL = _networks("169.254.0.0/16 fe80::/10")
# The first row that holds an address says what it is, and whether `private` can open it.
_CLOSED, _OPENABLE = False, True
RANGES = (
    ("a cloud metadata address", _CLOSED, _METADATA),
    ("a loopback address", _OPENABLE, _LOOPBACK),
    ("a link-local address", _CLOSED, _LINK_LOCAL),
    ("an unspecified address", _CLOSED, _networks("0.0.0.0/8 ::")),  # dialling one reaches this host
    ("a multicast or broadcast address", _CLOSED, _networks("224.0.0.0/4 255.255.255.255 ff00::/8")),
    # SSRF through a relay: it would turn one of these into any IPv4 address, metadata included.
    (
        "an IPv4 transition address",
        _CLOSED,
        _networks("::/96 ::ffff:0:0:0/96 64:ff9b:1::/48 2001::/32 2002::/16"),
    ),
    (
        "a private or reserved address",
        _OPENABLE,
        _networks(
            "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 "
            "198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 "
            "::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20"
        ),
    ),
)


def _position(address: IPAddress) -> int:
    """Map both address families onto one number line, with IPv4 first."""
    return int(address) if address.version == 4 else int(address) + 2**32


def _span(network: IPNetwork) -> range:
    return range(_position(network.network_address), _position(network.broadcast_address) + 1)


_ROWS = [(_span(network), (what, openable)) for what, openable, networks in RANGES for network in networks]
_EDGES = sorted({edge for span, _ in _ROWS for edge in (span.start, span.stop)})
_KINDS = [next((kind for span, kind in _ROWS if edge in span), None) for edge in _EDGES]
_METADATA_POSITIONS = frozenset(_span(network).start for network in _METADATA)
_THIS_HOST = -1  # stands for every address of this host, instead of a position
_CACHED_ADDRESSES = 4096


class Guard:
    """Checks addresses for one gateway. `assume_public` lists private ranges to treat as public."""

    def __init__(self, assume_public: Sequence[IPNetwork] = ()) -> None:
        for network in assume_public:
            for kept in (*_LOOPBACK, *_LINK_LOCAL, *_METADATA):
                if kept.network_address in network or network.network_address in kept:
                    raise OutgateError(
                        f"--assume-public {network} overlaps {kept}, but loopback, link-local and metadata "
                        "addresses are never public; give a range without it."
                    )
        self._assumed_public = tuple(_span(network) for network in assume_public)
        self._own: frozenset[int] = frozenset()
        self._listeners: frozenset[tuple[int, int]] = frozenset()
        self._wildcard_ports: frozenset[int] = frozenset()
        self._forbidden: dict[str, frozenset[tuple[int, int]]] = {}
        self.edition = 0  # increases with each change, so that callers can cache results
        self._changed()

    def forbid(self, key: str, endpoints: Iterable[tuple[IPAddress, int]]) -> None:
        """Refuse these endpoints under every policy, replacing those that were given for `key` before.

        A refusal calls them `key`, such as "the store". A server on one of this host's addresses may listen
        on all of them, so its port is refused on each.
        """
        found = [(unwrap(address), port) for address, port in endpoints]
        positions = frozenset(
            (_THIS_HOST if address.is_loopback or address.is_unspecified else _position(address), port)
            for address, port in found
        )
        self._forbidden = {**self._forbidden, key: positions}
        self._changed()

    def set_own(self, addresses: Iterable[IPAddress], listeners: Iterable[tuple[IPAddress, int]]) -> None:
        """Record this host's addresses and the gateway's listeners, so that no client can reach them."""
        bound = [(unwrap(address), port) for address, port in listeners]
        self._wildcard_ports = frozenset(port for address, port in bound if address.is_unspecified)
        self._listeners = frozenset((_position(address), port) for address, port in bound)
        own = [*addresses, *(address for address, _ in bound)]
        self._own = frozenset(_position(unwrap(address)) for address in own)
        self._changed()

    def why_refused(
        self, address: IPAddress, port: int | None, private: Iterable[IPNetwork] = ()
    ) -> tuple[Reason, str] | None:
        """Return None if `address` may be dialled, or else the reason and a phrase that follows "it is".

        `private` holds the ranges that the matching rules open. `port` is None for a DNS answer.
        """
        return self._cached_refusal(address, port, tuple(private))

    def _changed(self) -> None:
        # Replace the cache: if it were only cleared, another thread could still put a stale answer into it.
        self._cached_refusal = lru_cache(_CACHED_ADDRESSES)(self._why_refused)
        self.edition += 1

    def _why_refused(
        self, address: IPAddress, port: int | None, private: tuple[IPNetwork, ...]
    ) -> tuple[Reason, str] | None:
        address = unwrap(address)
        position = _position(address)
        what, openable = _KINDS[bisect_right(_EDGES, position) - 1] or (None, _OPENABLE)
        if not openable:
            reason = Reason.METADATA_ADDRESS if position in _METADATA_POSITIONS else Reason.PRIVATE_ADDRESS
            return reason, f"{what}, which no policy can open"
        own = position in self._own
        if (position, port) in self._listeners or (
            port in self._wildcard_ports and (own or address.is_loopback)
        ):
            return Reason.PRIVATE_ADDRESS, "the gateway's own listener, which no policy can open"
        for key, endpoints in self._forbidden.items():
            if (position, port) in endpoints or (
                (own or address.is_loopback)
                and any((here, port) in endpoints for here in (_THIS_HOST, *self._own))
            ):
                return Reason.PRIVATE_ADDRESS, f"{key}, which no policy can open"
        if not own and (what is None or any(position in span for span in self._assumed_public)):
            return None
        if any(address in network for network in private):
            return None
        what = "an address of the gateway's host" if own and not address.is_loopback else what
        return Reason.PRIVATE_ADDRESS, f"{what}, which needs an allow rule that also lists it under `private`"


def never_openable(network: IPNetwork) -> str | None:
    """Describe the range if `private` could open no part of it, or else return None."""
    span = _span(network)
    kinds = _KINDS[bisect_right(_EDGES, span.start) - 1 : bisect_right(_EDGES, span.stop - 1)]
    closed = [kind[0] for kind in kinds if kind is not None and not kind[1]]
    return closed[0] if len(closed) == len(kinds) else None


def parse_networks(texts: Iterable[str] | None, flag: str) -> tuple[IPNetwork, ...]:
    """Parse the ranges given to a command-line flag. Each text may be a comma-separated list."""
    networks = []
    for text in (part.strip() for entry in texts or () for part in entry.split(",")):
        try:
            networks.append(parse_network(text))
        except ValueError as error:
            raise OutgateError(f"{flag} cannot take {text!r}: {error}.") from None
    return tuple(networks)


_DEMO_ADDRESS = IPv4Address("127.0.0.1")


class DemoGuard(Guard):
    """The demo's guard, which allows only the demo's own ports on 127.0.0.1.

    The demo's gateway loads no baseline, so it must not be able to dial anything real.
    """

    def __init__(self, ports: Collection[int]) -> None:
        super().__init__()
        self._ports = {*ports, None}  # a DNS answer has no port

    def why_refused(
        self, address: IPAddress, port: int | None, private: Iterable[IPNetwork] = ()
    ) -> tuple[Reason, str] | None:
        if refused := super().why_refused(address, port, private):
            return refused
        if address == _DEMO_ADDRESS and port in self._ports:
            return None
        return Reason.PRIVATE_ADDRESS, "outside the demo, whose gateway reaches only its own servers"
