"""What admitted traffic holds of its limits while it lasts."""

from collections.abc import Callable
from dataclasses import replace

from outgate.policy.decision import Decision, without_secret
from outgate.policy.model import Reason, Verdict
from outgate.sessions.limits.selection import Bill, Bills, Charges, Use
from outgate.sessions.limits.throttle import Clock, Flow
from outgate.sessions.session import Session


class Toll:
    __slots__ = ("_bills", "_held", "_session", "_ticks", "_use", "down", "excused", "on_excuse", "up")

    def __init__(
        self, bills: Bills, session: Session, use: Use, bill: Bill, ticks: Clock, excused: Decision | None
    ) -> None:
        """The bill's `held` have been taken already."""
        self.excused = excused  # the first refusal that dry-run let pass
        self.on_excuse: Callable[[Decision], None] | None = None  # told of one in mid-stream
        self.up = Flow(bill.upload, bill.line, ticks, self._excuse)
        self.down = Flow(bill.download, bill.line, ticks, self._excuse)
        self._bills = bills
        self._session = session
        self._use = use
        self._ticks = ticks
        self._held: Charges = bill.held

    def rebind(self, decision: Decision) -> None:
        """Meet the limits of a new policy. Raises OverLimit if it has no place under them."""
        bill, now = self._bills.bill(self._session, self._use, decision), self._ticks()
        self._release()
        for meter, dry_run, _ in bill.held:
            if not dry_run and meter.room(now) < 1 and (lack := meter.lack(now)):
                raise lack
        self._held = bill.held
        for charge in bill.held:
            charge.meter.take(1)
        self.up.rebind(bill.upload, bill.line)
        self.down.rebind(bill.download, bill.line)

    def become_tunnel(self, decision: Decision) -> None:
        """For a connection that was to be inspected. It cannot wait for a lease, so it may owe one."""
        if self._use is not Use.TUNNEL:
            self._use, now = Use.TUNNEL, self._ticks()
            counted = self._bills.bill(self._session, self._use, decision).counted
            for meter, dry_run, _ in counted:
                if not dry_run and meter.room(now) < 1 and (lack := meter.lack(now)):
                    raise lack
            for charge in counted:
                charge.meter.take(1)
        self.rebind(decision)

    def close(self) -> None:
        self._release()
        self.on_excuse = None
        self.up.close()
        self.down.close()

    def _release(self) -> None:
        for charge in self._held:
            charge.meter.take(-1)
        self._held = ()

    def _excuse(self, refused: Decision) -> None:
        if self.excused is None:
            self.excused = refused
            if self.on_excuse is not None:
                self.on_excuse(replace(refused, verdict=Verdict.WOULD_DENY))


def excusing(decision: Decision, refused: Decision | None) -> Decision:
    """The decision to record for traffic that passes, although a dry-run limit `refused` it."""
    if refused is None or decision.reason is not Reason.ALLOWED:
        return decision
    rule = refused.rule or decision.rule
    decision = replace(without_secret(decision), baseline=refused.baseline)
    return replace(
        decision, verdict=Verdict.WOULD_DENY, reason=refused.reason, detail=refused.detail, rule=rule
    )
