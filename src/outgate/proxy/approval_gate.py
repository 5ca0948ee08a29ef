"""The waiting side of approval: puts the question, and watches the client and the policy until the answer.

It runs before any lookup or dial. Whatever ends the wait is a denial, but for an approval or a policy that no
longer asks.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from outgate.audit.events import Kind
from outgate.audit.redaction import Redact
from outgate.policy.decision import Decision, refusal
from outgate.policy.model import Reason, Request, Verdict
from outgate.policy.obligations import ApprovalNeed
from outgate.proxy.admission import Claim, DecisionLog, kind_of
from outgate.proxy.denial import Refusal
from outgate.proxy.http.body_buffer import HeldBody
from outgate.sessions.approvals import Answer, Approvals, NotApproved, Question

LEFT = refusal(Reason.APPROVAL_DENIED, "The client left before the request was approved.")
_CLOSED = refusal(Reason.APPROVAL_DENIED, "The connection was closed before it was approved.")
_OVERDUE = refusal(Reason.APPROVAL_TIMEOUT, "No answer came in time.")
_LOOK_SECONDS = 0.1
_MAX_INTENT = 2048  # characters that are read of it


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """What the approver is shown, besides the session and the destination."""

    causes: Sequence[str] = ()  # those that steps found
    facts: Mapping[str, str] = field(default_factory=dict)
    intent: bytes | None = None
    body: HeldBody | None = None
    fields: tuple[str, ...] = ()


class ApprovalGate:
    def __init__(self, approvals: Approvals, decision_log: DecisionLog, grace: float) -> None:
        """An answer that is `grace` seconds past its time is taken to be stuck."""
        self._approvals = approvals
        self._decision_log = decision_log
        self._grace = grace

    async def wait(self, claim: Claim, approval_request: ApprovalRequest, left: Callable[[], bool]) -> None:
        """Returns once the claim is approved, or needs no approval any more. Raises Refusal."""
        claim.refresh()
        if not _needs_approval(claim, approval_request):
            return
        need = claim.asked = claim.obligations.need_for(*approval_request.causes)
        subject = claim.subject
        if approval_request.body is not None:
            subject["body_sha256"] = approval_request.body.sha256
        id = self._decision_log.write(kind_of(claim.destination), claim.session, _ask(claim, need), subject)
        subject["approval"] = id
        question = _question(id, claim, need, approval_request, self._decision_log.redact)
        if answer := await self._answer(claim, approval_request, question, left):
            subject["approval"] = answer.approval
            claim.approve()
        else:
            del subject["approval"]  # nobody approved it
            claim.asked = None

    def at_door(self, left: Callable[[], bool], intent: bytes | None = None) -> "_ConnectionClerk":
        return _ConnectionClerk(self, self._decision_log, left, intent)

    async def _answer(
        self, claim: Claim, approval_request: ApprovalRequest, question: Question, left: Callable[[], bool]
    ) -> Answer | None:
        """None if the policy stopped asking first."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + question.need.timeout + self._grace
        asking = asyncio.create_task(self._approvals.ask(question))
        try:
            while not asking.done():
                # The client is looked at after the answer too, so an approval never sends an orphan.
                await asyncio.wait((asking,), timeout=_LOOK_SECONDS)
                claim.refresh()
                if left():
                    raise Refusal(LEFT)
                if not (asking.done() or _needs_approval(claim, approval_request)):
                    self._approvals.excuse(question.id)
                    return None
                if loop.time() > deadline:
                    raise Refusal(_OVERDUE)
            return asking.result()
        except NotApproved as denied:
            raise Refusal(denied.decision) from None
        finally:
            if not asking.cancel() and not asking.cancelled():
                asking.exception()  # or the loop would log a denial that something else came before


@dataclass(slots=True)
class _ConnectionClerk:
    """For a connection. One that will not be inspected can only be asked about as a whole."""

    waiting: ApprovalGate
    decision_log: DecisionLog
    left: Callable[[], bool]
    intent: bytes | None

    async def clear(self, claim: Claim) -> None:
        if not claim.decision.asks or claim.deferred:
            return
        try:
            approval_request = ApprovalRequest(
                facts={"handling": claim.decision.handling.value}, intent=self.intent
            )
            await self.waiting.wait(claim, approval_request, self.left)
        except asyncio.CancelledError:
            self.decision_log.record(Kind.CONNECT, claim.session, Refusal(_CLOSED), claim.subject)
            raise

    async def equip(self, claim: Claim) -> None:
        pass


def _needs_approval(claim: Claim, approval_request: ApprovalRequest) -> bool:
    return claim.decision.asks or bool(approval_request.causes)


def _ask(claim: Claim, need: ApprovalNeed) -> Decision:
    if claim.decision.asks:
        return claim.decision
    detail = f"It needs approval ({', '.join(need.causes)})."
    obligations = replace(claim.obligations, need=need)
    return replace(
        claim.decision,
        verdict=Verdict.ASK,
        reason=Reason.APPROVAL_REQUIRED,
        detail=detail,
        obligations=obligations,
    )


def _question(
    id: str, claim: Claim, need: ApprovalNeed, approval_request: ApprovalRequest, redact: Redact
) -> Question:
    destination, body = claim.destination, approval_request.body
    method = path = query = None
    if isinstance(destination, Request):
        method, path = destination.method, destination.target.partition("?")[0]
        # An origin that takes the path from a header takes the query from there too.
        queries = [target.partition("?")[2] for target in (destination.target, *destination.path_overrides)]
        query = "&&".join(queries) if any(queries) else None
    return Question(
        id,
        claim.session,
        need,
        destination.host,
        destination.port,
        method=method,
        path=path,
        query=query,
        source=str(claim.subject["source"]),
        facts=approval_request.facts,
        secret=claim.obligations.secret,
        body_size=body.size if body else None,
        body_sha256=body.sha256 if body else None,
        body_fields=approval_request.fields,
        intent=redact(approval_request.intent.decode(errors="replace"))[:_MAX_INTENT]
        if approval_request.intent
        else None,
    )
