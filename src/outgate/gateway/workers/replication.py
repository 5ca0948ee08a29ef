"""Replicates secrets' values and suspicious events between workers.

Each worker learns the values that the others have used, so that it can scrub them from responses. Findings
that count many events are made by the first worker alone, so spreading traffic over workers hides none.
"""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from outgate.audit.events import Event, Kind
from outgate.audit.findings.settings import FindingSettings, Response
from outgate.audit.findings.watcher import Watcher
from outgate.secrets.cache import RecentValues, SharedValue
from outgate.sessions.session import Session


class SecretReplication:
    def __init__(self, recents: Mapping[str, RecentValues], send: Callable[[bytes], None]) -> None:
        self._recents = recents
        self._send = send
        for name, recent in recents.items():
            recent.publish = partial(self._replicate, name)

    def apply(self, content: bytes) -> None:
        name, shared = pickle.loads(content)
        self._recents[name].receive(shared)

    def repeat(self) -> None:
        """Send every known value again, for a worker that has just started."""
        for name, recent in self._recents.items():
            for shared in recent.shared():
                self._replicate(name, shared)

    def _replicate(self, name: str, shared: SharedValue) -> None:
        self._send(pickle.dumps((name, shared)))


_KEPT = ("reason", "host", "count", "bytes_up")
_MAX_BATCH = 2000  # events in one round; a larger flood has long since raised a finding


class ReplicatedEvent(NamedTuple):
    session: str
    kind: Kind | None  # of a refusal
    event: Event
    id: str | None


class EventReplication:
    """The events that a worker has yet to send to the first worker."""

    def __init__(self) -> None:
        self._waiting: list[ReplicatedEvent] = []

    def add(self, session: Session, kind: Kind | None, event: Event, id: str | None) -> None:
        if len(self._waiting) < _MAX_BATCH or "bytes_up" in event:  # a flood must not hide an upload
            kept: Event = {name: event[name] for name in _KEPT if name in event}
            self._waiting.append(ReplicatedEvent(session.id, kind, kept, id))

    def take_events(self) -> list[ReplicatedEvent]:
        waiting, self._waiting = self._waiting, []
        return waiting


def without_counting(settings: FindingSettings) -> FindingSettings:
    return replace(
        settings,
        denial_burst=replace(settings.denial_burst, action=Response.OFF),
        dns_tunnelling=replace(settings.dns_tunnelling, action=Response.OFF),
    )


def apply_events(
    events: list[ReplicatedEvent], watcher: Watcher, find: Callable[[str], Session | None]
) -> None:
    for session_id, kind, event, id in events:
        if session := find(session_id):
            watcher.observe_forwarded(session, kind, event, id)
