"""The interface of the store that gateways share and that outlives them.

Each method is atomic, and may raise StoreUnavailable.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from outgate.sessions.approvals.store import ApprovalStore
from outgate.sessions.limits.ledger import Ledger
from outgate.sessions.records import Ending, SessionRecord


class SessionStore(Protocol):
    async def create(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        """Store a new session. Raises SourceTaken, or NoSuchSession if its parent has ended."""

    async def replace(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        """Update a session. Raises StaleRevision unless the stored record is live and one revision behind."""

    async def end(self, id: str, ending: Ending, now: float) -> Sequence[SessionRecord]:
        """End a session and its descendants. Returns those that this call ended."""

    async def put_ended(self, record: SessionRecord) -> None:
        """Store an ended session.

        Raises StaleRevision unless the stored record is missing, or has ended and is one revision behind.
        """

    async def get(self, id: str) -> SessionRecord | None: ...

    async def snapshot(self, key: str) -> str: ...

    async def changes(self, cursor: int) -> tuple[Sequence[SessionRecord], int]:
        """Return the records written after `cursor`, and the next cursor.

        Cursor 0 gives every live record, and every ended one that has sources. Raises StaleCursor if the
        cursor is no longer valid.
        """

    async def purge(self, ended_before: float) -> None:
        """Forget sessions that ended long ago and have no sources, and the snapshots that nothing uses."""


class Store(Protocol):
    @property
    def sessions(self) -> SessionStore: ...

    @property
    def ledger(self) -> Ledger: ...

    @property
    def approvals(self) -> ApprovalStore: ...

    def clock(self) -> float:
        """Return the time that every gateway sharing the store uses."""

    async def close(self) -> None: ...
