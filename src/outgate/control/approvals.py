"""The calls under /v1/approvals.

A vote is journalled here as an intent, and in full by the gateway that holds the request.
"""

import dataclasses

from aiohttp import web

from outgate.config.tokens import Role
from outgate.control import requests, responses
from outgate.control.approval_info import describe
from outgate.control.calls import Call, adapter, reply
from outgate.control.problems import Problem
from outgate.sessions.approvals.records import Approval, Scope
from outgate.sessions.approvals.voting import Approver, NoSuchApproval, NotEntitled


async def list_approvals(call: Call, query: requests.ApprovalQuery) -> web.Response:
    waiting = await call.services.voting.waiting()
    chosen = [one for one in waiting if _sees(call, one) and query.session in (None, one.session)]
    return reply(responses.Approvals(approvals=list(map(_response, chosen))))


async def get_approval(call: Call) -> web.Response:
    return reply(_response(await _find(call)))


async def approve(call: Call, body: requests.Approve) -> web.Response:
    seconds = requests.ttl_seconds(body.ttl)
    scope = body.scope or (Scope.TIME if seconds else Scope.ONCE)
    if (scope is Scope.TIME) != (seconds is not None):
        raise Problem(
            400, "`ttl` goes with the scope `time`, and only with it; give just one of them.", "ttl"
        )
    return await _vote(call, body.reason, scope, seconds, approve=True)


async def deny(call: Call, body: requests.Deny) -> web.Response:
    return await _vote(call, body.reason, Scope.ONCE, None, approve=False)


async def _vote(
    call: Call, why: str | None, scope: Scope, seconds: float | None, *, approve: bool
) -> web.Response:
    approval, approver = await _find(call), Approver(call.actor.name, call.actor.role is Role.ADMIN)
    call.journal_intent(approval.session, approval=approval.id)
    try:
        voted = await call.services.voting.vote(
            approval.id, approver, approve=approve, why=why, scope=scope, seconds=seconds
        )
    except NotEntitled as error:  # as a Problem it is journalled like any other 403
        raise Problem(403, str(error)) from None
    return reply(_response(voted))


async def _find(call: Call) -> Approval:
    if not _sees(call, approval := await call.services.voting.get(call.request.match_info["id"])):
        raise NoSuchApproval
    return approval


def _sees(call: Call, approval: Approval) -> bool:
    return not call.confined or approval.creators[:1] == (call.actor.name,)


def _response(approval: Approval) -> responses.Approval:
    described: responses.Approval = adapter(responses.Approval).validate_python(
        dataclasses.asdict(describe(approval))
    )
    return described
