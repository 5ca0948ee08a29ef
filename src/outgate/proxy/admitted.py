"""A connection or request that was let through, from its decision to its `end` event."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.journal.writer import AuditUnavailable
from outgate.audit.recorder import Recorder
from outgate.base.watchdog import essential
from outgate.policy.decision import Decision, approved
from outgate.policy.hosts import IPAddress, address_text
from outgate.policy.model import Connection, Handling, Reason, Request
from outgate.proxy.denial import Fields, Refusal
from outgate.sessions.limits.meters import OverLimit
from outgate.sessions.limits.permit import Permit
from outgate.sessions.session import Session

if TYPE_CHECKING:
    from outgate.proxy.parent.route import Parent


def _already_ended(_: Refusal) -> None:
    pass


class Admitted:
    """Only `Admission` makes one, and the dialer takes nothing else. So nothing unjudged is dialled."""

    __slots__ = (
        "_recorder",
        "_started",
        "address",
        "addresses",
        "approved",
        "bytes_down",
        "bytes_up",
        "cut",
        "decision",
        "destination",
        "ended",
        "handling",
        "id",
        "parent",
        "permit",
        "resolved_by",
        "session",
        "status",
        "subject",
        "telemetry",
    )

    def __init__(
        self,
        id: str,
        session: Session,
        destination: Connection | Request,
        decision: Decision,
        addresses: tuple[IPAddress, ...],
        subject: Fields,
        recorder: Recorder,
        permit: Permit,
    ) -> None:
        self.id = id
        self.session = session
        self.destination = destination
        self.decision = decision
        self.addresses = addresses  # all vetted; none before approval, or if the parent resolves the name
        self.parent: Parent | None = None
        self.approved = False
        self.address: IPAddress | None = None  # the one in use
        self.resolved_by: str | None = None
        self.subject = subject
        self.handling = decision.handling if isinstance(destination, Connection) else Handling.INSPECT
        self.status: int | None = None
        self.bytes_up = self.bytes_down = 0
        self.cut: Callable[[Refusal], None] = self.end  # whoever carries the traffic puts its own here
        self._recorder = recorder
        self._started = time.monotonic()
        self.permit = permit
        permit.on_excuse = self.note
        self.telemetry = recorder.telemetry
        self.telemetry.begin(self)
        self.ended = False
        session.traffic.add(self)

    @property
    def counted_as(self) -> Handling | None:
        """The bytes of an inspected connection are counted with its requests."""
        inspected = self.handling is Handling.INSPECT and isinstance(self.destination, Connection)
        return None if inspected else self.handling

    def permits(self, address: IPAddress) -> bool:
        return self.session.check_address(self.decision, address, self.destination.port) is None

    def reached(self, address: IPAddress | None) -> None:
        """None is for a name that went to the parent proxy, which chose the address."""
        self.address, self.resolved_by = address, None if address else "parent"

    def supersede(
        self, id: str, destination: Connection, decision: Decision, addresses: tuple[IPAddress, ...]
    ) -> None:
        """End the first decision's record, and carry on under a second."""
        self._record_end(None)
        self.id, self.destination, self.decision, self.addresses = id, destination, decision, addresses
        self.handling = decision.handling

    def note(self, decision: Decision) -> None:
        """Record what a limit says of it in mid-stream."""
        kind = Kind.REQUEST if isinstance(self.destination, Request) else Kind.CONNECT
        with suppress(AuditUnavailable):  # the journal has counted it
            self._recorder.decision(kind, self.session, decision, self.subject)

    def recheck(self) -> None:
        decision = self.session.decide(self.destination)
        if decision.asks and (self.approved or self.counted_as is None):  # the latter's requests will ask
            decision = approved(decision)
        if objection := _objection(self.decision, decision):
            self._cut_off(objection)
            return
        if self._became_model_api(decision):
            detail = "The policy now has an `api` for this WebSocket; connect again."
            self._cut_off(Refusal.because(Reason.TOOL_NOT_ALLOWED, detail))
            return
        self.decision = decision
        in_use = (self.address,) if self.address else self.addresses
        refusals = (
            self.session.check_address(decision, address, self.destination.port) for address in in_use
        )
        if refused := next(filter(None, refusals), None):
            self._cut_off(Refusal(refused))
        elif self.handling not in (Handling.INSPECT, decision.handling) and decision.handling != Handling.RAW:
            detail = f"The policy now asks for `handling: {decision.handling}` here; connect again."
            self._cut_off(Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, detail))
        else:
            try:
                self.permit.rebind(decision)
            except OverLimit as over:
                self._cut_off(Refusal.of(over))

    def abort(self, why: Decision) -> None:
        self._cut_off(Refusal(why))

    def _became_model_api(self, now: Decision) -> bool:
        """The messages of a WebSocket that was opened without an `api` cannot be read afterwards."""
        before, after = (bool(each.obligations and each.obligations.apis) for each in (self.decision, now))
        return (
            after and not before and isinstance(self.destination, Request) and bool(self.destination.upgrade)
        )

    def _cut_off(self, problem: Refusal) -> None:
        # A cut that fails halfway may have ended the passage and left its sockets open, so it is not retried.
        with essential("Cutting a connection"):
            self.cut(problem)

    def end(self, problem: Refusal | None = None) -> None:
        """Write the `end` event, once. `problem` is what stopped it early."""
        if self.ended:
            return
        self.ended = True
        self.session.traffic.remove(self)
        self.telemetry.end(self)
        self.permit.close()
        self.cut = _already_ended  # also frees the carrier, which refers back to this
        self._record_end(problem)

    def _record_end(self, problem: Refusal | None) -> None:
        fields = self.subject | {
            "address": address_text(self.address) if self.address else None,
            "resolved_by": self.resolved_by,
            "handling": self.handling,
            "status": self.status,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "duration_ms": round((time.monotonic() - self._started) * 1000, 1),
        }
        if problem is not None:
            fields |= {"reason": problem.decision.reason, "detail": problem.decision.detail}
        self._recorder.end(self.id, self.session, fields)


def _objection(earlier: Decision, now: Decision) -> Refusal | None:
    if now.asks:
        return Refusal.because(Reason.APPROVAL_REQUIRED, "The policy now asks for approval here; try again.")
    if not now.passes:
        return Refusal(now)
    # What a secret has opened, such as a WebSocket, would stay open to a session that has lost it.
    if earlier.obligations and earlier.obligations.secret not in (
        None,
        now.obligations and now.obligations.secret,
    ):
        return Refusal.because(Reason.REQUEST_NOT_ALLOWED, "The policy no longer gives it its secret.")
    return None
