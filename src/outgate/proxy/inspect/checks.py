"""The mitmproxy addon: the steps of each inspected request.

A hook never raises. It lets the flow on, or sets `flow.response` to a refusal that is already in the journal.

The order of a request's duties: its secret, its content rules, and then a person's approval.

A step is loaded when a request first needs it, since most policies need none.
"""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.recorder import Recorder
from outgate.policy.model import Reason, Request
from outgate.policy.normalization import Interpretations
from outgate.proxy.admission import Admission, Claim
from outgate.proxy.approval_gate import ApprovalGate, ApprovalRequest
from outgate.proxy.denial import Refusal
from outgate.proxy.http.messages import INTENT, HttpRequest, HttpResponse, end_to_end, plain_name, size_of
from outgate.proxy.inspect.context import Case
from outgate.proxy.inspect.field_names import field_names
from outgate.proxy.inspect.leak_guard import LeakStep
from outgate.proxy.inspect.redirect_marker import mark_redirects, take_marker
from outgate.proxy.inspect.request_head import Caller, Head, destination_of, origin_of, peculiarities, prepare
from outgate.proxy.listener.connect import token_of
from outgate.proxy.listener.slots import KeepAlive
from outgate.proxy.redirects import Redirects
from outgate.secrets.cache import SecretCache
from outgate.sessions.approvals import Approvals

if TYPE_CHECKING:
    from outgate.proxy.content.git.step import PushStep
    from outgate.proxy.content.mcp.step import ToolStep
    from outgate.proxy.content.model_api.step import ModelApiStep
    from outgate.proxy.inspect.credentials import SecretSteps


class Steps:
    def __init__(
        self, secret_cache: SecretCache, recorder: Recorder, approvals: Approvals, waiting: ApprovalGate
    ) -> None:
        self.has_secrets = bool(secret_cache.definitions)  # then even a request without duties meets them
        self.waiting = waiting
        self.redact = recorder.redact
        self._secret_cache = secret_cache
        self._recorder = recorder
        self._approvals = approvals

    @cached_property
    def secrets(self) -> "SecretSteps":
        from outgate.proxy.inspect.credentials import SecretSteps

        return SecretSteps(self._secret_cache, self._recorder)

    @cached_property
    def tools(self) -> "ToolStep":
        from outgate.proxy.content.mcp.step import ToolStep

        return ToolStep(self._recorder)

    @cached_property
    def pushes(self) -> "PushStep":
        from outgate.proxy.content.git.step import PushStep

        return PushStep(self._approvals, self._recorder.redact)

    @cached_property
    def model_apis(self) -> "ModelApiStep":
        from outgate.proxy.content.model_api.step import ModelApiStep

        return ModelApiStep()


@dataclass(slots=True)
class CaseClerk:
    steps: Steps
    case: Case

    async def clear(self, claim: Claim) -> None:
        steps, case, obligations = self.steps, self.case, claim.obligations
        case.decision = claim.decision
        if obligations.secret or obligations.injected_only:
            steps.secrets.check_address(case)
        if obligations.tools:
            await steps.tools.check(case)
        if obligations.push:
            await steps.pushes.check(case)
        if obligations.apis:
            await steps.model_apis.check(case)
        claim.refresh()
        if claim.decision.asks or case.concerns:
            await self._have_approved(claim)

    async def equip(self, claim: Claim) -> None:
        self.case.decision = claim.decision
        if claim.obligations.secret:
            await self.steps.secrets.fetch(self.case)

    async def _have_approved(self, claim: Claim) -> None:
        case = self.case
        body = await case.hold_body(case.bearer.caps.approved_body)
        facts = _disguises(case.destination) | case.facts
        for concern in case.concerns:
            facts |= concern.facts
        causes = [concern.cause for concern in case.concerns]
        intent = next((v for name, v in case.request.headers if plain_name(name) == INTENT), None)
        if body.size:
            approval_request = ApprovalRequest(
                causes, facts, intent, body, await field_names(case.request, body, self.steps.redact)
            )
        else:
            approval_request = ApprovalRequest(causes, facts, intent)
        with case.patience():
            await self.steps.waiting.wait(claim, approval_request, case.bearer.client_left)
        for concern in case.concerns:
            if concern.granted is not None:
                await concern.granted()


def _disguises(request: Request) -> dict[str, str]:
    """What makes a request more than its method and path say."""
    methods = Interpretations(request).methods() - {request.method, request.method.upper()}
    facts = {
        "method_override": ", ".join(sorted(methods)),
        "path_override": ", ".join(target.partition("?")[0] for target in request.path_overrides),
        "upgrade": request.upgrade or "",
    }
    return {name: value for name, value in facts.items() if value}


_WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455


@dataclass(slots=True)
class Flow:
    case: Case
    request: HttpRequest
    response: HttpResponse | None = None


def head_size(request: HttpRequest) -> int:
    return len(request.method) + len(request.path) + size_of(request.headers)


class Outgate:
    def __init__(self, admission: Admission, redirects: Redirects, steps: Steps, leaks: LeakStep) -> None:
        self._admission = admission
        self._redirects = redirects
        self._steps = steps
        self._leaks = leaks

    async def requestheaders(self, flow: Flow) -> None:
        try:
            await self._judge_request(flow.request, flow.case)
        except Exception as error:
            flow.response = self.refuse(flow, Refusal.of(error))

    async def responseheaders(self, flow: Flow) -> None:
        try:
            case = flow.case
            admitted, response = case.admitted, flow.response
            assert admitted is not None and response is not None
            if response.status == 101:
                _check_websocket(flow.request, response)
            elif 300 <= response.status < 400:
                # Python's urllib follows `URI` where there is no `Location`.
                locations = response.header_values(b"location") or response.header_values(b"uri")
                await self._redirects.judge(admitted, flow.request.scheme.decode(), locations)
            if admitted.session.policy.secrets:
                mark_redirects(response, case)
            response.headers = end_to_end(response.headers)
            if response.status == 101:
                response.headers += ((b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))
            admitted.status = response.status
        except Exception as error:
            flow.response = self.refuse(flow, Refusal.of(error))

    def refuse(self, flow: Flow, refusal: Refusal) -> HttpResponse:
        """Record why a flow stops, and return the response that says so."""
        return self._refuse(flow.case, refusal)

    def refuse_unread(self, caller: Caller, refusal: Refusal) -> HttpResponse:
        """The same for bytes that are no request."""
        case = Case(caller)
        case.identity = case.identity or self._admission.sessions.identify(caller.source)
        return self._refuse(case, refusal)

    def keep_alive(self, close: Callable[[], None]) -> KeepAlive:
        return self._admission.keep_alive(close)

    async def _judge_request(self, request: HttpRequest, case: Case) -> None:
        head, subject = Head(request), case.subject
        subject["method"] = request.method.decode()
        subject |= self._admission.recorder.target_fields(request.path.decode("latin-1"))
        try:
            subject.setdefault("host", request.authority.rpartition(b"@")[2].decode(errors="replace") or None)
            host, port = origin_of(request, case.caller)
            subject |= {"host": host.text, "port": port}
        finally:  # also for a bad host, which is then on that session's record
            if case.identity is None:
                case.identity = await self._admission.identify(
                    case.caller.source, token_of(head.authorizations)
                )
        if take_marker(request, case.identity, host):
            case.redirected = subject["redirected"] = True
            subject.pop("query", None)
            subject |= self._admission.recorder.target_fields(request.path.decode("latin-1"))
        destination = case.destination = destination_of(request, head, host, port)
        if destination.has_body or head.upgrades or head.method_overrides or head.path_overrides:
            subject |= peculiarities(destination)
        case.caller.slot.identified()
        session, steps = case.identity, self._steps
        subject["redirected_from"] = self._redirects.led_to(session, host, port, destination.target)
        await self._leaks.screen(case)
        if steps.has_secrets:
            steps.secrets.screen(case)
        admitted = case.admitted = await self._admission.admit(
            session,
            destination,
            subject,
            CaseClerk(steps, case),
            enclosed=case.caller.admitted is not None,
            head=head_size(request),
        )
        admitted.cut, case.decision = case.bearer.cut, admitted.decision
        prepare(request, head, destination, admitted.decision.obligations)
        obligations = admitted.decision.obligations
        if steps.has_secrets or (
            obligations is not None and (obligations.secret or obligations.injected_only)
        ):
            await steps.secrets.attach(case)

    def _refuse(self, case: Case, refusal: Refusal) -> HttpResponse:
        if case.admitted is None:
            refusal = self._admission.decision_log.record(Kind.REQUEST, case.identity, refusal, case.subject)
        else:
            refusal = self._admission.decision_log.withdraw(case.admitted, refusal)
        if case.reply is not None:
            refusal.reply = refusal.reply or case.reply(refusal)
        body = refusal.body()
        return HttpResponse(refusal.status, refusal.phrase(), tuple(refusal.headers(body)), body)


def _check_websocket(request: HttpRequest, response: HttpResponse) -> None:
    """After a 101 the bytes are no longer judged, so only a real WebSocket handshake may lead there."""
    key = request.header(b"sec-websocket-key").encode(errors="replace")
    accept = base64.b64encode(hashlib.sha1(key + _WEBSOCKET_GUID, usedforsecurity=False).digest()).decode()
    agreed = all(message.header(b"upgrade").lower() == "websocket" for message in (request, response))
    if not (agreed and key and response.header(b"sec-websocket-accept") == accept):
        detail = "The origin switched to a protocol that is not WebSocket, which needs `handling: raw`."
        raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, detail)
