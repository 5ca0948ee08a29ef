"""Proposes the rules for one host. Reads are allowed on all of it, and writes on the paths written to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from outgate.audit.replay import Traffic
from outgate.authoring.learning.paths import Patterns, plain
from outgate.authoring.writer import Value
from outgate.base.text import counted
from outgate.policy.model import Connection, Handling, Request
from outgate.policy.patterns import WEB_PORTS

READS = ("GET", "HEAD", "OPTIONS")
_WRITES = (
    *("POST", "PUT", "PATCH", "DELETE"),
    *("COPY", "LOCK", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "QUERY", "REPORT", "SEARCH", "UNLOCK"),
)
METHODS = READS + _WRITES
_WEBSOCKET, _BODY = "WebSocket", "GET or HEAD with a body"
_MAX_EXAMPLE = 60

type Keys = dict[str, Value]


class Proposal(NamedTuple):
    keys: Keys | None  # of a rule, without its host; None for a remark alone
    evidence: str
    doubt: str | None = None


@dataclass(slots=True)
class _Port:
    ways: Counter[str] = field(default_factory=Counter)  # by method, or _WEBSOCKET or _BODY
    patterns: dict[str, Patterns] = field(default_factory=dict)  # by way, but for reads
    example: str = ""
    odd: int = 0  # requests that no rule can name safely
    fitted: bool = False  # a preset took some
    connections: Counter[str | None] = field(default_factory=Counter)  # by handling; None if it was refused


class Usage:
    """The traffic to a host that no preset took."""

    def __init__(self, tunnelled: set[int]) -> None:
        self._tunnelled = tunnelled
        self._ports: dict[int | None, _Port] = {}  # None stands for 80 and 443

    def fitted(self, port: int) -> None:
        self._port(port).fitted = True

    def add(self, traffic: Traffic, count: int) -> None:
        asked = traffic.destination
        assert isinstance(asked, Connection | Request)
        port = self._port(asked.port)
        if isinstance(asked, Connection):
            port.connections[Handling.RAW if asked.opaque else traffic.handling] += count
            return
        way = _WEBSOCKET if asked.upgrade else _BODY if asked.has_body else asked.method
        if way in READS:
            port.example = port.example or asked.target[: _MAX_EXAMPLE + 1]
        elif asked.method in METHODS and plain(asked.target):
            port.patterns.setdefault(way, Patterns()).add(asked.target)
        else:
            port.odd += count
            return
        port.ways[way] += count

    def proposals(self) -> Iterator[Proposal]:
        for number, port in sorted(self._ports.items(), key=lambda one: one[0] or 0):
            ports: Keys = {} if number is None else {"ports": [number]}
            for keys, evidence, doubt in _proposals(port, number):
                yield Proposal(None if keys is None else ports | keys, evidence, doubt)

    def _port(self, number: int) -> _Port:
        web = number in WEB_PORTS and self._tunnelled.isdisjoint((80, 443))
        key = None if web else number
        if key not in self._ports:
            self._ports[key] = _Port()
        return self._ports[key]


def _proposals(port: _Port, number: int | None) -> Iterator[Proposal]:
    connections, spoke_http = port.connections, bool(port.ways or port.fitted or port.odd)
    if raw := connections[Handling.RAW]:
        # One connection that says nothing is enough for this, and it would hide every request.
        hides = spoke_http or connections[Handling.TUNNEL] or number is None or number in WEB_PORTS
        doubt = "raw on a port of the web hides its requests" if hides else None
        yield Proposal({"handling": "raw"}, f"{counted(raw, 'connection')}, not read as TLS or HTTP", doubt)
    if tunnels := connections[Handling.TUNNEL]:
        yield Proposal({"handling": "tunnel"}, f"{counted(tunnels, 'tunnel')}, whose requests were not seen")
        return
    yield from _requests(port)
    if port.odd:
        yield Proposal(None, counted(port.odd, "request"), "no rule can name the path or method safely")
    if connections[None] and not raw:
        evidence = f"{counted(connections[None], 'refused connection')}, so its methods are not known"
        yield Proposal({}, evidence, "it would undo the methods of the other rules" if spoke_http else None)
    elif not (spoke_http or raw) and (silent := connections.total()):
        yield Proposal({}, counted(silent, "connection"), "no request was sent")


def _requests(port: _Port) -> Iterator[Proposal]:
    def seen(ways: list[str]) -> str:
        total = sum(port.ways[way] for way in ways)
        return f"{counted(total, 'request')}: " + ", ".join(f"{port.ways[way]:,} {way}" for way in ways)

    if reads := [method for method in READS if port.ways[method]]:
        example = port.example if len(port.example) <= _MAX_EXAMPLE else port.example[:_MAX_EXAMPLE] + "..."
        yield Proposal({"methods": reads}, f"{seen(reads)}, such as {example}")
    alike: dict[tuple[str, ...], list[str]] = {}
    for method in _WRITES:
        if method in port.patterns:
            alike.setdefault(port.patterns[method].listed(), []).append(method)
    for paths, methods in alike.items():
        yield Proposal({"methods": methods, **_paths(paths)}, seen(methods))
    if _WEBSOCKET in port.patterns:
        keys = {"methods": ["GET"], **_paths(port.patterns[_WEBSOCKET].listed()), "websocket": True}
        yield Proposal(keys, seen([_WEBSOCKET]))
    if _BODY in port.patterns:
        doubt = "only a rule without `methods` allows it, and that allows every method"
        yield Proposal(_paths(port.patterns[_BODY].listed()), seen([_BODY]), doubt)


def _paths(patterns: tuple[str, ...]) -> Keys:
    return {"paths": list(patterns)} if patterns else {}
