"""Drafts approval records, counts their votes and builds their events.

- One denial is enough. Approval takes as many different approvers as the request needs.
- Whoever created a session cannot approve its requests, unless they are an admin.
- An irreversible action is approved once, never for a period or for the session.
- The agent's stated reason is a header's value, so no event includes it.

Only `Voting` does I/O. It needs nothing but the store, so any process can vote.
"""

import asyncio
import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote_plus

from outgate.sessions.approvals.records import Approval, Question, Scope, State, Vote
from outgate.sessions.approvals.store import ApprovalStore
from outgate.sessions.errors import SessionError
from outgate.sessions.records import SessionRecord, fingerprint
from outgate.sessions.session import Session

LOCAL = "user:"  # starts the name of an OS user; no token's name has a colon
BUILT_IN_TOKEN = "admin"
LONGEST_REASON = 500

_ABANDONED = "The gateway that held the request ended without closing it."
_OVERDUE_SECONDS = 60
_HOLDER_SECONDS = 5
_POLL_SECONDS = 0.05
DEFAULT_SECONDS = 24 * 3600  # `default` never ends, and nothing that it is granted may last for ever
_NAMES = 50
_NAME = 100
_PATH = 2000
_TEXT = 500


class NoSuchApproval(SessionError):
    def __init__(self) -> None:
        super().__init__("There is no request for approval with that id.")


class NotOpen(SessionError):
    """The request no longer takes this vote."""


class NotEntitled(SessionError):
    pass


@dataclass(frozen=True, slots=True)
class Approver:
    name: str
    admin: bool


def outcome(approval: Approval) -> State:
    """Return what the votes add up to. It has no effect until the holder has closed the record."""
    if any(not vote.approve for vote in approval.votes):
        return State.DENIED
    enough = len(set(approval.approved_by)) >= max(approval.approvers, 1)
    return State.APPROVED if enough else State.PENDING


def takes_votes(approval: Approval, now: float) -> bool:
    return approval.state is outcome(approval) is State.PENDING and now < approval.expires_at


def cast(approval: Approval, vote: Vote, *, admin: bool) -> Approval:
    """Return the record with this vote added, or raise a SessionError if the vote is not allowed."""
    if not takes_votes(approval, vote.at):
        raise NotOpen(f"That request no longer waits: {_describe_outcome(approval)}.")
    if vote.approve:
        if vote.by in approval.creators and not admin:
            raise NotEntitled("This token made the session, so it cannot approve its requests; ask another.")
        if same := next((name for name in approval.approved_by if _same_person(name, vote.by)), None):
            also = "" if same == vote.by else f", which counts as {vote.by}"
            raise NotOpen(f"It was already approved by {same}{also}; it needs a different approver.")
        if approval.approvers > 1 and vote.scope is not Scope.ONCE:
            raise SessionError(
                "An irreversible action can only be approved once, not for a time or the session.", "scope"
            )
    return dataclasses.replace(approval, votes=(*approval.votes, vote), revision=approval.revision + 1)


def close(approval: Approval, state: State, detail: str | None = None) -> Approval:
    until = stands_until(approval) if state is State.APPROVED else None
    return dataclasses.replace(
        approval, state=state, detail=detail, stands_until=until, revision=approval.revision + 1
    )


def stands_until(approval: Approval) -> float | None:
    """Return until when an approval also covers similar requests, or None if it covers only its own."""
    if approval.approvers > 1 or outcome(approval) is not State.APPROVED:
        return None
    vote = approval.votes[-1]
    if vote.scope is Scope.TIME:
        return min(vote.at + (vote.seconds or 0), approval.session_ends)
    return approval.session_ends if vote.scope is Scope.SESSION else None


def _same_person(one: str, other: str) -> bool:
    # Whoever can run local commands can also read the built-in token, and would be two approvers.
    names = {one, other}
    return one == other or (BUILT_IN_TOKEN in names and any(name.startswith(LOCAL) for name in names))


def _describe_outcome(approval: Approval) -> str:
    state = outcome(approval) if approval.state is State.PENDING else approval.state
    if state in (State.PENDING, State.EXPIRED):
        return "its time ran out"
    if state is State.WITHDRAWN:
        return "it was withdrawn"
    names = [vote.by for vote in approval.votes if vote.approve == (state is State.APPROVED)]
    return f"it was {state}" + (f" by {' and '.join(names)}" if names else "")


type Fields = dict[str, object]
# Writes an event for a session id, and returns whether it did. A given session's journal quota is charged.
type Record = Callable[[str, Session | None, Fields], bool]


def requested(approval: Approval) -> Fields:
    return _event(approval, "requested", approvers=approval.approvers, secret=approval.secret)


def voted(approval: Approval, vote: Vote) -> Fields:
    if not vote.approve:
        return _event(approval, "denied", by=vote.by, why=vote.why)
    if vote is not approval.votes[-1] or outcome(approval) is not State.APPROVED:
        return _event(approval, "seconded", by=vote.by, why=vote.why)
    until = stands_until(approval)
    ttl = until and round(until - vote.at, 3)
    return _event(approval, "approved", by=vote.by, why=vote.why, scope=vote.scope, ttl=ttl)


def covered(approval: Approval, standing: Approval, detail: str) -> Fields:
    """Return the event for a request that the earlier approval `standing` lets through."""
    vote = standing.votes[-1]
    return _event(approval, "approved", by=vote.by, why=vote.why, scope=vote.scope, detail=detail)


def ended(approval: Approval, state: State, detail: str) -> Fields:
    return _event(approval, state, detail=detail)


def _event(approval: Approval, action: str, **more: object) -> Fields:
    fields = {
        "action": action,
        "approval": approval.id,
        **more,
        "score": approval.score,
        "causes": list(approval.causes),
        "host": approval.host,
        "port": approval.port,
        "method": approval.method,
        "path": approval.path,
        "body_sha256": approval.body_sha256,
        "labels": dict(approval.labels) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


class Voting:
    """The approvers' side, which lists requests and casts votes."""

    def __init__(
        self, store: ApprovalStore, is_running: Callable[[str], bool], clock: Callable[[], float] = time.time
    ) -> None:
        self._store = store
        self._is_running = is_running
        self._clock = clock

    async def waiting(self) -> list[Approval]:
        """Return the requests that a vote could still decide, oldest first."""
        now = self._clock()
        open_ones = [one for one in await self._store.pending() if takes_votes(one, now)]
        running = {holder for holder in {one.holder for one in open_ones} if self._is_running(holder)}
        return [one for one in open_ones if one.holder in running]

    async def get(self, id: str) -> Approval:
        """Return one request. If its gateway is gone it reads as withdrawn, even before a sweep closes it."""
        if not (found := await self._store.get([id]) if id.isascii() else ()):
            raise NoSuchApproval
        return close(found[0], State.WITHDRAWN, _ABANDONED) if self._abandoned(found[0]) else found[0]

    async def vote(
        self,
        id: str,
        approver: Approver,
        *,
        approve: bool,
        why: str | None = None,
        scope: Scope = Scope.ONCE,
        seconds: float | None = None,
    ) -> Approval:
        """Cast a vote. If it is decisive, wait briefly for the holder, so as to return the real outcome."""
        while True:  # a record changes a few times at most, and then takes no vote
            vote = Vote(approver.name, approve, self._clock(), why, scope, seconds)
            approval = cast(await self.get(id), vote, admin=approver.admin)
            if await self._store.replace(approval):
                break
        deadline = time.monotonic() + _HOLDER_SECONDS
        while approval.state is State.PENDING and outcome(approval) is not State.PENDING:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
            approval = await self.get(id)
        return approval

    async def sweep(self, record: Record) -> None:
        """Close the requests that killed gateways left.

        If several try, the one that succeeds writes the event.
        """
        for approval in filter(self._abandoned, await self._store.pending()):
            if await self._store.replace(close(approval, State.WITHDRAWN, _ABANDONED)):
                record(approval.session, None, ended(approval, State.WITHDRAWN, _ABANDONED))

    def _abandoned(self, approval: Approval) -> bool:
        overdue = self._clock() > approval.expires_at + _OVERDUE_SECONDS
        return approval.state is State.PENDING and (overdue or not self._is_running(approval.holder))


def owner_of(session: Session, place: str) -> str:
    """Return who owns a session's approvals. `place` names the processes that share one `default`."""
    return f"default@{place}" if session.id == "default" else session.id


def is_from_loopback(question: Question) -> bool:
    """Return whether the client is on loopback, where one address means a different client on each host."""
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
    """Build the record of a question. `lineage` holds the records of the session and its ancestors.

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
        method=question.method and _truncated(redact(question.method), _NAME),
        path=question.path and _truncated(redact(question.path), _PATH),
        query_fields=_names(_parameters(redact(question.query or ""))),
        facts={name: _truncated(redact(value), _PATH) for name, value in question.facts.items()},
        secret=question.secret,
        body_size=question.body_size,
        body_sha256=question.body_sha256,
        body_fields=_names([redact(name) for name in question.body_fields]),
        intent=question.intent and _truncated(redact(question.intent), _TEXT),
        policies=policies_of(session),
    )


def _covers(question: Question, owner: str, *, shared: bool) -> str:
    """Return a hash that is equal for all the requests that one standing approval covers."""
    need = question.need
    # Clients with no credentials are all `default`, so there an approval is for one address.
    who = owner, _address(question.source) if shared else None, policies_of(question.session)
    where = str(question.host), question.port, question.method
    # For an unlisted host the approval is of the host, so it covers every path.
    what = None if only_unlisted(need.causes) else (question.path, question.query or None)
    why = sorted(need.causes), need.score, need.approvers, question.secret, sorted(question.facts.items())
    return fingerprint(json.dumps([who, where, what, why]))


def _address(source: str | None) -> str | None:
    if source and (source.startswith("[") or source.count(":") == 1):
        return source.rpartition(":")[0]
    return source


def _parameters(query: str) -> list[str]:
    """Return the query's parameter names. One without `=` may be a bare credential, so it is not shown."""
    pairs = (part.partition("=") for part in query.split("&") if part)
    return list(dict.fromkeys(unquote_plus(name) if equals else "(unnamed)" for name, equals, _ in pairs))


def _names(names: Sequence[str]) -> tuple[str, ...]:
    more = [f"[{len(names) - _NAMES} more]"] if len(names) > _NAMES else []
    return (*(_truncated(name, _NAME) for name in names[:_NAMES]), *more)


def _truncated(text: str, limit: int) -> str:
    """Truncate text and mark the cut. Otherwise padding could hide a request's real end from the approver."""
    cut = f"[{len(text) - limit} more characters]" if len(text) > limit else ""
    return text[:limit].encode(errors="backslashreplace").decode() + cut
