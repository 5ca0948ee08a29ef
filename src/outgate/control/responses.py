"""What the API answers. A session's token is in one view only, `CreatedSession`."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from outgate.policy.limits import Measure
from outgate.policy.model import Mode, Reason, Verdict
from outgate.sessions.approvals.records import Scope, State


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


class Grant(BaseModel):
    host: str
    expires_at: datetime


class Session(BaseModel):
    id: str
    state: Literal["live", "revoked", "expired", "parent_ended"]
    policy: str = Field(description="The digest of its policy, with its grants.")
    policy_name: str
    mode: Mode
    revision: int
    created_at: datetime
    expires_at: datetime
    created_by: str
    parent: str | None
    sources: list[str]
    labels: dict[str, str]
    grants: list[Grant]
    connections: int = Field(description="Tunnels and requests open on this gateway.")


class CreatedSession(Session):
    token: str = Field(description="Shown only this once.")
    proxy_url: str
    env: dict[str, str] = Field(description="Its paths are on the gateway's host.")
    ca_pem: str


class Usage(BaseModel):
    measure: Measure
    limit: str
    rule: str | None
    amount: int
    spent: int
    resets_at: datetime | None


class SessionWithUsage(Session):
    usage: list[Usage]


class Usages(BaseModel):
    usage: list[Usage]


class SessionPage(BaseModel):
    sessions: list[Session]
    next: str | None


class BlockedSources(BaseModel):
    session: str = Field(description="The id of the session that has ended.")
    sources: list[str]
    ended_at: datetime
    labels: dict[str, str]


class BlockedPage(BaseModel):
    blocked: list[BlockedSources]
    next: str | None


class Changes(BaseModel):
    added: list[str]
    removed: list[str]
    settings: list[str]


class UpdatedSession(BaseModel):
    session: Session
    changes: Changes


class Decision(BaseModel):
    verdict: Verdict
    reason: Reason
    rule: str | None
    detail: str
    baseline: str | None = Field(None, description="`system` or `user`, if a baseline refuses it.")
    secret: str | None = Field(None, description="The name of the secret that would be attached.")
    score: int | None = Field(None, description="The blast-radius score, if there are duties.")
    causes: list[str] = Field([], description="Why it would wait for approval.")
    approvers: int | None = Field(None, description="How many must approve, if it would wait.")


class Vote(BaseModel):
    by: str
    approve: bool
    at: datetime
    reason: str | None
    scope: Scope


class Approval(BaseModel):
    """Its method, path, field names, facts and intent are the sandbox's own text. Escape them."""

    id: str = Field(description="Also the id of its `ask` event.")
    state: State
    detail: str | None = Field(description="Why it ended, if not by its own votes.")
    session: str
    labels: dict[str, str]
    source: str | None
    asked_at: datetime
    expires_at: datetime
    causes: list[str]
    score: int
    approvers: int = Field(description="How many different ones it needs.")
    method: str | None = Field(description="Null for a connection that is not inspected.")
    host: str
    port: int
    path: str | None
    query_fields: list[str]
    facts: dict[str, str] = Field(description="Such as the tool that is called.")
    secret: str | None = Field(description="The name of the secret that would be attached.")
    body_size: int | None
    body_sha256: str | None
    body_fields: list[str]
    untrusted_intent: str | None = Field(description="What the agent put in X-Outgate-Intent.")
    votes: list[Vote]
    standing_covers: str | None = Field(description="What a lasting approval covers; null if it takes none.")
    stands_until: datetime | None


class Approvals(BaseModel):
    approvals: list[Approval]


class EventPage(BaseModel):
    events: list[dict[str, Any]]
    next: str = Field(description="Where to go on from, now or later.")
    more: bool = Field(description="Whether part of the journal is still unread.")


class Certificate(BaseModel):
    subject: str
    sha256: str
    expires_at: datetime


class Ca(BaseModel):
    ca_pem: str = Field(description="Every certificate that a client must trust.")
    signer: Certificate
    trusted: list[Certificate]


class Health(BaseModel):
    status: Literal["alive", "ready"]


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str
    field: str | None = None
