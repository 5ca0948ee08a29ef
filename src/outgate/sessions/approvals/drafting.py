"""From a question to its record: what a standing approval of it would cover, and how much of it is kept."""

import json
from collections.abc import Callable, Sequence
from urllib.parse import unquote_plus

from outgate.sessions.approvals.questions import Question
from outgate.sessions.approvals.records import Approval
from outgate.sessions.records import SessionRecord, fingerprint
from outgate.sessions.session import Session

DEFAULT_SECONDS = 24 * 3600  # `default` never ends, and nothing that it is granted may last for ever

_NAMES = 50
_NAME = 100
_PATH = 2000
_TEXT = 500


def owner_of(session: Session, place: str) -> str:
    """`place` names the processes whose `default` is one and the same."""
    return f"default@{place}" if session.id == "default" else session.id


def is_from_loopback(question: Question) -> bool:
    """Such an address is another client on every host."""
    address = (_address(question.source) or "::1").strip("[]").removeprefix("::ffff:")
    return address == "::1" or address.startswith("127.")


def policies_of(session: Session) -> tuple[str, ...]:
    return tuple(layer.policy.digest for layer in session.layers)


def only_unlisted(causes: Sequence[str]) -> bool:
    return tuple(causes) == ("unlisted",)


def draft(
    question: Question,
    holder: str,
    owner: str,
    lineage: Sequence[SessionRecord],
    now: float,
    redact: Callable[[str], str] = str,
) -> Approval:
    """`lineage` is the session's record and its ancestors'. `default` has none.

    The record is stored, shown and sent to webhooks, so its text is redacted. What it covers stays exact.
    """
    session, need = question.session, question.need
    return Approval(
        id=question.id,
        holder=holder,
        session=session.id,
        owner=owner,
        creators=tuple(record.created_by for record in lineage),
        labels={redact(name): redact(value) for name, value in session.labels.items()},
        source=question.source,
        asked_at=now,
        expires_at=now + need.timeout,
        session_ends=lineage[0].expires_at if lineage else now + DEFAULT_SECONDS,
        covers=_covers(question, owner, shared=not lineage),
        causes=tuple(need.causes),
        score=need.score,
        approvers=need.approvers,
        host=redact(str(question.host)),
        port=question.port,
        method=question.method and _kept(redact(question.method), _NAME),
        path=question.path and _kept(redact(question.path), _PATH),
        query_fields=_names(_parameters(redact(question.query or ""))),
        facts={name: _kept(redact(value), _PATH) for name, value in question.facts.items()},
        secret=question.secret,
        body_size=question.body_size,
        body_sha256=question.body_sha256,
        body_fields=_names([redact(name) for name in question.body_fields]),
        intent=question.intent and _kept(redact(question.intent), _TEXT),
        policies=policies_of(session),
    )


def _covers(question: Question, owner: str, *, shared: bool) -> str:
    need = question.need
    # Clients with no credentials are all `default`, so there an approval is for one address.
    who = owner, _address(question.source) if shared else None, policies_of(question.session)
    where = str(question.host), question.port, question.method
    # For an unlisted host it is the host that was in doubt, and not the page.
    what = None if only_unlisted(need.causes) else (question.path, question.query or None)
    why = sorted(need.causes), need.score, need.approvers, question.secret, sorted(question.facts.items())
    return fingerprint(json.dumps([who, where, what, why]))


def _address(source: str | None) -> str | None:
    if source and (source.startswith("[") or source.count(":") == 1):
        return source.rpartition(":")[0]
    return source


def _parameters(query: str) -> list[str]:
    """A parameter without `=` may be a bare credential, so it has no name."""
    pairs = (part.partition("=") for part in query.split("&") if part)
    return list(dict.fromkeys(unquote_plus(name) if equals else "(unnamed)" for name, equals, _ in pairs))


def _names(names: Sequence[str]) -> tuple[str, ...]:
    more = [f"[{len(names) - _NAMES} more]"] if len(names) > _NAMES else []
    return (*(_kept(name, _NAME) for name in names[:_NAMES]), *more)


def _kept(text: str, limit: int) -> str:
    """A cut is always shown, or padding could hide a request's real end from the approver."""
    cut = f"[{len(text) - limit} more characters]" if len(text) > limit else ""
    return text[:limit].encode(errors="backslashreplace").decode() + cut
