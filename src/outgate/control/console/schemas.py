"""The queries and responses of the console's routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from outgate.config.tokens import Role
from outgate.control.console.periods import Period
from outgate.control.requests import Id, Line, Query
from outgate.control.responses import Usage
from outgate.policy.model import Mode, Verdict

MOST_ROWS = 200


class PeriodQuery(Query):
    period: Period = Period.HOUR


class DecisionQuery(Query):
    verdict: Verdict | None = None
    kind: Literal["dns", "connect", "request"] | None = None
    text: Line = Field(
        "", description="Words that must all be in its destination, reason, session or labels."
    )


class UsageQuery(Query):
    session: list[Id] = Field([], max_length=50)


class Issued(BaseModel):
    secret: str = Field(description="Send it as a Bearer token.")
    expires_at: datetime


class DefaultSession(BaseModel):
    policy_name: str
    mode: Mode
    connections: int


class Status(BaseModel):
    actor: str
    role: Role
    version: str
    now: datetime
    dry_run: bool
    faults: list[str] = Field(description="Why traffic cannot be served, if it cannot.")
    default: DefaultSession | None = Field(description="Null without --policy, and for an orchestrator.")


class SessionUsages(BaseModel):
    sessions: dict[str, list[Usage]] = Field(description="Of those asked for that are live.")


class Summary(BaseModel):
    since: datetime = Field(description="Nothing earlier was read.")
    caught_up: bool = Field(description="If not, ask again: each call reads on for a moment.")


class Decisions(Summary):
    decisions: list[dict[str, Any]] = Field(description="Newest first, each with its `end` if it has one.")


class Findings(Summary):
    findings: list[dict[str, Any]] = Field(description="Newest first.")


class Counts(BaseModel):
    allow: int = 0
    deny: int = 0
    would_deny: int = 0
    ask: int = 0
    bytes_up: int = 0
    bytes_down: int = 0


class Step(Counts):
    start: datetime


class HostCounts(Counts):
    host: str


class Traffic(Summary):
    step_seconds: int
    steps: list[Step]
    hosts: list[HostCounts] = Field(description="The busiest.")


class Cause(BaseModel):
    port: int | None
    reason: str
    verdict: str
    count: int
    last: dict[str, Any] = Field(description="The latest such event.")
    rule: str | None = Field(description="An entry for `allow` that permits it, if one can be written.")
    advice: str


class DeniedHost(BaseModel):
    host: str | None
    count: int
    causes: list[Cause]


class Denials(Summary):
    hosts: list[DeniedHost] = Field(description="The most refused first.")
    unlisted: int = Field(description="Denials of the period that are in none of these.")


class Sink(BaseModel):
    name: str
    type: str
    state: Literal["up", "failing", "stopped"]
    delivered: int
    dead_letters: int
    lag_events: int
    lag_seconds: float
    last_success: str | None
    last_error: str | None
    last_damage: str | None


class Sinks(BaseModel):
    sinks: list[Sink]
