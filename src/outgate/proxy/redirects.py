"""Judges a redirect before the client sees it, and remembers it for the next request's event.

The next hop would be judged when it came, but clients often go to private addresses without the proxy.
What is remembered only fills in `redirected_from`; `redirect_marker` keeps secrets off the next hop.
"""

import ipaddress
import time
from collections import OrderedDict
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from outgate.policy.decision import Decision
from outgate.policy.destinations import Connection, Query, Request
from outgate.policy.hosts import Host, IPAddress, authority
from outgate.policy.verdicts import Reason
from outgate.proxy.admission import Admission
from outgate.proxy.locations import targets
from outgate.proxy.passage import Passage
from outgate.proxy.refusal import Refusal
from outgate.sessions.session import Session

_GUARDED = (Reason.PRIVATE_ADDRESS, Reason.METADATA_ADDRESS)
_LOOPBACK = ipaddress.ip_address("127.0.0.1")
_REMEMBERED = 8192
_REMEMBER_SECONDS = 60
_MAX_URL = 1024

type _Hop = tuple[str, Host, int, int | None]  # session, host, port, and the path's hash for a request


@dataclass(frozen=True, slots=True)
class _Cause:
    url: str
    until: float


class Redirects:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._causes: OrderedDict[_Hop, _Cause] = OrderedDict()

    async def judge(self, passage: Passage, scheme: str, locations: list[str]) -> None:
        """Raises a refusal if any reading of any Location leads to a guarded address."""
        if len(set(locations)) > 1:
            raise Refusal.because(Reason.REDIRECT_BLOCKED, "The origin redirected to several places at once.")
        here = passage.destination.host, passage.destination.port
        for location in locations[:1]:
            places = targets(location, scheme)
            for (host, port), web in places.items():
                if (host, port) != here and (refused := await self._guarded(passage, host, port, web)):
                    detail = f"The origin redirected to {authority(host, port)} ({refused.reason})."
                    raise Refusal.because(Reason.REDIRECT_BLOCKED, detail)
            self._remember(passage, scheme, location, set(places) or {here})

    def led_to(self, session: Session, host: Host, port: int, target: str | None = None) -> str | None:
        """The URL whose redirect led to this connection, or to this request's `target`."""
        if not self._causes:
            return None
        if target is not None:
            self._causes.pop((session.id, host, port, None), None)
        path = None if target is None else _path_key(target.partition("?")[0], "latin-1")
        cause = self._causes.pop((session.id, host, port, path), None)
        return cause.url if cause and cause.until > time.monotonic() else None

    async def _guarded(self, passage: Passage, host: Host, port: int, web: bool) -> Decision | None:
        session = passage.session
        decision = _decided(session.decide(Connection(host, port)))
        if decision.reason in _GUARDED:
            return decision
        # Nothing goes upstream for a host before it is approved, not even its name.
        asks = decision.asks or (decision.passes and _would_ask(session, host, port))
        for address in await self._addresses(passage, host, web and not asks):
            refused = session.vet(decision, address, port)
            if refused is not None and refused.reason is Reason.DENIED_BY_RULE:
                refused = session.vet(refused, address, port)  # a denied address is not opened by `private`
            if refused is not None and _decided(refused).reason in _GUARDED:
                return refused
        return None

    async def _addresses(self, passage: Passage, host: Host, web: bool) -> tuple[IPAddress, ...]:
        if host.address is not None:
            return (host.address,)
        if host.is_localhost:  # clients need no lookup for these (RFC 6761)
            return (_LOOPBACK,)
        # A denied name is never looked up, nor what stands for the host in `myapp://signed.in`.
        if not web or not _decided(passage.session.decide(Query(host))).passes:
            return ()
        return await self._admission.resolve(passage.session, host, passage.subject)

    def _remember(self, passage: Passage, scheme: str, location: str, places: set[tuple[Host, int]]) -> None:
        origin = authority(passage.destination.host, passage.destination.port)
        origin = origin.removesuffix(":443" if scheme == "https" else ":80")
        url = f"{scheme}://{origin}{passage.subject['path']}"
        try:
            path = _path_key(urlsplit(urljoin(url, location)).path or "/", "utf-8")
        except ValueError:
            return
        cause = _Cause(self._admission.recorder.redact(url)[:_MAX_URL], time.monotonic() + _REMEMBER_SECONDS)
        for host, port in places:
            self._causes[passage.session.id, host, port, path] = cause
            self._causes[passage.session.id, host, port, None] = cause
        while len(self._causes) > _REMEMBERED:
            self._causes.popitem(last=False)


def _decided(decision: Decision) -> Decision:
    """A fault must not pass for a denied name, to which a redirect may lead."""
    if decision.reason is Reason.INTERNAL_ERROR:
        raise Refusal(decision)
    return decision


def _would_ask(session: Session, host: Host, port: int) -> bool:
    if not any(layer.policy.has_duties for layer in session.layers):
        return False
    return _decided(session.decide(Request(host, port, "GET", "/"))).asks


def _path_key(path: str, encoding: str) -> int:
    """The same however a client escapes the path."""
    return hash(unquote_to_bytes(path.encode(encoding, "surrogateescape")))
