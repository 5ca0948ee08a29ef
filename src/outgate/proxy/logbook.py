"""Puts the proxy's decisions in the journal. One that cannot be written becomes a refusal."""

from dataclasses import replace

from outgate.audit.events import Kind
from outgate.audit.journal import AuditUnavailable
from outgate.audit.recorder import Recorder
from outgate.audit.redaction import redacted
from outgate.policy.decision import Decision, refusal
from outgate.policy.destinations import Connection, Request
from outgate.policy.verdicts import Reason
from outgate.proxy.passage import Passage
from outgate.proxy.refusal import Fields, Refusal
from outgate.sessions.meters import OverLimit
from outgate.sessions.session import Session

CHALLENGE = refusal(Reason.NO_SESSION, "This client needs proxy credentials.")
_UNRECORDED = refusal(Reason.AUDIT_UNAVAILABLE, "The gateway cannot write its journal, so nothing may pass.")
_TOO_MANY = refusal(Reason.RATE_LIMITED, "This was refused, and so were too many other requests; slow down.")


def kind_of(destination: Connection | Request) -> Kind:
    return Kind.REQUEST if isinstance(destination, Request) else Kind.CONNECT


class Logbook:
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

    def withdraw(self, passage: Passage, refusal: Refusal) -> Refusal:
        """End a passage that went wrong after it was allowed, and return the refusal to tell the client.

        A fault upstream is noted on its `end`. Anything else is a denial, with a decision event of its own.
        """
        cause = refusal
        if refusal.decision.reason is Reason.UPSTREAM_ERROR:
            refusal.event = passage.id
            self._for_client(refusal, passage.subject)
        else:
            refusal = self.record(kind_of(passage.destination), passage.session, refusal, passage.subject)
        passage.status = passage.status or refusal.status
        passage.end(cause if refusal.decision is _TOO_MANY else refusal)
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
