"""Detects SSRF attempts on a cloud metadata service among one session's denials."""

import re
import socket
from contextlib import suppress

from outgate.audit.events import Event
from outgate.audit.findings.finding import MAX_HOST, Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import MetadataSettings
from outgate.policy.address_guard import METADATA_ADDRESSES
from outgate.policy.model import Reason

_ADDRESSES = frozenset(map(str, METADATA_ADDRESSES))
_REDIRECT = re.compile(rf"The origin redirected to (\S+) \({Reason.METADATA_ADDRESS}\)\.")
_DETAILS = {
    "dns": "The session looked up {host}, which stands for a cloud metadata service.",
    "redirect": "{host} redirected the session to a cloud metadata service.",
    "connection": "The session tried to reach a cloud metadata service at {host}.",
}


class MetadataAttempts:
    __slots__ = ("_attempts", "_clock", "_quiet_until", "_settings")

    def __init__(self, settings: MetadataSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._attempts = 0
        self._quiet_until = float("-inf")

    def refused(self, kind: str, event: Event, id: str | None) -> Finding | None:
        reason, host = event["reason"], str(event.get("host", ""))[:MAX_HOST]
        redirect = _REDIRECT.fullmatch(event["detail"]) if reason is Reason.REDIRECT_BLOCKED else None
        if not (redirect or _aims_at_metadata(reason, host)):
            return None
        self._attempts += 1
        if (now := self._clock()) < self._quiet_until:
            return None
        self._quiet_until = now + self._settings.window
        way = "redirect" if redirect else "dns" if kind == "dns" else "connection"
        evidence: Evidence = {
            "way": way,
            "attempts": self._attempts,
            "window_seconds": self._settings.window,
            "events": [id] if id else [],
        }
        if redirect:
            evidence["target"] = redirect[1]
        detail = _DETAILS[way].format(host=host)
        return Finding(FindingType.METADATA_ATTEMPT, Severity.HIGH, detail, evidence, host)


def _aims_at_metadata(reason: Reason, host: str) -> bool:
    # A cell's UDP and ICMP packets are denied for their protocol before any address check, so the reason
    # alone is not enough.
    if reason is Reason.METADATA_ADDRESS or host in _ADDRESSES:
        return True
    if reason is Reason.INVALID_HOST:  # 2852039166 and 0xa9.254.43518 are SSRF filter evasions
        with suppress(OSError, ValueError):
            return socket.inet_ntoa(socket.inet_aton(host.partition(":")[0])) in _ADDRESSES
    return False
