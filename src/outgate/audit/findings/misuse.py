"""Detects a session that sends a secret's placeholder to a destination where the secret is not allowed."""

from outgate.audit.events import Event
from outgate.audit.findings.finding import MAX_HOST, Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import MisuseSettings
from outgate.policy.model import Reason


class SecretMisuse:
    __slots__ = ("_attempts", "_clock", "_quiet_until", "_settings")

    def __init__(self, settings: MisuseSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._attempts = 0
        self._quiet_until: dict[str | None, float] = {}  # by secret name, which only the operator chooses

    def refused(self, kind: str, event: Event, id: str | None) -> Finding | None:
        if event["reason"] is not Reason.SECRET_MISUSE:
            return None
        self._attempts += 1
        secret, host, now = event.get("secret"), str(event.get("host", ""))[:MAX_HOST], self._clock()
        if now < self._quiet_until.get(secret, now):
            return None
        self._quiet_until[secret] = now + self._settings.window
        evidence: Evidence = {
            **({"secret": secret} if secret else {}),
            "attempts": self._attempts,
            "window_seconds": self._settings.window,
            "events": [id] if id else [],
        }
        detail = f"The session tried to send the placeholder of {secret or 'a secret'} to {host}."
        return Finding(FindingType.SECRET_MISUSE, Severity.HIGH, detail, evidence, host)
