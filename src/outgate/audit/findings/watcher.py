"""Feeds each session's events to its detectors. No method raises, blocks or writes.

Allowed traffic costs two lookups and an increment: a destination is examined once a minute, and rates and
volumes only in `sweep`. A session is referenced only while it has traffic, so its detectors are freed with
it.
"""

import logging
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from outgate.audit.events import Event, Kind
from outgate.audit.findings.bursts import DenialBursts
from outgate.audit.findings.drift import Drift
from outgate.audit.findings.finding import Clock, Finding
from outgate.audit.findings.leaks import DetectedLeak, SecretLeaks
from outgate.audit.findings.metadata import MetadataAttempts
from outgate.audit.findings.misuse import SecretMisuse
from outgate.audit.findings.settings import FindingSettings, Response
from outgate.audit.findings.traffic_profile import PolicyProfile, TrafficProfileFile, is_transfer
from outgate.audit.findings.tunnelling import Tunnelling
from outgate.audit.findings.uploads import LargeUploads, Upload, UploadMeter
from outgate.sessions.session import Session

log = logging.getLogger(__name__)

MAX_SEEN = 256

_DNS = Kind.DNS

type _RefusalDetector = MetadataAttempts | SecretMisuse | DenialBursts


class _Detectors:
    """One session's detectors. It must not refer to the session, or neither would ever be freed."""

    __slots__ = ("drift", "leaks", "meter", "on_refusal", "seen", "tunnelling", "uploads", "usual")

    def __init__(self, settings: FindingSettings, clock: Clock) -> None:
        self.seen: set[tuple[object, object]] = set()  # the hosts and ports allowed in this minute
        self.usual: PolicyProfile | None = None
        self.drift = Drift(settings.drift, clock)
        self.meter = None if settings.large_upload.action is Response.OFF else UploadMeter()
        self.uploads = LargeUploads(settings.large_upload, clock)
        self.tunnelling: Tunnelling | None = None
        self.leaks: SecretLeaks | None = None  # created on first use
        self.on_refusal: list[_RefusalDetector] | None = None  # created on first use
        if settings.dns_tunnelling.action is not Response.OFF:
            self.tunnelling = Tunnelling(settings.dns_tunnelling, clock)


class Watcher:
    """Holds the detectors of all sessions, and passes each finding to `report`."""

    def __init__(
        self,
        settings: FindingSettings,
        profile: TrafficProfileFile,
        report: Callable[[Session, Finding], None],
        clock: Clock = time.monotonic,
    ) -> None:
        self.faults = 0
        self.profile = profile
        # forwards events to another worker
        self.forward: Callable[[Session, Kind | None, Event, str | None], None] | None = None
        self._settings = settings
        self._report = report
        self._clock = clock
        self._detectors: WeakKeyDictionary[Session, _Detectors] = WeakKeyDictionary()
        self._busy: dict[Session, _Detectors] = {}  # the sessions that the next sweep reviews

    def passed(self, kind: Kind, session: Session, event: Event, id: str) -> None:
        try:
            watch = self._busy.get(session) or self._activate(session)
            if kind is not _DNS and is_transfer(event):
                drift = watch.drift
                drift.requests += 1
                drift.latest = id
            if (where := (event.get("host"), event.get("port"))) not in watch.seen:
                if len(watch.seen) >= MAX_SEEN:
                    watch.seen.clear()
                watch.seen.add(where)
                self._new_destination(session, watch, str(where[0]), where[1], id)
        except Exception:
            self._fault()

    def refused(self, kind: Kind, session: Session, event: Event, id: str | None) -> None:
        """Feed a denial to the detectors. `id` may be a summary's, or None if the journal wrote nothing."""
        try:
            watch = self._busy.get(session) or self._activate(session)
            if watch.on_refusal is None:
                watch.on_refusal = self._refusal_detectors()
            for detector in watch.on_refusal:
                self._emit(session, detector.refused(kind, event, id))
            if watch.tunnelling and "host" in event:
                self._emit(session, watch.tunnelling.named(event["host"], False, id))
            if self.forward:
                self.forward(session, kind, event, id)
        except Exception:
            self._fault()

    def leaked(self, session: Session, leak: DetectedLeak) -> None:
        try:
            if self._settings.secret_leak.action is not Response.OFF:
                watch = self._busy.get(session) or self._activate(session)
                watch.leaks = watch.leaks or SecretLeaks(self._settings.secret_leak, self._clock)
                self._emit(session, watch.leaks.seen(leak))
        except Exception:
            self._fault()

    def observe_forwarded(self, session: Session, refused: Kind | None, event: Event, id: str | None) -> None:
        """Feed an event that another worker forwarded to the detectors that aggregate many events."""
        try:
            watch = self._busy.get(session) or self._activate(session)
            if "bytes_up" in event:
                self._emit(session, watch.uploads.sent(event["bytes_up"], id or "", event["host"]))
                return
            if watch.on_refusal is None:
                watch.on_refusal = self._refusal_detectors()
            for detector in watch.on_refusal:
                if refused and isinstance(detector, DenialBursts):
                    self._emit(session, detector.refused(refused, event, id))
            if watch.tunnelling and "host" in event:
                self._emit(session, watch.tunnelling.named(event["host"], refused is None, id))
        except Exception:
            self._fault()

    def ended(self, session: Session, event: Event, id: str) -> None:
        try:
            if is_transfer(event):
                watch = self._busy.get(session) or self._activate(session)
                size, host = event.get("bytes_up", 0), event.get("host", "")
                watch.drift.ended(size, id, host)
                if watch.meter:
                    watch.meter.ended(size, id, host)
        except Exception:
            self._fault()

    def sweep(self) -> None:
        """Evaluate rates and volumes, including what open transfers have sent so far."""
        for session, watch in list(self._busy.items()):
            try:
                if not session.traffic:
                    del self._busy[session]
                under_way = _under_way(session) if watch.usual or watch.meter else []
                if watch.meter:
                    self._count_uploads(session, watch, watch.meter.take(under_way))
                if watch.usual:
                    for finding in watch.drift.review(watch.usual, under_way):
                        self._report(session, finding)
                self._bring_up_to_date(session, watch, under_way)
            except Exception:
                self._fault()

    def _count_uploads(self, session: Session, watch: _Detectors, uploads: list[Upload]) -> None:
        for size, id, host in uploads:
            if self.forward:
                self.forward(session, None, {"host": host, "bytes_up": size}, id)
            else:
                self._emit(session, watch.uploads.sent(size, id, host))

    def _activate(self, session: Session) -> _Detectors:
        if (watch := self._detectors.get(session)) is None:
            watch = self._detectors[session] = _Detectors(self._settings, self._clock)
        self._busy[session] = watch
        self._bring_up_to_date(session, watch, [])
        return watch

    def _bring_up_to_date(self, session: Session, watch: _Detectors, under_way: list[Upload]) -> None:
        enabled = self._settings.drift.action is not Response.OFF
        usual = self.profile.policies.get(session.policy.name) if enabled else None
        if usual and not watch.usual:  # bytes sent before the profile existed do not count
            under_way = _under_way(session)
            watch.drift.restart()
        if watch.drift.advance(under_way) or usual is not watch.usual:
            watch.seen.clear()
        watch.usual = usual

    def _new_destination(self, session: Session, watch: _Detectors, host: str, port: object, id: str) -> None:
        if watch.tunnelling and (finding := watch.tunnelling.named(host, True, id)):
            self._report(session, finding)
        if self.forward and len(host) > self._settings.dns_tunnelling.length:
            self.forward(session, None, {"host": host}, id)
        if watch.usual and port is not None:
            self._emit(session, watch.drift.reached(watch.usual, host, port, id))

    def _refusal_detectors(self) -> list[_RefusalDetector]:
        settings = self._settings
        detectors: list[_RefusalDetector] = []
        if settings.metadata_attempt.action is not Response.OFF:
            detectors.append(MetadataAttempts(settings.metadata_attempt, self._clock))
        if settings.secret_misuse.action is not Response.OFF:
            detectors.append(SecretMisuse(settings.secret_misuse, self._clock))
        if settings.denial_burst.action is not Response.OFF:
            detectors.append(DenialBursts(settings.denial_burst, self._clock))
        return detectors

    def _emit(self, session: Session, finding: Finding | None) -> None:
        if finding is not None:
            self._report(session, finding)

    def _fault(self) -> None:
        if not self.faults:  # a client that can cause a fault must not flood the log
            log.exception("A detector failed; traffic is unaffected, and further faults are only counted.")
        self.faults += 1


def _under_way(session: Session) -> list[Upload]:
    transfers: set[Any] = session.traffic  # the proxy's `Admitted` objects; this package may not import them
    return [(one.bytes_up, one.id, one.destination.host.text) for one in transfers if one.counted_as]
