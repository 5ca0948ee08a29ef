"""Turns the leak guard's detections into findings, at most one per window for each secret or token format."""

from typing import NamedTuple

from outgate.audit.findings.finding import MAX_HOST, Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import MisuseSettings

UNREADABLE = "unreadable"  # stands in for a token format when the data could not be scanned


class DetectedLeak(NamedTuple):
    """One detection by the leak guard. It never holds the credential's value."""

    name: str  # names a secret or a token format, so a client cannot invent new ones
    known: bool
    host: str
    where: str  # such as "the request's body"
    refused: bool
    event: str | None = None


class SecretLeaks:
    __slots__ = ("_attempts", "_clock", "_quiet_until", "_settings")

    def __init__(self, settings: MisuseSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._attempts = 0
        self._quiet_until: dict[tuple[str, bool, bool], float] = {}

    def seen(self, leak: DetectedLeak) -> Finding | None:
        self._attempts += 1
        key, host, now = (leak.name, leak.known, leak.refused), leak.host[:MAX_HOST], self._clock()
        if now < self._quiet_until.get(key, now):
            return None
        self._quiet_until[key] = now + self._settings.window
        evidence: Evidence = {
            "secret" if leak.known else "pattern": leak.name,
            "where": leak.where,
            "outcome": "refused" if leak.refused else "passed",
            "attempts": self._attempts,
            "window_seconds": self._settings.window,
            "events": [leak.event] if leak.event else [],
        }
        if leak.known:
            what, severity = f"the value of the secret {leak.name}", Severity.HIGH
        elif leak.name == UNREADABLE:
            what, severity = "data that the leak guard cannot read", Severity.LOW
        else:
            what, severity = f"what looks like a credential ({leak.name})", Severity.MEDIUM
        detail = (
            f"The session {'tried to send' if leak.refused else 'sent'} {what} to {host}, in {leak.where}."
        )
        return Finding(FindingType.SECRET_LEAK, severity, detail, evidence, host, revocable=leak.known)
