"""This process's way into the journal.

When `append` returns, the event is in the file, and a background thread syncs it within a second. When it
raises, the event is not, and is counted. The journal comes back by itself once the fault is gone, and its
first event then says what was refused and lost. A journal that has used up its `space` is such a fault.

How much a gateway may still write when retention cannot make room, and retention's counts.

Traffic is refused first. Sessions can still be revoked a while longer. Ends and the journal's own events are
always written: there are only as many as the traffic that was let through.
"""

import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from outgate.audit.events import DECISION_KINDS, Action, Event, Kind, time_text
from outgate.audit.journal.chain import Chain, Stream, Written
from outgate.audit.journal.files import SEGMENT_BYTES, StreamLock, new_stream_name
from outgate.audit.journal.recovery import recover_dead_streams
from outgate.base.errors import OutgateError
from outgate.base.watchdog import essential_thread

_ALWAYS = frozenset({Kind.END, Kind.JOURNAL, Kind.CHECKPOINT})


class Bound(NamedTuple):
    """The values of `Space.written` at which writing stops."""

    decisions: float
    others: float
    cause: str


class Space:
    def __init__(self, step: int) -> None:
        self.written = 0  # bytes, by this gateway
        self.grown = threading.Event()  # set whenever that is `step` more
        self.bound: Bound | None = None
        self.max_size: int | None = None
        self.size: int | None = None  # of the whole journal, when retention last looked
        self.pruned = 0  # segments
        self.dropped = Counter[str]()  # events, by the sink that never got them
        self._step = self._next_look = step

    @property
    def full(self) -> str | None:
        """Why traffic is refused, if it is."""
        return self.refuses(Kind.CONNECT)

    def refuses(self, kind: Kind) -> str | None:
        bound = self.bound
        if bound is None or kind in _ALWAYS:
            return None
        return (
            bound.cause
            if self.written >= (bound.decisions if kind in DECISION_KINDS else bound.others)
            else None
        )

    def charge(self, size: int) -> None:
        self.written += size
        if self.written >= self._next_look:
            self._next_look = self.written + self._step
            self.grown.set()


log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5
_CHECK_MILLISECONDS = 10  # how often, at most, `append` looks whether its files are still there
_MAX_CAUSES = 8
_CARRIED_BYTES = 400  # about the size of a `carried` event


class AuditUnavailable(Exception):
    """The event was not written, so the traffic that it describes must be refused."""


@dataclass
class _Outage:
    since: str
    causes: list[str] = field(default_factory=list)
    refused: int = 0  # decisions
    lost: int = 0  # other events


class Journal:
    def __init__(
        self,
        directory: Path,
        *,
        segment_bytes: int = SEGMENT_BYTES,
        clock: Callable[[], int] = time.time_ns,
        key: Ed25519PrivateKey | None = None,
    ) -> None:
        self.faults = 0  # outages so far
        self.lost = 0  # events, in all of them
        self.space = Space(segment_bytes // 2)
        self.public_key = key.public_key() if key else None
        self._directory, self._key = directory, key
        self._clock = clock
        self._milliseconds = self._checked = clock() // 1_000_000
        self._now = time_text(self._milliseconds)
        self.stream = new_stream_name(self._now)
        self._writer = Stream(directory, self.stream, socket.gethostname(), Chain(), segment_bytes, key)
        self._mutex = threading.Lock()
        self._syncing = threading.Lock()
        self._outage: _Outage | None = None
        self._barred: str | None = None  # why nothing may be written; the segments are then the syncer's
        try:
            self._open()
        except OSError as error:
            raise OutgateError(
                f"The journal in {directory} cannot be written ({error.strerror}); "
                "make room there, or choose another place with --state-dir."
            ) from error
        self._closing = threading.Event()
        self._syncer = essential_thread("Syncing the journal", self._keep_synced)
        self._syncer.start()

    @property
    def available(self) -> bool:
        return self._outage is None and self._barred is None and self.space.full is None

    def append(
        self, kind: Kind, session: str | None, fields: dict[str, object], id: str | None = None
    ) -> str:
        """Write an event and return its id, which is new unless given. Raises AuditUnavailable."""
        return self.write(kind, session, fields, id)[0]

    def write(
        self, kind: Kind, session: str | None, fields: dict[str, object], id: str | None = None
    ) -> Written:
        """The same, for a caller that also needs the size."""
        with self._mutex:
            try:
                if (cause := self._obstacle(kind)) is None:
                    written = self._writer.write(self._now, kind, session, fields, id)
                    self.space.charge(written[1])
                    return written
            except OSError as error:
                cause = _unwritable(error)
            outage = self._note_fault(cause)
            if kind not in DECISION_KINDS:
                outage.lost += 1
                self.lost += 1
            elif "summary" not in fields:  # a summary is kept, and written later
                outage.refused += 1
            if kind is Kind.END and id:
                self._writer.chain.unended.pop(id, None)
        raise AuditUnavailable(cause)

    def write_queries(self, endings: Sequence[str]) -> list[Written]:
        """A few `dns` events, each given as its `line_ending`. After AuditUnavailable none was written."""
        with self._mutex:
            try:
                if (cause := self._obstacle(Kind.DNS)) is None:
                    written = self._writer.write_queries(self._now, endings)
                    self.space.charge(sum([size for _, size in written]))
                    return written
            except OSError as error:
                cause = _unwritable(error)
            self._note_fault(cause).refused += len(endings)
        raise AuditUnavailable(cause)

    def sync(self) -> None:
        """Wait until all events so far are on the disk. Raises AuditUnavailable."""
        self._sync()
        if cause := self._barred:
            raise AuditUnavailable(cause)

    def rotate(self) -> None:
        """Begin a new segment. Raises OSError or AuditUnavailable."""
        with self._mutex:
            self._begin_writing()
            self._writer.begin_segment(self._now, Action.CONTINUED, {})

    def release(self, through: int, budget: float) -> bool:
        """Have neither this writer nor recovery need the lines up to the seq `through`.

        Traffic that is still open is noted anew, or else one long connection would keep all later segments.
        Returns False instead if that takes more than `budget` bytes. Raises as `rotate` does.
        """
        unended = self._writer.chain.unended
        with self._mutex:
            ids = [id for id, decision in unended.items() if decision["seq"] <= through]
        if len(ids) * _CARRIED_BYTES > budget:
            return False
        if ids:
            self.rotate()
        for id in ids:
            with self._mutex:
                self._begin_writing()
                if decision := unended.get(id):
                    where: Event = {name: decision[name] for name in ("host", "port") if name in decision}
                    fields = {"action": Action.CARRIED, "decision": id, **where}
                    self._writer.write(self._now, Kind.JOURNAL, decision["session"], fields)
        self.rotate()  # its first line tells recovery how far back to read
        return True

    def recover_others(self) -> None:
        """Close the streams of gateways that died."""
        recover_dead_streams(self._directory, self._now, self._key)

    def close(self) -> None:
        """Close the stream, or if that cannot be written, leave it for the next process to recover."""
        if self._closing.is_set():
            return
        self._closing.set()
        self._syncer.join()
        self._sync()
        with self._mutex:
            fault = self._barred or self._finish()
            self._barred = "The journal is closed."
            self._writer.close()
            with suppress(OSError):  # a lock file that stays costs the next process one look
                self._lock.release(closed=fault is None)
            outage = self._outage = self._outage or _Outage(self._now)
        if fault:
            log.error(
                "%s Its stream stays unclosed. Not noted in it: %d decisions refused, %d events lost.",
                *(fault, outage.refused, outage.lost),
            )

    def _open(self) -> None:
        self._lock = StreamLock(self._directory, self.stream)
        try:
            self.recover_others()
            self._writer.begin_segment(self._now, Action.OPENED, {}).sync()
        except BaseException:
            begun = bool(self._writer.segments)
            self._writer.close()
            self._lock.release(closed=not begun)
            raise

    def _obstacle(self, kind: Kind) -> str | None:
        """Get ready to write such an event, or say why it may not be. Raises OSError."""
        self._read_clock()
        cause = self._barred or self.space.refuses(kind)
        if cause is None and (
            self._outage or not 0 <= self._milliseconds - self._checked < _CHECK_MILLISECONDS
        ):
            self._mend()
        return cause

    def _begin_writing(self) -> None:
        if self._barred:
            raise AuditUnavailable(self._barred)
        self._read_clock()
        self._mend()

    def _finish(self) -> str | None:
        self._read_clock()
        self.space.bound = None  # so that what was refused is noted
        try:
            self._mend()
            self._writer.finish(self._now)
        except OSError as error:
            return _unwritable(error)
        return None

    def _read_clock(self) -> None:
        milliseconds = self._clock() // 1_000_000
        if milliseconds != self._milliseconds:
            self._milliseconds, self._now = milliseconds, time_text(milliseconds)

    def _mend(self) -> None:
        """Put back files that went missing, and end an outage by writing its account."""
        self._checked = self._milliseconds
        self._lock.keep()
        if failure := self._writer.mend():
            self._note_fault(failure.detail).lost += failure.lost
            self.lost += failure.lost
        if (outage := self._outage) and not self.space.full:
            account: dict[str, object] = {
                "action": Action.RESUMED,
                "detail": " ".join(outage.causes),
                "since": outage.since,
                "refused": outage.refused,
                "lost": outage.lost,
            }
            self._writer.write(self._now, Kind.JOURNAL, None, account)
            self._outage = None
            log.warning("The journal works again: %d refused, %d lost.", outage.refused, outage.lost)

    def _note_fault(self, cause: str) -> _Outage:
        if self._outage is None:
            self._outage = _Outage(self._now)
            self.faults += 1
            log.error("%s Traffic is refused while the journal cannot be written.", cause)
        if cause not in self._outage.causes and len(self._outage.causes) < _MAX_CAUSES:
            self._outage.causes.append(cause)
        return self._outage

    def _keep_synced(self) -> None:
        while not self._closing.wait(SYNC_SECONDS):
            self._sync()
            with self._mutex:
                self._read_clock()
                try:
                    if self._barred is None:
                        self._mend()
                        self._writer.sign_if_due(self._now, self._milliseconds)
                except OSError as error:
                    self._note_fault(_unwritable(error))

    def _sync(self) -> None:
        with self._syncing:
            self._sync_segments()

    def _sync_segments(self) -> None:
        """Waits for the disk without the mutex, so that `append` does not."""
        with self._mutex:
            segments = list(self._writer.segments)
        try:
            if self._barred:
                self._lock.keep()
            for segment in segments:
                if self._barred:
                    # After a failed sync the kernel calls the pages clean, so another would prove nothing.
                    segment.rewrite()
                segment.sync()
        except OSError as error:
            with self._mutex:
                self._barred = f"The journal could not be synced ({error.strerror})."
                self._read_clock()
                self._note_fault(self._barred)
            return
        with self._mutex:
            self._barred = None
            del self._writer.segments[: len(segments) - 1]
        for segment in segments[:-1]:
            segment.close()


def _unwritable(error: OSError) -> str:
    return f"The journal could not be written ({error.strerror})."
