"""The order of a request's duties: its secret, its content rules, and then a person's approval.

A step is loaded when a request first needs it, since most policies need none.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from outgate.audit.recorder import Recorder
from outgate.policy.destinations import Request
from outgate.policy.readings import Readings
from outgate.proxy.case import Case
from outgate.proxy.claim import Claim
from outgate.proxy.field_names import field_names
from outgate.proxy.messages import INTENT, plain_name
from outgate.proxy.waiting import Plea, Waiting
from outgate.secrets.keeper import Keeper
from outgate.sessions.approvals import Approvals

if TYPE_CHECKING:
    from outgate.proxy.git.step import PushStep
    from outgate.proxy.mcp.step import ToolStep
    from outgate.proxy.model_api.step import ModelApiStep
    from outgate.proxy.secret_steps import SecretSteps


class Steps:
    def __init__(self, keeper: Keeper, recorder: Recorder, approvals: Approvals, waiting: Waiting) -> None:
        self.has_secrets = bool(keeper.definitions)  # then even a request without duties meets them
        self.waiting = waiting
        self.redact = recorder.redact
        self._keeper = keeper
        self._recorder = recorder
        self._approvals = approvals

    @cached_property
    def secrets(self) -> "SecretSteps":
        from outgate.proxy.secret_steps import SecretSteps

        return SecretSteps(self._keeper, self._recorder)

    @cached_property
    def tools(self) -> "ToolStep":
        from outgate.proxy.mcp.step import ToolStep

        return ToolStep(self._recorder)

    @cached_property
    def pushes(self) -> "PushStep":
        from outgate.proxy.git.step import PushStep

        return PushStep(self._approvals, self._recorder.redact)

    @cached_property
    def model_apis(self) -> "ModelApiStep":
        from outgate.proxy.model_api.step import ModelApiStep

        return ModelApiStep()


@dataclass(slots=True)
class CaseClerk:
    steps: Steps
    case: Case

    async def clear(self, claim: Claim) -> None:
        steps, case, duties = self.steps, self.case, claim.duties
        case.decision = claim.decision
        if duties.secret or duties.injected_only:
            steps.secrets.vet(case)
        if duties.tools:
            await steps.tools.check(case)
        if duties.push:
            await steps.pushes.check(case)
        if duties.apis:
            await steps.model_apis.check(case)
        claim.refresh()
        if claim.decision.asks or case.concerns:
            await self._have_approved(claim)

    async def equip(self, claim: Claim) -> None:
        self.case.decision = claim.decision
        if claim.duties.secret:
            await self.steps.secrets.fetch(self.case)

    async def _have_approved(self, claim: Claim) -> None:
        case = self.case
        body = await case.hold_body(case.bearer.caps.approved_body)
        facts = _disguises(case.destination) | case.facts
        for concern in case.concerns:
            facts |= concern.facts
        causes = [concern.cause for concern in case.concerns]
        intent = next((v for name, v in case.request.headers.fields if plain_name(name) == INTENT), None)
        if body.size:
            plea = Plea(causes, facts, intent, body, await field_names(case.request, body, self.steps.redact))
        else:
            plea = Plea(causes, facts, intent)
        with case.patience():
            await self.steps.waiting.wait(claim, plea, case.bearer.client_left)
        for concern in case.concerns:
            if concern.granted is not None:
                await concern.granted()


def _disguises(request: Request) -> dict[str, str]:
    """What makes a request more than its method and path say."""
    methods = Readings(request).methods() - {request.method, request.method.upper()}
    facts = {
        "method_override": ", ".join(sorted(methods)),
        "path_override": ", ".join(target.partition("?")[0] for target in request.path_overrides),
        "upgrade": request.upgrade or "",
    }
    return {name: value for name, value in facts.items() if value}
