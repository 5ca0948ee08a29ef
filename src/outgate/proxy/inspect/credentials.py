"""What happens to a request because of secrets, in order: screen, vet, fetch, attach.

A value is put only on a request that is allowed outright, over TLS, to a host and port that its definition
covers. That host is the passage's, whose certificate `UpstreamPool` verifies before it sends anything.

The credentials in a request's head: puts the gateway's there, and refuses a client's own.
"""

import base64
import hashlib
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from outgate.audit.events import Kind
from outgate.audit.recorder import Recorder
from outgate.policy.hosts import Host, authority
from outgate.policy.model import Reason, Verdict
from outgate.policy.normalization import Interpretations
from outgate.proxy import denial
from outgate.proxy.denial import Refusal
from outgate.proxy.http.filters import ResponseFilter
from outgate.proxy.http.messages import Field, HttpRequest, HttpResponse, plain_name
from outgate.proxy.inspect.context import Case
from outgate.proxy.inspect.redaction import RedactionFilter
from outgate.secrets import placeholders
from outgate.secrets.cache import Recent, SecretCache, SecretUnavailable, Value
from outgate.secrets.definitions import SLOT, Basic, Definition, Header, SigV4
from outgate.secrets.redaction import REACH_STEP, Scrubber, SecretPattern

if TYPE_CHECKING:
    from outgate.secrets.sigv4 import Terms


_EMPTY_SHA256 = hashlib.sha256().hexdigest()


class NoCookies(ResponseFilter):
    """Where cookies are refused, a client that was given one would be refused from then on."""

    keeps_length = True

    def head(self, response: HttpResponse) -> None:
        response.remove_header(b"set-cookie")


def refuse_own(case: Case, ours: Collection[bytes]) -> None:
    """`ours` are the plain names of the headers in which this host gets secrets."""
    request = case.request
    targets = placeholders.without_placeholders(request.path), *_overridden_targets(case)
    if any(_is_credential(f, ours) and not placeholders.holds_placeholder(f[1]) for f in request.headers):
        where = "a header or cookie"
    elif any(map(placeholders.has_credential_parameter, targets)):
        where = "its URL"
    else:
        return
    detail = (
        f"The request has a credential of its own in {where}, and {case.destination.host} takes only "
        "the gateway's; leave it out, send the placeholder, or give the rule `credentials: any`."
    )
    raise Refusal.because(Reason.REQUEST_NOT_ALLOWED, detail)


def drop_placeholders(request: HttpRequest, ours: Collection[bytes]) -> None:
    """A header that passed for its placeholder may hold a real credential beside it."""
    request.headers = tuple(f for f in request.headers if not _is_credential(f, ours))
    request.path = placeholders.without_placeholders(request.path)


def basic(form: Basic, value: Value) -> str:
    return base64.b64encode(f"{form.user}:{value.text}".encode()).decode()


def set_header(request: HttpRequest, form: Header | Basic, value: Value) -> None:
    if isinstance(form, Basic):
        name, text = b"Authorization", f"Basic {basic(form, value)}"
    else:
        name, text = form.name.encode(), form.template.replace(SLOT, value.text)
    others = (field for field in request.headers if plain_name(field[0]) != plain_name(name))
    request.headers = (*others, (name, text.strip().encode()))


def signing_terms(request: HttpRequest, form: SigV4) -> "Terms":
    from outgate.secrets import sigv4

    try:
        return sigv4.terms_of(form, request.path, request.headers)
    except sigv4.Unsignable as error:
        raise _unsignable(error) from None


async def body_sha256(case: Case, terms: "Terms") -> str | None:
    """Holds the body, if the signature covers it and the client has not stated its digest."""
    if not case.destination.has_body:
        return _EMPTY_SHA256
    return (await case.hold_body(case.bearer.caps.signed_body)).sha256 if terms.needs_body else None


async def sign(case: Case, terms: "Terms", value: Value) -> str:
    """Returns the signature."""
    from outgate.secrets import sigv4

    request = case.request
    digest = await body_sha256(case, terms)
    try:
        signed = sigv4.sign(
            terms, value, request.method.decode().upper(), request.path, request.headers, digest
        )
    except sigv4.Unsignable as error:
        raise _unsignable(error) from None
    request.path, request.headers = signed.target, signed.fields
    return signed.signature


def _is_credential(field: Field, ours: Collection[bytes]) -> bool:
    name, value = field
    return bool(value.strip()) and (
        plain_name(name) in ours or placeholders.is_credential_header(name, value)
    )


def _overridden_targets(case: Case) -> list[bytes]:
    return [target.encode("latin-1") for target in case.destination.path_overrides]


def _unsignable(error: Exception) -> Refusal:
    return Refusal.because(Reason.INVALID_REQUEST, f"The request cannot be signed: {error}.")


_ECHOING_METHODS = frozenset({"TRACE", "TRACK"})


class SecretSteps:
    def __init__(self, secret_cache: SecretCache, recorder: Recorder) -> None:
        self._secret_cache = secret_cache
        self._definitions = secret_cache.definitions
        self._recorder = recorder
        self._recent = secret_cache.recent
        # A signature does not hold the key, so its origin has nothing to say back later.
        self._told = [each for each in self._definitions.values() if not isinstance(each.form, SigV4)]
        self._signs = len(self._told) < len(self._definitions)
        if self._signs:
            import_module("outgate.secrets.sigv4")  # too slow to import while a request waits

    def screen(self, case: Case) -> None:
        """Refuse a placeholder that is bound for a place where its secret may not go."""
        request, host, port = case.request, case.destination.host, case.destination.port
        if self._signs:
            case.reply = partial(denial.reply, request.headers)
        texts = (request.path, request.authority, *(part for field in request.headers for part in field))
        for seen in placeholders.placeholder_names(texts):
            name = max(filter(seen.startswith, self._definitions), key=len, default=None)
            if name is not None and not self._definitions[name].covers(host, port):
                case.subject["secret"] = name
                detail = f"The request holds the placeholder of {name}, which may not go to {_place(case)}."
                raise Refusal.because(Reason.SECRET_MISUSE, detail)

    def check_address(self, case: Case) -> None:
        """Refuse what needs no value to refuse, before anybody is asked to approve it."""
        obligations = case.decision.obligations
        definition = self._definition(case)
        if obligations is not None and obligations.injected_only:
            refuse_own(case, self._headers_at(case))
        if definition is not None and isinstance(definition.form, SigV4):
            signing_terms(case.request, definition.form)

    async def fetch(self, case: Case) -> None:
        if (definition := self._definition(case)) is None:
            return
        if isinstance(definition.form, SigV4):
            await body_sha256(case, signing_terms(case.request, definition.form))
        name = case.subject["secret"] = definition.name
        try:
            with case.patience():  # the keeper has a time limit of its own
                case.secret = await self._secret_cache.value(name)
        except SecretUnavailable as error:
            self._note(case, "failed", name, str(error))
            # The cause may name the operator's files and servers.
            detail = f"The gateway cannot get the secret {name}; its log says why."
            raise Refusal.because(Reason.SECRET_UNAVAILABLE, detail) from None

    async def attach(self, case: Case) -> None:
        """Also for a request with no secret, whose response may hold one that an earlier request left."""
        admitted, request = case.admitted, case.request
        assert admitted is not None
        obligations, value = admitted.decision.obligations, case.secret
        case.decision, case.secret = admitted.decision, None
        self.check_address(case)  # the policy may have changed since
        definition = None if admitted.permit.excused else self._definition(case)
        if definition is not None and (value is None or case.subject.get("secret") != definition.name):
            detail = f"The policy began to ask for the secret {definition.name} just now; try again."
            raise Refusal.because(Reason.SECRET_UNAVAILABLE, detail)
        form = definition.form if definition else None
        # They are read from the client's signature, which goes with its placeholder.
        terms = signing_terms(request, form) if isinstance(form, SigV4) else None
        if obligations is not None and obligations.injected_only:
            drop_placeholders(request, self._headers_at(case))
            case.filter_response(NoCookies())
        if definition is None or value is None:
            if known := await self._known_at(case):
                self._scrub(case, known, [])
            return
        name = definition.name
        own = [self._learn(definition, value)]
        known = await self._known_at(case, name)
        self._scrub(case, known, own, stores=terms is not None and terms.s3 and not known)
        case.filter_response(Rejection(self._secret_cache, self._recent[name]))
        if terms is not None:
            # Whoever has the signature can repeat the request for some minutes, from anywhere.
            own.append(SecretPattern(name, await sign(case, terms, value)))
        else:
            assert isinstance(form, Header | Basic)
            set_header(request, form, value)
        self._note(case, "used", name)

    def _definition(self, case: Case) -> Definition | None:
        """The secret that the request is to get. One that it needs and may not have is a refusal."""
        decision, destination = case.decision, case.destination
        name = decision.obligations.secret if decision.obligations else None
        if name is None or decision.verdict not in (Verdict.ALLOW, Verdict.ASK) or case.redirected:
            return None
        if (definition := self._definitions.get(name)) is None:
            detail = f"The policy names the secret {name}, which the gateway's config does not define."
            raise Refusal.because(Reason.SECRET_UNAVAILABLE, detail)
        if case.request.scheme != b"https":
            detail = f"Requests to {destination.host} get the secret {name}, which needs TLS; use https."
            raise Refusal.because(Reason.PROTOCOL_NOT_ALLOWED, detail)
        if not definition.covers(destination.host, destination.port):
            detail = f"The policy gives {_place(case)} the secret {name}, whose `hosts` do not include it."
            raise Refusal.because(Reason.REQUEST_NOT_ALLOWED, detail)
        if not _ECHOING_METHODS.isdisjoint(Interpretations(destination).methods()):
            detail = f"A TRACE is sent back whole, so it cannot have the secret {name}."
            raise Refusal.because(Reason.REQUEST_NOT_ALLOWED, detail)
        return definition

    def _learn(self, definition: Definition, value: Value) -> SecretPattern:
        form = definition.form
        sent = basic(form, value) if isinstance(form, Basic) else None
        texts = tuple(filter(None, (value.text, value.session_token, sent)))
        return self._recent[definition.name].learn(texts, value.lifetime)

    def _headers_at(self, case: Case) -> set[bytes]:
        """Where its host reads a credential, whether or not this request is to get one."""
        forms = (each.form for each in self._told if _names(each, case.destination.host))
        return {plain_name(form.name.encode()) for form in forms if isinstance(form, Header)}

    async def _known_at(self, case: Case, fetched: str | None = None) -> list[Recent]:
        """The secrets that the request's host may have been given, on any port and by any session."""
        known = []
        for definition in self._told:
            if _names(definition, case.destination.host):
                if definition.name != fetched and definition.name in case.session.policy.secrets:
                    # Another worker or gateway may have sent a value that this one has not seen.
                    with suppress(SecretUnavailable), case.patience():
                        self._learn(definition, await self._secret_cache.value(definition.name))
                known.append(self._recent[definition.name])  # a stream may outlast its first use
        return known

    def _scrub(
        self, case: Case, known: list[Recent], own: list[SecretPattern], *, stores: bool = False
    ) -> None:
        noted: set[str] = set()

        def echoes() -> set[SecretPattern]:
            return {*own, *(echo for recent in known for echo in recent.echoes())}

        def found(name: str) -> None:
            if name not in noted:
                noted.add(name)
                self._note(case, "scrubbed", name)

        scrubbing = RedactionFilter(Scrubber(echoes, found), stores=stores)
        scrubbing.ask_plainly(case.request, max((echo.reach for echo in echoes()), default=REACH_STEP))
        case.filter_response(scrubbing)

    def _note(self, case: Case, action: str, name: str, detail: str | None = None) -> None:
        fields: dict[str, object] = {
            "action": action,
            "secret": name,
            "request": case.admitted.id if case.admitted else None,
            "host": case.destination.host.text,
            "port": case.destination.port,
            "detail": detail,
        }
        self._recorder.note(Kind.SECRET, case.session, fields)


class Rejection(ResponseFilter):
    """A 401 may mean that the value has been rotated."""

    keeps_length = True

    def __init__(self, secret_cache: SecretCache, recent: Recent) -> None:
        self._secret_cache = secret_cache
        self._recent = recent

    def head(self, response: HttpResponse) -> None:
        # Else a session could have tokens minted until one that an origin has stored is no longer scrubbed.
        if response.status == 401 and not self._recent.crowded:
            self._secret_cache.rejected(self._recent.name)


def _place(case: Case) -> str:
    return authority(case.destination.host, case.destination.port)


def _names(definition: Definition, host: Host) -> bool:
    return any(place.names(host) for place in definition.places)
