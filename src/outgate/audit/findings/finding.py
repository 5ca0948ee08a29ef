"""What a detector reports. The values are stored in the journal, so they never change."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

SAMPLES = 5  # of ids or hosts in one finding
MAX_HOST = 253  # an invalid host can be of any length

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
    revocable: bool = True  # false for what honest traffic shows too
