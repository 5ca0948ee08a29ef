"""The findings that detectors report. These values are stored in the journal, so they must never change."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

SAMPLES = 5  # the most ids or hosts that one finding lists
MAX_HOST = 253  # hosts are truncated to this, since an invalid one can have any length

type Clock = Callable[[], float]
type Evidence = dict[str, float | str | list[str]]


class FindingType(StrEnum):
    METADATA_ATTEMPT = "metadata_attempt"
    SECRET_MISUSE = "secret_misuse"
    SECRET_LEAK = "secret_leak"
    DENIAL_BURST = "denial_burst"
    DNS_TUNNELLING = "dns_tunnelling"
    DRIFT = "drift"
    LARGE_UPLOAD = "large_upload"


class Severity(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


@dataclass(frozen=True, slots=True)
class Finding:
    type: FindingType
    severity: Severity
    detail: str
    evidence: Evidence
    host: str | None = None
    revocable: bool = True  # False if legitimate traffic can cause it too
