"""What the client returns and raises. No repr shows a token, or a value that holds one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from outgate.base.errors import OutgateError


class ApiError(OutgateError):
    """`status` is the HTTP status, or None if the gateway gave none. `field` is the argument at fault."""

    def __init__(self, detail: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.status = status
        self.field = field


@dataclass(frozen=True, kw_only=True)
class Grant:
    host: str
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class Usage:
    measure: str
    limit: str
    rule: str | None
    amount: int
    spent: int
    resets_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class SessionInfo:
    """A session as the gateway described it when asked."""

    id: str
    state: str
    policy: str  # its digest
    policy_name: str
    mode: str
    revision: int
    created_at: datetime
    expires_at: datetime
    created_by: str
    parent: str | None
    sources: tuple[str, ...]
    labels: Mapping[str, str]
    grants: tuple[Grant, ...]
    connections: int


@dataclass(frozen=True, kw_only=True)
class SessionWithUsage(SessionInfo):
    usage: tuple[Usage, ...]


@dataclass(frozen=True, kw_only=True)
class Session(SessionInfo):
    """A new session with its credentials, which the gateway never gives again."""

    token: str = field(repr=False)
    proxy_url: str = field(repr=False)
    env: dict[str, str] = field(repr=False)
    ca_pem: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Changes:
    added: tuple[str, ...]
    removed: tuple[str, ...]
    settings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Update:
    session: SessionInfo
    changes: Changes


@dataclass(frozen=True, kw_only=True)
class Vote:
    by: str
    approve: bool
    at: datetime
    reason: str | None
    scope: str


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A request for approval. Its method, path, field names, facts and intent are the sandbox's own text."""

    id: str  # also that of its `ask` event
    state: str
    detail: str | None
    session: str
    labels: Mapping[str, str]
    source: str | None
    asked_at: datetime
    expires_at: datetime
    causes: tuple[str, ...]
    score: int
    approvers: int
    method: str | None
    host: str
    port: int
    path: str | None
    query_fields: tuple[str, ...]
    facts: Mapping[str, str]
    secret: str | None
    body_size: int | None
    body_sha256: str | None
    body_fields: tuple[str, ...]
    untrusted_intent: str | None
    votes: tuple[Vote, ...]
    standing_covers: str | None  # None if it can only be approved once
    stands_until: datetime | None


@dataclass(frozen=True)
class BlockedSources:
    """The sources of a session that has ended. A client there is not `default` until they are released."""

    session: str
    sources: tuple[str, ...]
    ended_at: datetime
    labels: Mapping[str, str]
