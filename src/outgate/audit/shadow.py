"""Evaluates a candidate policy on live traffic, and adds fields to the events on which it disagrees.

It sees each decision after it is made, and cannot change it. Its exceptions are caught, and it is skipped
once it has used its share of the gateway's time.
"""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from outgate.audit.events import Event, Kind
from outgate.audit.replay import enforcing, judge, outcome, replayable, traffic_of
from outgate.policy.address_guard import Guard
from outgate.policy.compiled import Policy
from outgate.policy.layers import Layer
from outgate.policy.loader import load_policy
from outgate.policy.model import Reason, Verdict

log = logging.getLogger(__name__)

SKIPPED, FAILED = "skipped", "failed"

_SHARE = 0.25  # of the gateway's time
_BURST_SECONDS = 1.0
# These denials come from rules. The shadow does not evaluate limits, bodies or faults.
_BY_RULES = (
    Reason.HOST_NOT_ALLOWED,
    Reason.PORT_NOT_ALLOWED,
    Reason.REQUEST_NOT_ALLOWED,
    Reason.DENIED_BY_RULE,
    Reason.PRIVATE_ADDRESS,
    Reason.PROTOCOL_NOT_ALLOWED,
)


class Shadow:
    def __init__(self, policy: Policy, guard: Guard, clock: Callable[[], float] = time.monotonic) -> None:
        self._guard = guard
        self._clock = clock
        self._credit, self._credited = _BURST_SECONDS, clock()
        self.replace_policy(policy)

    @staticmethod
    def load(path: Path) -> Policy:
        """Load the policy in enforce mode, since in dry-run mode it would deny almost nothing."""
        policy = load_policy(path)
        enforced = enforcing(policy)
        enforced.files = policy.files
        return enforced

    def replace_policy(self, policy: Policy) -> None:
        self.policy = policy
        self._failure_logged = False

    def remark(self, kind: Kind, event: Event, layers: Sequence[Layer]) -> Event:
        """Return the fields to add to a decision's event. This never raises.

        The candidate takes the place of the first of `layers`.
        """
        began = self._clock()
        self._credit = min(_BURST_SECONDS, self._credit + (began - self._credited) * _SHARE)
        self._credited = began
        if self._credit <= 0:
            return {"shadow": SKIPPED}
        try:
            return self._disagreement({**event, "kind": kind}, layers)
        except Exception as error:
            if not self._failure_logged:
                log.error("The shadow policy failed to judge (%r); no decision is affected.", error)
            self._failure_logged = True
            return {"shadow": FAILED}
        finally:
            self._credit -= self._clock() - began

    def _disagreement(self, event: Event, layers: Sequence[Layer]) -> Event:
        if (actual := _actual(event)) is None or not replayable(event):
            return {}
        if (traffic := traffic_of(event)) is None:
            return {}
        above = layers[1:]
        decision = judge(self.policy, traffic, self._guard, above)
        if outcome(decision) is actual:
            return {}
        if actual is Verdict.DENY and layers:
            in_force = judge(layers[0].policy, traffic, self._guard, above)
            if in_force.verdict is Verdict.ALLOW:  # a header or body was denied, which replay cannot see
                return {}
        rule = {"shadow_rule": decision.rule} if decision.rule else {}
        digest = self.policy.digest
        return {"shadow": decision.verdict, "shadow_reason": decision.reason, **rule, "shadow_policy": digest}


def _actual(event: Event) -> Verdict | None:
    if "approval" in event:
        return Verdict.ASK
    if event["verdict"] is not Verdict.DENY:
        return Verdict.ALLOW
    return Verdict.DENY if event["reason"] in _BY_RULES else None
