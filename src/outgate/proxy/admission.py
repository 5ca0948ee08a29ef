"""The steps of every connection and request: identify, decide, meet the limits, look up, vet, journal.

A name is looked up only once it has been allowed and approved, and only after that lookup is in the journal.
Every way out of here is a `Passage` or a `Refusal`.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.recorder import Recorder
from outgate.policy.decision import Decision
from outgate.policy.destinations import Connection, Destination, Query, Request
from outgate.policy.hosts import Host, IPAddress, address_text
from outgate.policy.rules import LOOPBACK
from outgate.policy.verdicts import Handling, Reason
from outgate.proxy.claim import Claim, Clerk, standing
from outgate.proxy.keepalive import KeepAlive
from outgate.proxy.logbook import CHALLENGE, Logbook
from outgate.proxy.passage import Passage
from outgate.proxy.refusal import Fields, Refusal
from outgate.proxy.timeouts import Timeouts
from outgate.resolver.lookup import LookupFailed, Lookups
from outgate.resolver.screening import NameScreen
from outgate.sessions.bills import Use
from outgate.sessions.budgets import LEASE_TRIES, Budgets, NeedsLease
from outgate.sessions.identity import Sessions
from outgate.sessions.leases import NO_LEASE
from outgate.sessions.loopback import names_loopback
from outgate.sessions.session import Session
from outgate.sessions.tolls import excusing

if TYPE_CHECKING:
    from outgate.proxy.parent.route import Parent


class Admission:
    def __init__(
        self,
        sessions: Sessions,
        lookups: Lookups,
        recorder: Recorder,
        budgets: Budgets,
        timeouts: Timeouts,
        names: NameScreen | None = None,
    ) -> None:
        self.recorder = recorder
        self.logbook = Logbook(recorder)
        self.sessions = sessions
        self.parent: Parent | None = None
        self._lookups = lookups
        self._budgets = budgets
        self._timeouts = timeouts
        self._names = names

    async def identify(self, source: str, token: str | None) -> Session:
        session = self.sessions.identify(source, token) or await self.sessions.identify_anew(source, token)
        if session is None:
            if token is None:
                raise Refusal(CHALLENGE)
            raise Refusal.because(Reason.NO_SESSION, "This client gave proxy credentials of no session.")
        return session

    def keep_alive(self, close: Callable[[], None]) -> KeepAlive:
        return KeepAlive(self._budgets, close)

    async def admit(
        self,
        session: Session,
        destination: Connection | Request,
        subject: Fields,
        clerk: Clerk | None = None,
        *,
        enclosed: bool = False,
        head: int = 1,
    ) -> Passage:
        """Let it through, or raise what the caller must `record` as a refusal.

        A request is `enclosed` in a connection that was admitted itself, and has a `head` of so many bytes.
        Without a `clerk`, whatever has duties is refused.
        """

        def use(decision: Decision) -> Use:
            if isinstance(destination, Request):
                return Use.REQUEST if enclosed else Use.PLAIN_REQUEST
            return Use.HANDSHAKE if decision.handling is Handling.INSPECT else Use.TUNNEL

        host = destination.host
        await self.refuse_leak(session, host.text, "the host's name")
        decision, toll = await self._within_limits(
            session, destination, lambda made: self._budgets.admit(session, use(made), made, host, head)
        )
        try:
            claim = Claim(session, destination, subject, decision, toll)
            deferred = False
            if decision.duties is not None:
                await _needed(clerk).clear(claim)
                claim.confirm()
                deferred = claim.deferred
            found: tuple[IPAddress, ...] = ()
            if not deferred:
                if self.parent is not None:
                    await self.parent.screen(host, destination.port)
                found = await self._addresses(session, host, excusing(claim.decision, toll.excused), subject)
            claim.confirm()
            addresses = claim.vetted(found) if found else ()
            if claim.decision.duties is not None and not deferred:
                await _needed(clerk).equip(claim)
                claim.confirm()
                addresses = claim.vetted(found) if found else ()
            decision = claim.decision
            if isinstance(destination, Request):
                kind, handling = Kind.REQUEST, Handling.INSPECT
            else:
                kind, handling = Kind.CONNECT, decision.handling
            address = address_text(addresses[0]) if addresses else None
            fields = {**subject, "address": address, "handling": handling}
            event = self.logbook.write(kind, session, excusing(decision, toll.excused), fields)
        except BaseException:
            toll.close()
            raise
        passage = Passage(event, session, destination, decision, addresses, subject, self.recorder, toll)
        passage.approved, passage.parent = claim.approved, self.parent
        return passage

    async def admit_opaque(self, passage: Passage, clerk: Clerk) -> None:
        """Judge a connection again that turned out to be neither TLS nor HTTP. Only dry-run lets it on."""
        session, subject, host = passage.session, passage.subject, passage.destination.host
        destination = Connection(host, passage.destination.port, opaque=True)
        claim = Claim(session, destination, subject, standing(session.decide(destination)), passage.toll)
        if passage.approved:
            claim.approve()
        await clerk.clear(claim)
        if not claim.decision.passes:
            raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, "Only TLS and HTTP can be inspected.")
        if self.parent is not None:
            await self.parent.screen(host, destination.port)
        found = passage.addresses or await self._addresses(session, host, claim.decision, subject)
        claim.confirm()
        decision, addresses = claim.decision, claim.vetted(found) if found else ()
        passage.toll.become_tunnel(decision)
        fields = subject | {
            "address": str(addresses[0]) if addresses else None,
            "handling": decision.handling,
        }
        event = self.logbook.write(Kind.CONNECT, session, decision, fields)
        passage.supersede(event, destination, decision, addresses)
        passage.approved = claim.approved

    async def resolve(self, session: Session, host: Host, subject: Fields) -> tuple[IPAddress, ...]:
        """The addresses of a name that a redirect leads to. They are not vetted yet."""
        await self.refuse_leak(session, host.text, "the name that a redirect leads to")
        # It counts as a name, or an open redirect would carry labels out for nothing.
        decision, excused = await self._within_limits(
            session, Query(host), lambda made: self._budgets.spend(session, Use.LOOKUP, made, host)
        )
        return await self._addresses(session, host, excusing(decision, excused), subject)

    async def refuse_leak(self, session: Session, name: str, where: str) -> None:
        """Stops a credential from leaving in a DNS query, or in a name that a parent proxy is given."""
        if (names := self._names) is None or session.barred is not None:
            return
        if not names.current:
            await names.refresh()
        if refused := names.judge(session, name, where):
            raise Refusal(refused)

    async def _addresses(
        self, session: Session, host: Host, decision: Decision, subject: Fields
    ) -> tuple[IPAddress, ...]:
        if host.address is not None:
            return (host.address,)
        if names_loopback(session, host):
            return (LOOPBACK,)
        if self.parent is not None and self.parent.resolves(host):
            return ()
        try:
            if (known := self._lookups.cached(host.text)) is not None:
                return known
            fields = {"source": subject["source"], "host": host.text, "by": "dialer"}
            self.logbook.write(Kind.DNS, session, decision, fields)
            async with asyncio.timeout(self._timeouts.decision):
                return await self._lookups.addresses(host.text, session.layers[-1].session)
        except TimeoutError:  # a lookup keeps a shorter limit of its own, so this one is stuck
            raise Refusal.because(Reason.INTERNAL_ERROR, "The gateway took too long to decide.") from None
        except LookupFailed as error:
            raise Refusal.upstream(str(error), "dns_timeout" if error.timed_out else "dns_error") from None

    async def _within_limits[T](
        self, session: Session, destination: Destination, pay: Callable[[Decision], T]
    ) -> tuple[Decision, T]:
        """Decides anew after each wait for a lease, since the policy may have changed meanwhile."""
        for _ in range(LEASE_TRIES):
            started = time.perf_counter()
            decision = session.decide(destination)
            self.recorder.telemetry.decision_seconds.since(started)
            try:
                return decision, pay(standing(decision))
            except NeedsLease as needed:
                await needed.wait()
        raise Refusal(NO_LEASE)


def _needed(clerk: Clerk | None) -> Clerk:
    if clerk is None:
        raise RuntimeError("Traffic has duties that nothing here can do.")
    return clerk
