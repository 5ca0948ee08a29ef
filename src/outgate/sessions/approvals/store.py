"""The store interface that gateways and approvers share.

Each method is atomic, and may raise StoreUnavailable.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from outgate.sessions.approvals.records import Approval

KEEP_SECONDS = 24 * 3600
KEEP_CLOSED = 2000
MAX_MARKS = 1000  # of one owner


@dataclass(frozen=True)
class PendingCaps:
    session: int = 16
    total: int = 256


class ApprovalStore(Protocol):
    async def add(self, approval: Approval, caps: PendingCaps) -> bool:
        """Store a new request.

        Return False if its owner's or the total unexpired requests have reached `caps`. Closed records that
        do not stand may be dropped beyond KEEP_SECONDS or KEEP_CLOSED.
        """

    async def replace(self, approval: Approval) -> bool:
        """Update a record. Return False unless the stored one is exactly one revision behind."""

    async def get(self, ids: Collection[str]) -> Sequence[Approval]: ...

    async def pending(self) -> Sequence[Approval]:
        """Return the pending requests, oldest first."""

    async def standing(self, covers: Collection[str], now: float) -> Sequence[Approval]:
        """Return the approvals that have one of these `covers` and whose `stands_until` is in the future."""

    async def granted(self, since: float, now: float) -> Sequence[Approval]:
        """Return the standing approvals whose vote was cast at `since` or later."""

    async def mark(self, owner: str, key: str, now: float, until: float) -> None:
        """Remember `key` for the owner until `until`. It does nothing once the owner has MAX_MARKS."""

    async def marked(self, owner: str, key: str, now: float) -> bool: ...
