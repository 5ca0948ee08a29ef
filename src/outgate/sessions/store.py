"""What gateways share and keep across restarts. Each method is atomic, and may raise StoreUnavailable."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from outgate.sessions.approvals.store import ApprovalStore
from outgate.sessions.limits.ledger import Ledger
from outgate.sessions.records import Ending, SessionRecord


class SessionStore(Protocol):
    async def create(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        """Raises SourceTaken, or NoSuchSession if its parent has ended."""

    async def replace(self, record: SessionRecord, snapshots: Mapping[str, str]) -> None:
        """Raises StaleRevision unless the stored one is live, and one revision behind."""

    async def end(self, id: str, ending: Ending, now: float) -> Sequence[SessionRecord]:
        """End a session and its descendants. Returns those that this call ended."""

    async def put_ended(self, record: SessionRecord) -> None:
        """Raises StaleRevision unless the stored one is missing, or has ended and is one revision behind."""

    async def get(self, id: str) -> SessionRecord | None: ...

    async def snapshot(self, key: str) -> str: ...

    async def changes(self, cursor: int) -> tuple[Sequence[SessionRecord], int]:
        """The records written after `cursor`, and the next cursor.

        From 0, every live one, and every ended one that has sources.
        Raises LostPlace if it cannot go on from there.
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
        """The time that all who share the store go by."""

    async def close(self) -> None: ...
