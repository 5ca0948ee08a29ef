"""Findings that take many events are made by the first worker, so spreading them over workers hides none."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from outgate.audit.events import Event, Kind
from outgate.audit.findings.settings import FindingSettings, Response
from outgate.audit.findings.watcher import Watcher
from outgate.sessions.session import Session

_KEPT = ("reason", "host", "count", "bytes_up")
_MOST = 2000  # in one telling; a flood beyond that is a finding many times over


class Sighting(NamedTuple):
    session: str
    kind: Kind | None  # of a refusal
    event: Event
    id: str | None


class Sightings:
    """What one of the other workers has yet to pass on."""

    def __init__(self) -> None:
        self._waiting: list[Sighting] = []

    def add(self, session: Session, kind: Kind | None, event: Event, id: str | None) -> None:
        if len(self._waiting) < _MOST or "bytes_up" in event:  # a flood must not hide an upload
            kept: Event = {name: event[name] for name in _KEPT if name in event}
            self._waiting.append(Sighting(session.id, kind, kept, id))

    def tell(self) -> list[Sighting]:
        waiting, self._waiting = self._waiting, []
        return waiting


def without_counting(settings: FindingSettings) -> FindingSettings:
    return replace(
        settings,
        denial_burst=replace(settings.denial_burst, action=Response.OFF),
        dns_tunnelling=replace(settings.dns_tunnelling, action=Response.OFF),
    )


def show(sightings: list[Sighting], watcher: Watcher, find: Callable[[str], Session | None]) -> None:
    for session_id, kind, event, id in sightings:
        if session := find(session_id):
            watcher.seen_elsewhere(session, kind, event, id)
