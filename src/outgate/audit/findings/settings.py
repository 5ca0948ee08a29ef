"""The operator's settings for each detector. Windows are in seconds."""

from dataclasses import dataclass
from enum import StrEnum

from outgate.audit.findings.finding import FindingType


class Response(StrEnum):
    OFF = "off"
    RECORD = "record"
    REVOKE = "revoke"


@dataclass(frozen=True)
class MetadataSettings:
    action: Response = Response.RECORD
    window: float = 600


@dataclass(frozen=True)
class MisuseSettings:
    action: Response = Response.RECORD
    window: float = 600


@dataclass(frozen=True)
class BurstSettings:
    action: Response = Response.RECORD
    window: float = 60
    denials: int = 50


@dataclass(frozen=True)
class TunnellingSettings:
    action: Response = Response.RECORD
    window: float = 600
    names: int = 20
    characters: int = 3000  # encoded characters in all those names together
    length: int = 20  # encoded characters that one name needs in order to count
    ignore: tuple[str, ...] = ()  # domains


@dataclass(frozen=True)
class DriftSettings:
    action: Response = Response.RECORD
    window: float = 600
    destinations: bool = True
    factor: float = 4
    min_requests: int = 120  # per minute
    min_upload: int = 10 << 20  # bytes per hour
    ignore: tuple[str, ...] = ()  # domains that never count as new destinations


@dataclass(frozen=True)
class UploadSettings:
    action: Response = Response.RECORD
    window: float = 3600
    size: int = 50 << 20  # bytes to one host in a window
    ignore: tuple[str, ...] = ()  # domains


@dataclass(frozen=True)
class FindingSettings:
    metadata_attempt: MetadataSettings = MetadataSettings()
    secret_misuse: MisuseSettings = MisuseSettings()
    secret_leak: MisuseSettings = MisuseSettings()
    denial_burst: BurstSettings = BurstSettings()
    dns_tunnelling: TunnellingSettings = TunnellingSettings()
    drift: DriftSettings = DriftSettings()
    large_upload: UploadSettings = UploadSettings()

    def response(self, type: FindingType) -> Response:
        action: Response = getattr(self, type).action
        return action


def in_domains(host: str, domains: tuple[str, ...]) -> bool:
    """Return whether the host is one of the domains or a subdomain of one."""
    return any(host == domain or host.endswith(f".{domain}") for domain in domains)
