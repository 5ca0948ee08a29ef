"""Resolves names for both the dialer and the DNS server: hosts file, then cache, then upstream.

- Nothing here knows a session or a policy. Callers decide before they ask, and check the addresses that they
  get.
- Concurrent lookups of one name and type share one task, which outlives any of its waiters.
- An owner (a session with its descendants) may start at most half of the lookups allowed in flight.
- A failure is cached for a second, so that retries cannot flood an upstream or loop through it.
"""

import asyncio
import logging
import ssl
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from outgate.base.net import Endpoint
from outgate.base.telemetry import Telemetry
from outgate.policy.hosts import IPAddress
from outgate.resolver.answers import AAAA, A, Answer, Outcome, resolve
from outgate.resolver.hosts_file import HostsFile
from outgate.resolver.upstream import UpstreamFailed, Upstreams, system_upstreams

__all__ = ["LookupFailed", "LookupLimits", "Lookups", "system_upstreams"]

log = logging.getLogger(__name__)

type _Key = tuple[str, int]

_FAILURE_TTL = 1
_BUSY = Answer(Outcome.FAILED, 0, cause="too many lookups are under way")
_TIMED_OUT = Answer(Outcome.TIMED_OUT, _FAILURE_TTL, cause="no upstream DNS server answered in time")


class LookupFailed(Exception):
    """A name could not be resolved to any address. The message is a full sentence."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


@dataclass(frozen=True)
class LookupLimits:
    deadline: float = 8.0  # seconds for a whole lookup, with its retries and CNAMEs
    retry_interval: float = 1.0  # seconds without a reply before the next try
    wait_for_ipv6: float = 0.2  # seconds to wait once IPv4 addresses are known
    wait_for_ipv4: float = 1.5  # the reverse; this exceeds one retry, since many hosts have no IPv6 route
    in_flight: int = 1024
    cache_bytes: int = 16 << 20


class Lookups:
    def __init__(
        self,
        upstreams: Sequence[Endpoint],
        hosts_file: Path | None = Path("/etc/hosts"),
        *,
        limits: LookupLimits | None = None,
        clock: Callable[[], float] = time.monotonic,
        telemetry: Telemetry | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._seconds = (telemetry or Telemetry()).lookup_seconds
        self._limits = limits or LookupLimits()
        self._clock = clock
        self._upstreams = Upstreams(upstreams, clock, self._limits.retry_interval, tls)
        self._hosts = HostsFile(hosts_file) if hosts_file else None
        self._cache: OrderedDict[_Key, tuple[Answer, float]] = OrderedDict()
        self._cache_bytes = 0
        self._in_flight: dict[_Key, asyncio.Task[Answer]] = {}
        self._shares: Counter[str | None] = Counter()  # lookups in flight, by the owner that started them
        self._overdue: set[_Key] = set()  # lookups that a dial has already given up waiting for

    def close(self) -> None:
        self._upstreams.close()

    def cached(self, name: str) -> tuple[IPAddress, ...] | None:
        """Return or raise what `addresses` would, or return None if it would have to wait."""
        v4, v6 = self.known(name, A), self.known(name, AAAA)
        if v4 and v6:
            return v4[0].addresses + v6[0].addresses or _fail(name, v4[0], v6[0])
        if (known := v4 or v6) and (name, AAAA if v4 else A) in self._overdue:
            return known[0].addresses or None
        return None

    async def addresses(self, name: str, owner: str | None = None) -> tuple[IPAddress, ...]:
        """Return the IPv4 addresses and then the IPv6 ones, at least one in all. Raises LookupFailed."""
        if addresses := self.cached(name):
            return addresses
        v4, v6 = self._start(name, A, owner), self._start(name, AAAA, owner)
        await asyncio.wait((v4, v6), return_when=asyncio.FIRST_COMPLETED)
        first, second, late_type, grace = (
            (v4, v6, AAAA, self._limits.wait_for_ipv6)
            if v4.done()
            else (v6, v4, A, self._limits.wait_for_ipv4)
        )
        await asyncio.wait((second,), timeout=grace if first.result().addresses else None)
        if not second.done():
            self._overdue.add((name, late_type))
            return first.result().addresses
        return v4.result().addresses + v6.result().addresses or _fail(name, v4.result(), v6.result())

    def known(self, name: str, record_type: int) -> tuple[Answer, int] | None:
        """Return an answer that needs no upstream query, with its remaining TTL in whole seconds."""
        key, now = (name, record_type), self._clock()
        if self._hosts and (answer := self._hosts.answer(key, now)):
            return answer, answer.ttl
        entry = self._cache.get(key)
        if entry is None or entry[1] <= now:
            return None
        self._cache.move_to_end(key)
        return entry[0], int(entry[1] - now)

    async def fetch(self, name: str, record_type: int, owner: str | None = None) -> tuple[Answer, int]:
        """Like `known`, but query upstream if needed. A failure is reported in the answer's `outcome`."""
        if known := self.known(name, record_type):
            return known
        answer = await asyncio.shield(self._start(name, record_type, owner))
        return answer, answer.ttl

    def is_own_query(self, source: str, port: int) -> bool:
        """Return whether a UDP packet is one of this gateway's own upstream queries."""
        return (source, port) in self._upstreams.own_sockets

    def _start(self, name: str, record_type: int, owner: str | None) -> asyncio.Future[Answer]:
        key = (name, record_type)
        known = self.known(name, record_type)
        if not known and key not in self._in_flight and self._may_start(owner):
            self._shares[owner] += 1
            self._in_flight[key] = asyncio.create_task(self._resolve(key, owner))
        if not known and key in self._in_flight:
            return self._in_flight[key]
        ready: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        ready.set_result(known[0] if known else _BUSY)
        return ready

    def _may_start(self, owner: str | None) -> bool:
        most = self._limits.in_flight
        return len(self._in_flight) < most and (owner is None or 2 * self._shares[owner] < most)

    async def _resolve(self, key: _Key, owner: str | None) -> Answer:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(self._limits.deadline):
                answer = await resolve(self._upstreams, *key)
        except TimeoutError:
            answer = _TIMED_OUT
        except UpstreamFailed as failure:
            answer = Answer(Outcome.FAILED, _FAILURE_TTL, cause=str(failure))
        except Exception:
            log.exception("A lookup failed unexpectedly.")
            answer = Answer(Outcome.FAILED, _FAILURE_TTL, cause="the gateway failed")
        finally:
            del self._in_flight[key]
            self._overdue.discard(key)
            self._shares[owner] -= 1
            if not self._shares[owner]:
                del self._shares[owner]
        self._seconds.since(started)
        self._store(key, answer)
        return answer

    def _store(self, key: _Key, answer: Answer) -> None:
        if stale := self._cache.pop(key, None):
            self._cache_bytes -= _size(stale[0])
        self._cache[key] = (answer, self._clock() + answer.ttl)
        self._cache_bytes += _size(answer)
        while self._cache_bytes > self._limits.cache_bytes:
            _, (evicted, _) = self._cache.popitem(last=False)
            self._cache_bytes -= _size(evicted)


def _size(answer: Answer) -> int:
    """Estimate the bytes of memory that a cache entry uses."""
    return 600 + sum(150 + len(record) for record in answer.records)


def _fail(name: str, *answers: Answer) -> NoReturn:
    for answer in answers:
        if answer.cause:
            timed_out = answer.outcome is Outcome.TIMED_OUT
            raise LookupFailed(f"{name} could not be resolved: {answer.cause}.", timed_out=timed_out)
    if all(answer.outcome is Outcome.NO_SUCH_NAME for answer in answers):
        raise LookupFailed(f"The name {name} does not exist.")
    raise LookupFailed(f"The name {name} has no address.")
