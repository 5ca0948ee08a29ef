"""The steps of every connection and request: identify, decide, meet the limits, look up, vet, journal.

A name is looked up only once it has been allowed and approved, and only after that lookup is in the journal.
Every way out of here is a `Admitted` or a `Refusal`.

Traffic that has met its limits and is not yet a passage. Its policy may change at every wait.

Puts the proxy's decisions in the journal. One that cannot be written becomes a refusal.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from outgate.audit.events import Kind
from outgate.audit.journal.writer import AuditUnavailable
from outgate.audit.recorder import Recorder
from outgate.audit.redaction import redacted
from outgate.policy.decision import Decision, approved, most_telling, refusal, without_secret
from outgate.policy.hosts import Host, IPAddress, address_text
from outgate.policy.model import Connection, Destination, Handling, Query, Reason, Request
from outgate.policy.obligations import ApprovalNeed, Obligations
from outgate.policy.rules import LOOPBACK
from outgate.proxy.admitted import Admitted
from outgate.proxy.denial import Answer, Fields, Refusal
from outgate.proxy.listener.slots import KeepAlive
from outgate.proxy.timeouts import Timeouts
from outgate.resolver.lookup import LookupFailed, Lookups
from outgate.resolver.screening import NameScreen
from outgate.sessions.identity import Sessions
from outgate.sessions.limits.leases import NO_LEASE
from outgate.sessions.limits.limiter import LEASE_TRIES, Limiter, NeedsLease
from outgate.sessions.limits.meters import OverLimit
from outgate.sessions.limits.permit import Permit, excusing
from outgate.sessions.limits.selection import Use
from outgate.sessions.session import Session, names_loopback

if TYPE_CHECKING:
    from outgate.proxy.parent.route import Parent


_NO_OBLIGATIONS = Obligations()
_CHANGED = refusal(Reason.REQUEST_NOT_ALLOWED, "The policy changed while this was being judged; try again.")
_OUTDATED = refusal(Reason.APPROVAL_DENIED, "The policy changed after approval was asked for; try again.")
_RETRY = Answer(503, "http_request_denied", retry=True, retry_after=1)


class Clerk(Protocol):
    """Does a claim's duties. Both steps raise Refusal."""

    async def clear(self, claim: "Claim") -> None:
        """Before any lookup. A claim that still asks afterwards is refused."""

    async def equip(self, claim: "Claim") -> None:
        """The last step before the journal."""


class Claim:
    __slots__ = ("_terms", "approved", "asked", "decision", "destination", "permit", "session", "subject")

    def __init__(
        self,
        session: Session,
        destination: Connection | Request,
        subject: Fields,
        decision: Decision,
        permit: Permit,
    ) -> None:
        self.session = session
        self.destination = destination
        self.subject = subject
        self.decision = decision if permit.excused is None else without_secret(decision)
        self.permit = permit
        self.asked: ApprovalNeed | None = None  # what a person was shown
        self.approved = False
        self._terms = session.layers, session.barred

    @property
    def obligations(self) -> Obligations:
        return self.decision.obligations or _NO_OBLIGATIONS

    @property
    def deferred(self) -> bool:
        """A connection that leaves the asking to its requests, which say what it is for."""
        decision = self.decision
        inspected = isinstance(self.destination, Connection) and decision.handling is Handling.INSPECT
        return inspected and decision.asks

    def approve(self) -> None:
        self.refresh()
        self.approved, self.decision = True, approved(self.decision)

    def refresh(self) -> None:
        """Decide again if the policy has changed. Raises unless what was checked and asked still holds."""
        session = self.session
        if (terms := (session.layers, session.barred)) == self._terms:
            return
        decision = standing(session.decide(self.destination))
        if self.permit.excused is not None:
            decision = without_secret(decision)
        if not self._covers(self.obligations, decision.obligations or _NO_OBLIGATIONS):
            raise Refusal(_OUTDATED) if self.asked else Refusal(_CHANGED, _RETRY)
        tunnel = isinstance(self.destination, Connection) and decision.handling is not Handling.INSPECT
        (self.permit.become_tunnel if tunnel else self.permit.rebind)(decision)
        self.decision, self._terms = approved(decision) if self.approved else decision, terms

    def confirm(self) -> None:
        """The same, when it is too late to ask."""
        self.refresh()
        if not self.decision.passes and not self.deferred:
            raise Refusal(_CHANGED, _RETRY)

    def checked(self, found: tuple[IPAddress, ...]) -> tuple[IPAddress, ...]:
        refusals = [
            self.session.check_address(self.decision, address, self.destination.port) for address in found
        ]
        if not any(refusals):
            return found
        if checked := tuple(one for one, refused in zip(found, refusals, strict=True) if refused is None):
            return checked
        guarded = Refusal(most_telling(filter(None, refusals)))
        guarded.address = str(found[refusals.index(guarded.decision)])
        raise guarded

    def _covers(self, earlier: Obligations, now: Obligations) -> bool:
        if isinstance(self.destination, Request) and _checks(earlier) != _checks(now):
            return False
        if (asked := self.asked) is None:
            return True
        causes = set(now.need.causes if now.need else ())
        return now.approvers <= asked.approvers and now.score <= asked.score and causes <= set(asked.causes)


def standing(decision: Decision) -> Decision:
    """Raises unless it passes or asks."""
    if not (decision.passes or decision.asks):
        raise Refusal(decision)
    return decision


def _checks(obligations: Obligations) -> tuple[object, ...]:
    content_rules = frozenset((*obligations.tools, *obligations.push, *obligations.apis))
    return obligations.secret, obligations.injected_only, obligations.forward_headers, content_rules


CHALLENGE = refusal(Reason.NO_SESSION, "This client needs proxy credentials.")
_UNRECORDED = refusal(Reason.AUDIT_UNAVAILABLE, "The gateway cannot write its journal, so nothing may pass.")
_TOO_MANY = refusal(Reason.RATE_LIMITED, "This was refused, and so were too many other requests; slow down.")


def kind_of(destination: Connection | Request) -> Kind:
    return Kind.REQUEST if isinstance(destination, Request) else Kind.CONNECT


class DecisionLog:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.redact = recorder.redact

    def write(self, kind: Kind, session: Session | None, decision: Decision, fields: Fields) -> str:
        try:
            return self._recorder.decision(kind, session, decision, fields)
        except AuditUnavailable:
            raise Refusal(_UNRECORDED) from None

    def record(self, kind: Kind, session: Session | None, refusal: Refusal, subject: Fields) -> Refusal:
        """Put a refusal in the journal, and return the one to tell the client."""
        if refusal.decision.reason is not Reason.AUDIT_UNAVAILABLE:
            try:
                fields = subject | {"status": refusal.status, "address": refusal.address}
                event, wait = self._recorder.refusal(kind, session, refusal.decision, fields)
                if wait is not None and _may_become_429(refusal):
                    refusal = Refusal.of(OverLimit(_TOO_MANY, wait))
                refusal.event = event
            except AuditUnavailable:
                refusal = Refusal(_UNRECORDED)
        return self._for_client(refusal, subject)

    def withdraw(self, admitted: Admitted, refusal: Refusal) -> Refusal:
        """End a passage that went wrong after it was allowed, and return the refusal to tell the client.

        A fault upstream is noted on its `end`. Anything else is a denial, with a decision event of its own.
        """
        cause = refusal
        if refusal.decision.reason is Reason.UPSTREAM_ERROR:
            refusal.event = admitted.id
            self._for_client(refusal, admitted.subject)
        else:
            refusal = self.record(kind_of(admitted.destination), admitted.session, refusal, admitted.subject)
        admitted.status = admitted.status or refusal.status
        admitted.end(cause if refusal.decision is _TOO_MANY else refusal)
        return refusal

    def _for_client(self, refusal: Refusal, subject: Fields) -> Refusal:
        """A refusal's text ends up in an agent's transcript and in CI logs, so it is redacted too."""
        refusal.subject = redacted(subject, self.redact)
        if (detail := self.redact(refusal.decision.detail)) != refusal.decision.detail:
            refusal.decision = replace(refusal.decision, detail=detail)
        return refusal


def _may_become_429(refused: Refusal) -> bool:
    """Allowed traffic meets faults and the challenge too: many clients send credentials only after a 407."""
    return not refused.answer.retry and refused.answer.status < 500 and refused.decision is not CHALLENGE


class Admission:
    def __init__(
        self,
        sessions: Sessions,
        lookups: Lookups,
        recorder: Recorder,
        limiter: Limiter,
        timeouts: Timeouts,
        names: NameScreen | None = None,
    ) -> None:
        self.recorder = recorder
        self.decision_log = DecisionLog(recorder)
        self.sessions = sessions
        self.parent: Parent | None = None
        self._lookups = lookups
        self._limiter = limiter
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
        return KeepAlive(self._limiter, close)

    async def admit(
        self,
        session: Session,
        destination: Connection | Request,
        subject: Fields,
        clerk: Clerk | None = None,
        *,
        enclosed: bool = False,
        head: int = 1,
    ) -> Admitted:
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
        decision, permit = await self._within_limits(
            session, destination, lambda made: self._limiter.admit(session, use(made), made, host, head)
        )
        try:
            claim = Claim(session, destination, subject, decision, permit)
            deferred = False
            if decision.obligations is not None:
                await _needed(clerk).clear(claim)
                claim.confirm()
                deferred = claim.deferred
            found: tuple[IPAddress, ...] = ()
            if not deferred:
                if self.parent is not None:
                    await self.parent.screen(host, destination.port)
                found = await self._addresses(
                    session, host, excusing(claim.decision, permit.excused), subject
                )
            claim.confirm()
            addresses = claim.checked(found) if found else ()
            if claim.decision.obligations is not None and not deferred:
                await _needed(clerk).equip(claim)
                claim.confirm()
                addresses = claim.checked(found) if found else ()
            decision = claim.decision
            if isinstance(destination, Request):
                kind, handling = Kind.REQUEST, Handling.INSPECT
            else:
                kind, handling = Kind.CONNECT, decision.handling
            address = address_text(addresses[0]) if addresses else None
            fields = {**subject, "address": address, "handling": handling}
            event = self.decision_log.write(kind, session, excusing(decision, permit.excused), fields)
        except BaseException:
            permit.close()
            raise
        admitted = Admitted(event, session, destination, decision, addresses, subject, self.recorder, permit)
        admitted.approved, admitted.parent = claim.approved, self.parent
        return admitted

    async def admit_opaque(self, admitted: Admitted, clerk: Clerk) -> None:
        """Judge a connection again that turned out to be neither TLS nor HTTP. Only dry-run lets it on."""
        session, subject, host = admitted.session, admitted.subject, admitted.destination.host
        destination = Connection(host, admitted.destination.port, opaque=True)
        claim = Claim(session, destination, subject, standing(session.decide(destination)), admitted.permit)
        if admitted.approved:
            claim.approve()
        await clerk.clear(claim)
        if not claim.decision.passes:
            raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, "Only TLS and HTTP can be inspected.")
        if self.parent is not None:
            await self.parent.screen(host, destination.port)
        found = admitted.addresses or await self._addresses(session, host, claim.decision, subject)
        claim.confirm()
        decision, addresses = claim.decision, claim.checked(found) if found else ()
        admitted.permit.become_tunnel(decision)
        fields = subject | {
            "address": str(addresses[0]) if addresses else None,
            "handling": decision.handling,
        }
        event = self.decision_log.write(Kind.CONNECT, session, decision, fields)
        admitted.supersede(event, destination, decision, addresses)
        admitted.approved = claim.approved

    async def resolve(self, session: Session, host: Host, subject: Fields) -> tuple[IPAddress, ...]:
        """The addresses of a name that a redirect leads to. They are not vetted yet."""
        await self.refuse_leak(session, host.text, "the name that a redirect leads to")
        # It counts as a name, or an open redirect would carry labels out for nothing.
        decision, excused = await self._within_limits(
            session, Query(host), lambda made: self._limiter.spend(session, Use.LOOKUP, made, host)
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
            self.decision_log.write(Kind.DNS, session, decision, fields)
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
