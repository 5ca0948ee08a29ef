"""Detects drift: a session that departs from the traffic profile of its policy.

Traffic only increments counters. `review` evaluates them off the request path, in fixed periods that begin
with the session's first traffic.
"""

from collections.abc import Iterator

from outgate.audit.findings.finding import Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import DriftSettings, in_domains
from outgate.audit.findings.traffic_profile import RATE_SECONDS, UPLOAD_SECONDS, PolicyProfile
from outgate.base.text import destination

_NEVER = float("-inf")


class Drift:
    def __init__(self, settings: DriftSettings, clock: Clock) -> None:
        self.requests = 0  # requests in the current minute
        self.latest = ""  # the event id of the latest request
        self._settings = settings
        self._clock = clock
        self._ended_upload = 0
        self._earlier_upload = 0  # bytes sent before the current hour began
        self._largest: tuple[int, str, str] = (0, "", "")  # this hour's largest upload: size, id, host
        self._minute = self._hour = _NEVER  # the start of each current period
        self._destination_quiet = self._rate_quiet = self._upload_quiet = _NEVER

    def reached(self, usual: PolicyProfile, host: str, port: object, id: str) -> Finding | None:
        settings, where = self._settings, destination(host, port)
        if usual.destinations is None or where in usual.destinations or not settings.destinations:
            return None
        if (now := self._clock()) < self._destination_quiet or in_domains(host, settings.ignore):
            return None
        self._destination_quiet = now + settings.window
        evidence: Evidence = {
            "measure": "destination",
            "destination": where,
            "usual_destinations": len(usual.destinations),
            "window_seconds": settings.window,
        }
        detail = f"The session reached {where}, which is not in its policy's traffic profile."
        return _finding(Severity.LOW, detail, evidence, usual, id, host)

    def ended(self, size: int, id: str, host: str) -> None:
        self._ended_upload += size
        if size > self._largest[0]:
            self._largest = size, id, host

    def review(self, usual: PolicyProfile, under_way: list[tuple[int, str, str]]) -> Iterator[Finding]:
        """Yield the rate and upload findings that are due.

        `under_way` holds the bytes sent so far, the id and the host of each open transfer.
        """
        settings, now = self._settings, self._clock()
        threshold = max(int(usual.requests_per_minute * settings.factor), settings.min_requests)
        if self.requests > threshold and now >= self._rate_quiet:
            self._rate_quiet = max(now + settings.window, self._minute + RATE_SECONDS)
            evidence = self._excess("requests", self.requests, usual.requests_per_minute, threshold)
            detail = (
                f"The session made {self.requests:,} requests within a minute; "
                f"{usual.requests_per_minute:,} is usual."
            )
            evidence["window_seconds"] = RATE_SECONDS
            yield _finding(Severity.MEDIUM, detail, evidence, usual, self.latest, None)
        sent = self._sent(under_way) - self._earlier_upload
        threshold = max(int(usual.upload_bytes_per_hour * settings.factor), settings.min_upload)
        if sent > threshold and now >= self._upload_quiet:
            self._upload_quiet = max(now + settings.window, self._hour + UPLOAD_SECONDS)
            _, id, host = max([self._largest, *under_way])
            evidence = self._excess("upload", sent, usual.upload_bytes_per_hour, threshold)
            evidence |= {"window_seconds": UPLOAD_SECONDS, "open_transfers": len(under_way)}
            detail = (
                f"The session sent {sent:,} bytes within an hour; {usual.upload_bytes_per_hour:,} is usual."
            )
            yield _finding(Severity.HIGH, detail, evidence, usual, id, host)

    def restart(self) -> None:
        """Make the next call of `advance` begin both periods."""
        self._minute = self._hour = _NEVER

    def advance(self, under_way: list[tuple[int, str, str]]) -> bool:
        """Begin the periods that are due, and return whether a new minute began."""
        now = self._clock()
        if now >= self._hour + UPLOAD_SECONDS:
            self._hour, self._earlier_upload, self._largest = now, self._sent(under_way), (0, "", "")
        if now < self._minute + RATE_SECONDS:
            return False
        self._minute, self.requests = now, 0
        return True

    def _sent(self, under_way: list[tuple[int, str, str]]) -> int:
        return self._ended_upload + sum(size for size, _, _ in under_way)

    def _excess(self, measure: str, observed: int, usual: int, threshold: int) -> Evidence:
        factor = self._settings.factor
        return {
            "measure": measure,
            "observed": observed,
            "usual": usual,
            "factor": factor,
            "threshold": threshold,
        }


def _finding(
    severity: Severity, detail: str, evidence: Evidence, usual: PolicyProfile, id: str, host: str | None
) -> Finding:
    evidence |= {"baseline_sessions": usual.sessions, "events": [id]}
    return Finding(FindingType.DRIFT, severity, detail, evidence, host)
