"""Turns a failed call into an RFC 9457 reply. This is the one place where errors become statuses."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus

from aiohttp import web

from outgate.audit.journal.writer import AuditUnavailable
from outgate.base.errors import OutgateError
from outgate.sessions import errors
from outgate.sessions.approvals import voting

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
RETRY = {"Retry-After": "1"}

_SESSION_STATUSES = {
    errors.NoSuchSession: 404,
    errors.SourceTaken: 409,
    errors.StaleRevision: 412,
    errors.TooMany: 429,
    voting.NoSuchApproval: 404,
    voting.NotOpen: 409,
}


class Problem(Exception):
    """A failed call. `field` names the part of the request at fault, if there is one."""

    def __init__(
        self, status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.field = field
        self.headers = headers


def reply_for(error: Exception) -> web.Response:
    problem = _as_problem(error)
    status = HTTPStatus(problem.status)
    body = {"type": "about:blank", "title": status.phrase, "status": status, "detail": str(problem)}
    if problem.field is not None:
        body["field"] = problem.field
    return web.Response(
        status=status, body=json.dumps(body).encode(), content_type=MEDIA_TYPE, headers=problem.headers
    )


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, errors.SessionError):
        return Problem(_SESSION_STATUSES.get(type(error), 400), str(error), error.field)
    if isinstance(error, AuditUnavailable):
        return Problem(503, f"{error} Nothing was changed.", headers=RETRY)
    if isinstance(error, errors.StoreUnavailable | OutgateError):  # bad input is a Problem by now
        return Problem(503, str(error), headers=RETRY)
    log.error("A call to the control API failed.", exc_info=error)
    return Problem(500, "The gateway failed; its log says why.")
