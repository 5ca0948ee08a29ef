"""Turns a stored request for approval into what approvers see, through the API or the state directory."""

from outgate.base.units import moment
from outgate.client.models import Approval, Vote
from outgate.sessions.approvals import records, voting


def describe(record: records.Approval) -> Approval:
    return Approval(
        id=record.id,
        state=record.state.value,
        detail=record.detail,
        session=record.session,
        labels=dict(record.labels),
        source=record.source,
        asked_at=moment(record.asked_at),
        expires_at=moment(record.expires_at),
        causes=record.causes,
        score=record.score,
        approvers=record.approvers,
        method=record.method,
        host=record.host,
        port=record.port,
        path=record.path,
        query_fields=record.query_fields,
        facts=dict(record.facts),
        secret=record.secret,
        body_size=record.body_size,
        body_sha256=record.body_sha256,
        body_fields=record.body_fields,
        untrusted_intent=record.intent,
        votes=tuple(map(_vote, record.votes)),
        standing_covers=_covers(record),
        stands_until=None if record.stands_until is None else moment(record.stands_until),
    )


def _vote(vote: records.Vote) -> Vote:
    return Vote(by=vote.by, approve=vote.approve, at=moment(vote.at), reason=vote.why, scope=vote.scope.value)


def _covers(record: records.Approval) -> str | None:
    if record.approvers > 1:
        return None
    if record.method is None:
        return "every connection to this host and port"
    if voting.only_unlisted(record.causes):
        return "this method on this host and port, with any path and body"
    return "this method and URL" + "".join(f" and {name}" for name in record.facts) + ", with any body"
