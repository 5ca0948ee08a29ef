"""The calls under /v1/console, which issue a ticket for a link, sign a browser in, and sign it out."""

from contextlib import suppress

from aiohttp import web

from outgate.audit.journal.writer import AuditUnavailable
from outgate.base.units import moment
from outgate.control.calls import Call, reply
from outgate.control.console import schemas
from outgate.control.console.passes import PASSES, Credential


async def issue_ticket(call: Call) -> web.Response:
    return _issue(call, Credential.TICKET)


async def sign_in(call: Call) -> web.Response:
    with suppress(AuditUnavailable):  # a session must be revocable without the journal
        call.journal_intent(None)
    return _issue(call, Credential.PASS)


async def sign_out(call: Call) -> web.Response:
    call.request.app[PASSES].withdraw(call.request.headers["Authorization"])
    return web.Response(status=204)


def _issue(call: Call, kind: Credential) -> web.Response:
    secret, expires_at = call.request.app[PASSES].issue(kind, call.actor)
    return reply(schemas.Issued(secret=secret, expires_at=moment(expires_at)), 201)
