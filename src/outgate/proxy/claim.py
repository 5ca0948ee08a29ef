"""Traffic that has met its limits and is not yet a passage. Its policy may change at every wait."""

from typing import Protocol

from outgate.policy.decision import Decision, approved, most_telling, refusal, without_secret
from outgate.policy.destinations import Connection, Request
from outgate.policy.duties import Duties, Need
from outgate.policy.hosts import IPAddress
from outgate.policy.verdicts import Handling, Reason
from outgate.proxy.refusal import Answer, Fields, Refusal
from outgate.sessions.session import Session
from outgate.sessions.tolls import Toll

_NO_DUTIES = Duties()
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
    __slots__ = ("_terms", "approved", "asked", "decision", "destination", "session", "subject", "toll")

    def __init__(
        self,
        session: Session,
        destination: Connection | Request,
        subject: Fields,
        decision: Decision,
        toll: Toll,
    ) -> None:
        self.session = session
        self.destination = destination
        self.subject = subject
        self.decision = decision if toll.excused is None else without_secret(decision)
        self.toll = toll
        self.asked: Need | None = None  # what a person was shown
        self.approved = False
        self._terms = session.layers, session.barred

    @property
    def duties(self) -> Duties:
        return self.decision.duties or _NO_DUTIES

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
        if self.toll.excused is not None:
            decision = without_secret(decision)
        if not self._covers(self.duties, decision.duties or _NO_DUTIES):
            raise Refusal(_OUTDATED) if self.asked else Refusal(_CHANGED, _RETRY)
        tunnel = isinstance(self.destination, Connection) and decision.handling is not Handling.INSPECT
        (self.toll.become_tunnel if tunnel else self.toll.rebind)(decision)
        self.decision, self._terms = approved(decision) if self.approved else decision, terms

    def confirm(self) -> None:
        """The same, when it is too late to ask."""
        self.refresh()
        if not self.decision.passes and not self.deferred:
            raise Refusal(_CHANGED, _RETRY)

    def vetted(self, found: tuple[IPAddress, ...]) -> tuple[IPAddress, ...]:
        refusals = [self.session.vet(self.decision, address, self.destination.port) for address in found]
        if not any(refusals):
            return found
        if vetted := tuple(one for one, refused in zip(found, refusals, strict=True) if refused is None):
            return vetted
        guarded = Refusal(most_telling(filter(None, refusals)))
        guarded.address = str(found[refusals.index(guarded.decision)])
        raise guarded

    def _covers(self, earlier: Duties, now: Duties) -> bool:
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


def _checks(duties: Duties) -> tuple[object, ...]:
    content_rules = frozenset((*duties.tools, *duties.push, *duties.apis))
    return duties.secret, duties.injected_only, duties.forward_headers, content_rules
