"""What the config says about one sink. What may hold a secret, the URL included, stays out of a repr."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from outgate.audit.events import Event
from outgate.audit.filters import Filter
from outgate.audit.formats import Format


class SinkType(StrEnum):
    STDOUT = "stdout"
    FILE = "file"
    SYSLOG = "syslog"
    HTTP = "http"
    SPLUNK = "splunk"
    ELASTICSEARCH = "elasticsearch"
    OTLP = "otlp"


@dataclass(frozen=True)
class SinkFilter:
    """Checkpoints pass whatever else is chosen, since they are the sink's proof against the journal.

    Findings pass a choice of verdicts: they have none, and whoever asks for denials wants them most.
    """

    chosen: Filter | None = None
    checkpoints: bool = True

    def __call__(self, event: Event) -> bool:
        if event["kind"] == "checkpoint":
            return self.checkpoints
        return self.chosen is None or self.chosen(event, any_verdict=event["kind"] == "finding")


@dataclass(frozen=True)
class Tls:
    ca: tuple[Path, ...] = ()  # in place of the system's roots
    certificate: Path | None = None
    key: Path | None = None


@dataclass(frozen=True)
class SinkSettings:
    name: str  # safe as a file's name and as a metric's label
    type: SinkType
    format: Format = Format.JSON
    filter: SinkFilter = field(default_factory=SinkFilter)
    path: Path | None = None
    url: str = field(default="", repr=False)  # complete, with its port and the API's path
    tls: Tls = field(default_factory=Tls)
    timeout: float = 30
    token: str | None = field(default=None, repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    hmac: str | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    index: str | None = None
    source: str = "outgate"
    sourcetype: str | None = None
    facility: int = 16  # local0
    max_message: int = 8000
