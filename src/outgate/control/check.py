"""/v1/check says what the gateway would decide, with no lookup, no traffic and no charge to a budget."""

from aiohttp import web

from outgate.control import requests, responses
from outgate.control.calls import Call, reply
from outgate.control.problems import Problem
from outgate.policy.probes import Probe
from outgate.policy.simulation import judge_layers
from outgate.sessions.session import Session


async def check(call: Call, body: requests.Check) -> web.Response:
    _probe("url", body.url)
    _probe("method", body.url, body.method)
    probe = _probe("address", body.url, body.method, body.address)
    session, guard = await _subject(call, body), call.services.guard
    decision = session.barred or judge_layers(session.layers, probe, guard).decision
    view = responses.Decision.model_validate(decision, from_attributes=True)
    if obligations := decision.obligations:
        view.secret, view.score = obligations.secret, obligations.score
        if obligations.need:
            view.causes, view.approvers = list(obligations.need.causes), obligations.need.approvers
    return reply(view)


def _probe(field: str, url: str, method: str | None = None, address: str | None = None) -> Probe:
    try:
        return Probe.parse(url, method, address)
    except ValueError as error:
        raise Problem(400, f"Cannot check that: {error}.", field) from None


async def _subject(call: Call, body: requests.Check) -> Session:
    parts, ceiling = call.services, call.actor.ceiling
    if body.policy is not None:
        if body.session is not None:
            raise Problem(400, "Give `session` or `policy`, not both.", "session")
        policy = await call.compile(body.policy, under_ceiling=ceiling is not None)
        return Session(
            "check",
            policy,
            parts.guard,
            dry_run=parts.dry_run,
            ceiling=ceiling,
            baselines=parts.registry.baselines,
        )
    if body.session not in (None, "default"):
        return (await parts.lifecycle.find((await call.find(body.session, "session")).id, "session")).session
    if call.confined:
        raise Problem(403, "This token checks only its own sessions; give `session` or `policy`.", "session")
    if parts.default is None:
        raise Problem(404, "The gateway has no --policy; give `session` or `policy`.", "session")
    return parts.default
