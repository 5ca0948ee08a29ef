"""The credentials in a request's head: puts the gateway's there, and refuses a client's own."""

import base64
import hashlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from mitmproxy import http

from outgate.policy.verdicts import Reason
from outgate.proxy.case import Case
from outgate.proxy.filters import ResponseFilter
from outgate.proxy.messages import Field, plain_name
from outgate.proxy.refusal import Refusal
from outgate.secrets import sightings
from outgate.secrets.definitions import SLOT, Basic, Header, SigV4
from outgate.secrets.keeper import Value

if TYPE_CHECKING:
    from outgate.secrets.signing import Terms

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


class NoCookies(ResponseFilter):
    """Where cookies are refused, a client that was given one would be refused from then on."""

    keeps_length = True

    def head(self, response: http.Response) -> None:
        response.headers.pop("Set-Cookie", None)


def refuse_own(case: Case, ours: Collection[bytes]) -> None:
    """`ours` are the plain names of the headers in which this host gets secrets."""
    data = case.request.data
    targets = sightings.without_placeholders(data.path), *_overridden_targets(case)
    if any(_is_credential(f, ours) and not sightings.holds_placeholder(f[1]) for f in data.headers.fields):
        where = "a header or cookie"
    elif any(map(sightings.has_credential_parameter, targets)):
        where = "its URL"
    else:
        return
    detail = (
        f"The request has a credential of its own in {where}, and {case.destination.host} takes only "
        "the gateway's; leave it out, send the placeholder, or give the rule `credentials: any`."
    )
    raise Refusal.because(Reason.REQUEST_NOT_ALLOWED, detail)


def drop_placeholders(request: http.Request, ours: Collection[bytes]) -> None:
    """A header that passed for its placeholder may hold a real credential beside it."""
    request.headers.fields = tuple(f for f in request.headers.fields if not _is_credential(f, ours))
    request.data.path = sightings.without_placeholders(request.data.path)


def basic(form: Basic, value: Value) -> str:
    return base64.b64encode(f"{form.user}:{value.text}".encode()).decode()


def set_header(request: http.Request, form: Header | Basic, value: Value) -> None:
    if isinstance(form, Basic):
        name, text = b"Authorization", f"Basic {basic(form, value)}"
    else:
        name, text = form.name.encode(), form.template.replace(SLOT, value.text)
    others = (field for field in request.headers.fields if plain_name(field[0]) != plain_name(name))
    request.headers.fields = (*others, (name, text.strip().encode()))


def signing_terms(request: http.Request, form: SigV4) -> "Terms":
    from outgate.secrets import signing

    try:
        return signing.terms_of(form, request.data.path, request.headers.fields)
    except signing.Unsignable as error:
        raise _unsignable(error) from None


async def body_sha256(case: Case, terms: "Terms") -> str | None:
    """Holds the body, if the signature covers it and the client has not stated its digest."""
    if not case.destination.has_body:
        return _EMPTY_SHA256
    return (await case.hold_body(case.bearer.caps.signed_body)).sha256 if terms.needs_body else None


async def sign(case: Case, terms: "Terms", value: Value) -> str:
    """Returns the signature."""
    from outgate.secrets import signing

    request = case.request
    digest = await body_sha256(case, terms)
    try:
        signed = signing.sign(terms, value, request.method, request.data.path, request.headers.fields, digest)
    except signing.Unsignable as error:
        raise _unsignable(error) from None
    request.data.path, request.headers.fields = signed.target, signed.fields
    return signed.signature


def _is_credential(field: Field, ours: Collection[bytes]) -> bool:
    name, value = field
    return bool(value.strip()) and (plain_name(name) in ours or sightings.is_credential_header(name, value))


def _overridden_targets(case: Case) -> list[bytes]:
    return [target.encode("latin-1") for target in case.destination.path_overrides]


def _unsignable(error: Exception) -> Refusal:
    return Refusal.because(Reason.INVALID_REQUEST, f"The request cannot be signed: {error}.")
